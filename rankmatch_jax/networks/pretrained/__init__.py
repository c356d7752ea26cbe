"""Pretrained models: downloads, architectures and weight conversion."""
