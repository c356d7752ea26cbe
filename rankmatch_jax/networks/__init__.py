"""Backbones in Linen, their pretrained weights, and the linear head."""
