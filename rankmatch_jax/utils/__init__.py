"""Errors, files, the disk cache, command-line helpers and array functions."""
