"""Estimates the duration of a run, and fits the run into `train.time_limit`."""
