"""Batched prediction with a trained model, its export, and output files."""
