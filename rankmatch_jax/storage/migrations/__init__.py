"""Readers and upgrades of earlier run formats. No other package knows an earlier format."""
