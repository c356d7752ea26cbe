"""Statistics of image and volume files, and the windows that are derived from them."""

import enum

import numpy as np

from rankmatch_jax.data.decoding import images
from rankmatch_jax.data.decoding.raw_image import Window

THUMBNAIL_SIZE = 60
VOLUME_THUMBNAIL_SHAPE = (15, 15, 16)  # It has as many elements as an image's thumbnail.
FILE_STATS_DTYPE = np.dtype(
    [
        ("sample_type", "u1"),
        ("bit_depth", "u1"),
        ("value_range", "f4", 2),
        ("extent", "f4", 3),  # In pixels or millimeters.
        ("aspect_ratio", "f4"),  # An upright image's width over its height; 0 for a volume.
        ("contrast", "f4"),  # The thumbnail's standard deviation.
        ("mean_color", "f4", 3),
        ("block_means", "f4", 16),  # Of a 4 x 4 grid over the thumbnail.
    ]
)


class SampleType(enum.IntEnum):
    """The type of a file's samples. `UINT8` samples need no window."""

    UINT8 = 0
    INTEGER = 1
    FLOAT = 2


def round_range_outward(low: float, high: float) -> Window:
    """Widens a range to a coarse grid, so that adding a few files seldom invalidates the cache."""
    step = 2.0 ** np.floor(np.log2((high - low) or abs(high) or 1) - 3)
    upper_step_count = np.ceil(high / step) + (high == low)
    return float(np.floor(low / step) * step), float(upper_step_count * step)


def fit_window(value_ranges: np.ndarray) -> Window:
    """Returns the window that covers `[files, 2]` ranges, except the most extreme 1% per side."""
    low = np.quantile(value_ranges[:, 0], 0.01, method="lower")
    return round_range_outward(low, np.quantile(value_ranges[:, 1], 0.99, method="higher"))


def infer_window(values: np.ndarray) -> Window:
    """Returns the range of the bit depth that `values` use, for inputs with no fitted window."""
    low, high = images.compute_value_range(values)
    if low < 0:
        return low, high
    if values.dtype.kind == "f" and high <= 1:
        return 0, 1
    return 0, 2 ** max(int(high).bit_length(), 8) - 1
