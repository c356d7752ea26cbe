"""Detection of outliers that are probably entry errors or sentinel values."""

import numpy as np

MAX_SAMPLED_VALUES = 50_000_000
FEATURE_SPREAD_FACTOR = 10
TARGET_SPREAD_FACTOR = 3  # Lower than for features, since outlying targets are only reported.


def compute_outlier_bounds(
    values: np.ndarray, spread_factor: float = FEATURE_SPREAD_FACTOR
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and upper bound of each column of `[rows, columns]` values.

    The bounds are the 2nd and 98th percentiles, extended by `spread_factor` times their distance.
    They are infinite if that distance is 0, or if a column has fewer than 10 values.
    """
    values = values[:: values.size // MAX_SAMPLED_VALUES + 1]
    sorted_values, counts = np.sort(values, axis=0), np.sum(~np.isnan(values), axis=0)
    tail_counts = np.ceil(0.02 * counts).astype(int).clip(0, (counts - 1) // 2)
    low, high = sorted_values[[tail_counts, counts - 1 - tail_counts], np.arange(values.shape[1])]
    margin = np.where((high > low) & (counts >= 10), spread_factor * (high - low), np.inf)
    return np.nan_to_num(low) - margin, np.nan_to_num(high) + margin


def find_outliers(values: np.ndarray, spread_factor: float = FEATURE_SPREAD_FACTOR) -> np.ndarray:
    """Returns the mask of `[rows, columns]` values outside `compute_outlier_bounds`."""
    low, high = compute_outlier_bounds(values, spread_factor)
    return (values < low) | (values > high)
