"""Array functions that accept both NumPy arrays and JAX tracers.

A model written with them runs on the host in float64 without compilation, and the same code is
traced to export it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def get_array_namespace(x: Any) -> Any:
    """Returns `jax.numpy` for a tracer, and otherwise `numpy`."""
    return jnp if is_traced(x) else np


def softmax(logits: Any) -> Any:
    """Computes the softmax over the last axis, in float64 on the host."""
    if is_traced(logits):
        return jax.nn.softmax(logits)
    return scipy.special.softmax(np.asarray(logits, np.float64), axis=-1)


def l2_normalize(x: Any) -> Any:
    """Scales `x` to unit Euclidean norm along the last axis. Zero vectors stay zero."""
    xp = get_array_namespace(x)
    return x / xp.sqrt(xp.maximum((x * x).sum(-1, keepdims=True), 1e-24))


def compute_squared_distances(x: Any, points: np.ndarray) -> Any:
    """Returns squared Euclidean distances between rows, `[len(x), len(points)]`."""
    squared_norms = (x * x).sum(-1, keepdims=True) + (points * points).sum(-1)
    return get_array_namespace(x).maximum(squared_norms - 2 * (x @ points.T), 0)


def _find_top_k_indices(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns `[rows, k]` indices. For small `k`, repeated argmax is faster than a partition."""
    if k > 10:
        return np.argpartition(scores, -k)[:, -k:]
    columns = np.empty((len(scores), k), int)
    for start in range(0, len(scores), 32):
        chunk = scores[start : start + 32].copy()
        for top_columns in columns[start : start + 32].T:
            top_columns[:] = chunk.argmax(1)
            chunk[np.arange(len(chunk)), top_columns] = -np.inf
    return columns


def average_top_k(scores: Any, k: int, values: np.ndarray, margin_weighted: bool = False) -> Any:
    """Averages the values of the `k` highest-scoring references of each row.

    Args:
      scores: Similarities, `[rows, references]`.
      k: The number of references to average.
      values: `[references, outputs]`.
      margin_weighted: Whether to weight each reference by its margin over the k-th score, which
        makes the result continuous in `scores`.

    Returns:
      The averages, `[rows, outputs]`.
    """
    top_scores: Any
    columns: Any
    if is_traced(scores):
        top_scores, columns = jax.lax.top_k(scores, k)
    else:
        columns = _find_top_k_indices(scores, k)
        top_scores = np.take_along_axis(scores, columns, axis=1)
    neighbor_values = get_array_namespace(scores).take(values, columns, axis=0)
    if not margin_weighted:
        return neighbor_values.mean(1)
    margins = top_scores - top_scores.min(1, keepdims=True) + 1e-6
    return ((margins / margins.sum(1, keepdims=True))[:, None] @ neighbor_values)[:, 0]


def compute_ramp_basis(x: Any, starts: np.ndarray, widths: np.ndarray) -> Any:
    """Evaluates the piecewise-linear basis `clip((x - starts) / widths, 0, 1)`.

    Args:
      x: The input of each basis function, `[rows, functions]`.
      starts: Where each function starts to rise, `[functions]`.
      widths: The interval over which it rises, `[functions]`.

    Returns:
      Values in [0, 1], `[rows, functions]`.
    """
    return get_array_namespace(x).clip((x - starts) / widths, 0, 1)
