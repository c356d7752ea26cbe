"""Weak and strong augmentations, as pure functions of a PRNG key and a batch."""
