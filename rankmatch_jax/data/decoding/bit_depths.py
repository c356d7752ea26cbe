"""Windows for a set of images that mixes bit depths.

Images of one bit depth share one window, since brightness may be the signal. A declared depth is
only evidence: 10-bit samples are often stored in 16 bits, and CT of 12 and 16 bits has one unit.
An image's *magnitude* is the largest absolute value of its range.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from rankmatch_jax.data.decoding.raw_image import FLOAT_DEPTH, Window

log = logging.getLogger(__name__)

# A declared bit depth, the minimum magnitude, and the values that become black and white.
DepthWindow = tuple[int, float, float, float]

# An image that spans less than 1 / DARK_RATIO of a window is nearly black or flat in it.
DARK_RATIO = 8
# Neighboring magnitudes that are more than this factor apart may have different depths.
_GAP_RATIO = 3


def get_magnitude(window: Window) -> float:
    """Returns the larger absolute value of the bounds of `window`."""
    return max(abs(window[0]), abs(window[1]))


def _infer_full_scale(magnitude: float) -> float:
    """Returns 1 for values within 0 to 1, or the range of the next even bit depth from 8."""
    return 1.0 if magnitude <= 1 else float(4 ** max(np.ceil(np.log2(magnitude) / 2), 4))


def _choose_gain(magnitude: float, reference_magnitude: float, depth_difference: int) -> float:
    """Returns `2 ** depth_difference` if that moves `magnitude` closer to the reference, else 1."""
    distance = np.log2(max(reference_magnitude, 1) / max(magnitude, 1))
    return 2.0**depth_difference if abs(distance - depth_difference) < abs(distance) else 1.0


def _find_candidate_thresholds(magnitudes: np.ndarray) -> dict[int, float]:
    """Returns thresholds in sorted `magnitudes`, by the index of the last magnitude below each.

    A candidate is a wide gap, or the limit of a common bit depth with many more images in the
    octave below it than in the octave above it.
    """
    candidates = {}
    for limit in (2.0**8, 2.0**10, 2.0**12):
        start, middle, end = np.searchsorted(magnitudes, [limit / 2, limit, 2 * limit]).tolist()
        if middle - start >= 3 * (end - middle) + 3:
            candidates[middle - 1] = limit
    for index in np.flatnonzero(magnitudes[1:] > _GAP_RATIO * magnitudes[:-1]).tolist():
        candidates[index] = float(np.sqrt(magnitudes[index] * magnitudes[index + 1]))
    return candidates


def _find_depth_thresholds(ranges: np.ndarray) -> list[float]:
    """Returns ascending magnitudes, from 0, that separate undeclared depths in `[images, 2]`."""
    ranges = ranges[np.argsort(np.abs(ranges).max(1))]
    magnitudes = np.abs(ranges).max(1)
    thresholds, max_magnitude = [], np.quantile(magnitudes, 0.99, method="higher")
    for index, threshold in sorted(_find_candidate_thresholds(magnitudes).items(), reverse=True):
        magnitude = magnitudes[index]
        # Dark frames of the same sensor have a low or a narrow range, and keep the shared window.
        is_exposed = magnitude >= 128 or 0.5 <= magnitude <= 1 < max_magnitude / 128
        has_contrast = np.ptp(ranges[: index + 1]) >= magnitude / 2
        if is_exposed and has_contrast and magnitude * DARK_RATIO <= max_magnitude:
            thresholds.append(threshold)
            max_magnitude = magnitude
    return [0.0, *reversed(thresholds)]


def fit_depth_windows(
    bit_depths: np.ndarray, ranges: np.ndarray, fit_window: Callable[[np.ndarray], Window]
) -> tuple[DepthWindow, ...]:
    """Groups images by declared and inferred bit depth, and fits a window to each group.

    The windows differ by powers of two, so equal exposures look equal at every depth. A group
    that would be nearly flat in such a window gets a separate window.

    Args:
      bit_depths: `[images]`, as declared. All are `FLOAT_DEPTH`, or none is.
      ranges: `[images, 2]`, the lowest and highest value of each image.
      fit_window: returns the window that covers `[n, 2]` ranges.

    Returns:
      One entry per group, ordered by bit depth and then by minimum magnitude.
    """
    groups = []
    for bit_depth in np.unique(bit_depths).tolist():
        declared = ranges[bit_depths == bit_depth]
        thresholds = _find_depth_thresholds(declared)
        indices = np.searchsorted(thresholds, np.abs(declared).max(1), side="right") - 1
        groups += [(bit_depth, t, declared[indices == i]) for i, t in enumerate(thresholds)]

    magnitudes = [np.quantile(np.abs(group).max(1), 0.99, method="higher") for *_, group in groups]
    reference = int(np.argmax(magnitudes))
    gains = []
    for (bit_depth, _, _), magnitude in zip(groups, magnitudes, strict=True):
        gain = _choose_gain(magnitude, magnitudes[reference], groups[reference][0] - bit_depth)
        if gain * magnitude * DARK_RATIO <= magnitudes[reference]:
            gain = _infer_full_scale(magnitudes[reference]) / _infer_full_scale(magnitude)
        gains.append(gain)
    scaled = [gain * group for (*_, group), gain in zip(groups, gains, strict=True)]
    shared = fit_window(np.concatenate(scaled))

    windows = []
    for (bit_depth, threshold, _), gain in zip(groups, gains, strict=True):
        low, high = shared[0] / gain, shared[1] / gain
        # Groups with equal gains have one unit, so they keep one window.
        unit_window = fit_window(
            np.concatenate([s for s, g in zip(scaled, gains, strict=True) if g == gain])
        )
        overlap = min(unit_window[1], shared[1]) - max(unit_window[0], shared[0])
        if overlap * DARK_RATIO < shared[1] - shared[0]:
            low, high = unit_window[0] / gain, unit_window[1] / gain
        windows.append((bit_depth, threshold, low, high))
    return tuple(windows)


def warn_if_depths_inferred(depth_windows: Sequence[DepthWindow]) -> None:
    """Logs a warning if `depth_windows` separate images that declare the same bit depth."""
    if any(threshold for _, threshold, _, _ in depth_windows):
        log.warning(
            "The images' value ranges suggest a mix of bit depths, so each gets a window: %s."
            " If the darker images are truly darker, set data.window=raw for one window.",
            ", ".join(f"{low:g} to {high:g}" for _, _, low, high in depth_windows),
        )


def select_window(
    depth_windows: Sequence[DepthWindow], bit_depth: int, magnitude: float
) -> Window | None:
    """Selects the window for one image.

    Args:
      depth_windows: the result of `fit_depth_windows`.
      bit_depth: the image's declared depth, which the fitted set may not have had.
      magnitude: the image's largest absolute value.

    Returns:
      The window, or None if the image has a new depth and none of the windows suits it.
    """
    for depth, threshold, low, high in reversed(depth_windows):
        if depth == bit_depth and magnitude >= threshold:
            return low, high
    for depth, _, low, high in reversed(depth_windows):
        max_magnitude = get_magnitude((low, high))
        is_integer = FLOAT_DEPTH not in (depth, bit_depth)
        gain = _choose_gain(magnitude, max_magnitude, depth - bit_depth) if is_integer else 1
        if max_magnitude / DARK_RATIO <= gain * magnitude <= max_magnitude * _GAP_RATIO:
            return low / gain, high / gain
    return None
