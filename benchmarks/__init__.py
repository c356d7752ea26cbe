"""Benchmarks of speed and of the diagnostics; see docs/performance.md."""
