"""Run directories: the manifest, checkpoints, metric logs, locks and migrations."""
