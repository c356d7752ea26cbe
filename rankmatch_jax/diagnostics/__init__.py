"""Diagnostics from held-out errors: uncertainty, active learning and label errors."""
