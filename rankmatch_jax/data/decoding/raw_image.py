"""An image's sample values before they are scaled to 8 bits."""

from typing import NamedTuple

import numpy as np

MAX_PIXELS = 150_000_000
FLOAT_DEPTH = 0

Window = tuple[float, float]


class RawImage(NamedTuple):
    """Samples that need a window to be displayed.

    Attributes:
      values: `[height, width, 1 or 3]`, where higher is brighter. NaN marks padding.
      bit_depth: the declared bits per integer sample, or `FLOAT_DEPTH` for real values.
      alpha: `[height, width, 1]` opacity from 0 to 1, or None for an opaque image.
    """

    values: np.ndarray
    bit_depth: int
    alpha: np.ndarray | None = None


def check_pixel_count(width: int, height: int) -> None:
    """Raises `ValueError` if `width * height` exceeds `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels; the limit is {MAX_PIXELS:,}")


def get_bit_depth(dtype: np.dtype) -> int:
    """Returns the bits of an integer `dtype`, or `FLOAT_DEPTH` for a floating-point one."""
    return FLOAT_DEPTH if dtype.kind == "f" else 8 * dtype.itemsize


def get_full_scale(dtype: np.dtype, bit_depth: int) -> int:
    """Returns the highest integer of `bit_depth` bits in `dtype`, or 1 for floating point."""
    return 1 if dtype.kind == "f" else 2 ** (bit_depth - (dtype.kind == "i")) - 1


def invert_values(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """Mirrors `values` within the range of `bit_depth` bits, or within 0 to 1 for floats."""
    return ~values if values.dtype.kind == "i" else get_full_scale(values.dtype, bit_depth) - values


def mask_unused_bits(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """Clears the bits of integer `values` above `bit_depth`, or extends the sign into them."""
    unused_bits = max(8 * values.itemsize - bit_depth, 0)
    return (values << unused_bits) >> unused_bits


def normalize_alpha(alpha: np.ndarray, bit_depth: int) -> np.ndarray:
    """Converts `alpha` samples of `bit_depth` bits to opacity from 0 to 1."""
    return (alpha.astype(np.float32) / get_full_scale(alpha.dtype, bit_depth)).clip(0, 1)
