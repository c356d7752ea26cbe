"""Decoding of image and volume files into uint8 arrays."""
