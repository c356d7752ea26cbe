"""Faster matrix products and convolutions for the CPU backend."""
