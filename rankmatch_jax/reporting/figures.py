"""The Matplotlib figures of run and sweep reports."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from rankmatch_jax import seriation
from rankmatch_jax.data.decoding.input_spec import InputSpec
from rankmatch_jax.reporting.elements import Plot, format_metric_label
from rankmatch_jax.training import views
from rankmatch_jax.training.config import AugmentConfig
from rankmatch_jax.utils.arrays import l2_normalize

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
GRAY = "#6b7280"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "legend.frameon": False,
}
MAX_TARGETS, MAX_POINTS = 24, 5000
_UNPLOTTED_KEYS = {"step", "seconds", "steps_per_second", "input_wait"}


def _create_grid(count: int, max_columns: int, width: float, height: float) -> tuple[Figure, Any]:
    """Returns a figure and its `[count]` axes, each `width` by `height` inches."""
    column_count = min(max_columns, count)
    row_count = -(-count // column_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False).reshape(-1)
    for ax in axes[count:]:
        ax.remove()
    return figure, axes[:count]


def get_display_image(sample: np.ndarray) -> np.ndarray:
    """Returns an image unchanged, or the middle slice of an `[x, y, z, 1]` volume."""
    return np.rot90(sample[:, :, sample.shape[2] // 2, 0]) if sample.ndim == 4 else sample


def concatenate_images(images: Sequence[np.ndarray]) -> np.ndarray:
    """Joins display images from left to right, padded with black to one height."""
    height = max(map(len, images))
    return np.hstack([np.pad(x, [(0, height - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in images])


def plot_convergence(records: Sequence[dict[str, float]]) -> Plot:
    """Plots each value in the `records` of `metrics.jsonl` against the step, losses first."""
    keys = {key for record in records for key in record} - _UNPLOTTED_KEYS
    names = sorted(keys, key=lambda name: (not name.startswith("loss"), name))
    figure, axes = _create_grid(len(names), 3, 3.0, 2.0)
    for name, ax in zip(names, axes, strict=True):
        points = np.array([(record["step"], record[name]) for record in records if name in record])
        ax.plot(*points.T, color=COLORS[0], linewidth=1.2)
        ax.set(title=name, xlabel="step")
    caption = "Unweighted loss terms and other logged values."
    return Plot(name="convergence", caption=caption, figure=figure)


def plot_scatter(names: Sequence[str], targets: np.ndarray, predictions: np.ndarray) -> Plot:
    """Plots predictions against labels.

    Args:
      names: The name of each target.
      targets: `[rows, targets]` labels, NaN where missing.
      predictions: `[rows, targets]`.

    Returns:
      A plot with one panel for each of the first `MAX_TARGETS` targets.
    """
    count, stride = min(len(names), MAX_TARGETS), len(targets) // MAX_POINTS + 1
    figure, axes = _create_grid(count, 4, *((3.6, 3.4) if count < 3 else (2.6, 2.4)))
    for ax, name, x, y in zip(axes, names, targets.T, predictions.T, strict=False):
        ax.scatter(x[::stride], y[::stride], s=8, color=COLORS[0], alpha=0.4, rasterized=True)
        ax.axline((np.nanmean(y),) * 2, slope=1, color=GRAY, linewidth=1)
        ax.set(title=name, xlabel="true", ylabel="predicted")
    caption = "Predicted against true values of held-out rows."
    if count < len(names):
        caption += f" These are the first {count} of {len(names)} targets."
    return Plot(name="scatter", caption=caption, figure=figure)


def plot_learning_curve(curve: dict[str, Any], metric: str) -> Plot:
    """Plots a `curve` from `compute_learning_curve`, with its extrapolated point."""
    figure, (ax,) = _create_grid(1, 1, 5.0, 3.0)
    counts = [*curve["labels"], 2 * curve["labels"][-1]]
    errors = [*curve["errors"], curve["doubled"]]
    ax.plot(counts[:-1], errors[:-1], "o-", color=COLORS[0], label="measured")
    ax.plot(counts[-2:], errors[-2:], "o--", color=GRAY, markevery=[1], label="extrapolated")
    ax.set(xscale="log", xlabel="labels", ylabel=format_metric_label(metric))
    ax.minorticks_off()
    ax.set_xticks(counts, [f"{count:,}" for count in counts])
    ax.legend()
    caption = "The probe's cross-validated error against the number of labels."
    return Plot(name="labels", caption=caption, figure=figure)


def plot_augmented_views(samples: np.ndarray, config: AugmentConfig, input_spec: InputSpec) -> Plot:
    """Plots samples with one weak and one strong augmentation of each.

    Args:
      samples: `[batch, ...]` uint8 images or volumes.
      config: The augmentation settings.
      input_spec: The spec of `samples`.

    Returns:
      A plot with one column for each sample.
    """
    batches, key = {"input": jax.numpy.asarray(samples)}, jax.random.key(0)
    for strength in ("weak", "strong"):
        batches[strength] = views.augment_batch(config, input_spec, strength, key, batches["input"])
    figure, axes = _create_grid(3 * len(samples), len(samples), 1.4, 1.5)
    for (title, batch), row_axes in zip(batches.items(), axes.reshape(3, -1), strict=True):
        row_axes[0].set_title(title, loc="left")
        for sample, ax in zip(np.asarray(batch), row_axes, strict=True):
            ax.imshow(get_display_image(sample), cmap="gray")
            ax.set_axis_off()
    caption = "Labeled samples, with one weak and one strong augmentation of each."
    return Plot(name="views", caption=caption, figure=figure)


def plot_similarity(features: np.ndarray, targets: np.ndarray, target_name: str) -> Plot:
    """Plots the cosine similarity matrix of test samples before and after spectral seriation.

    Args:
      features: `[rows, feature_dim]` embeddings.
      targets: `[rows]` labels of one target.
      target_name: The name of that target.

    Returns:
      A plot of both matrices, and of the labels in seriation order.
    """
    cosines = l2_normalize(features) @ l2_normalize(features).T
    order = np.argsort(seriation.seriation(jax.numpy.asarray(cosines)))
    figure, axes = _create_grid(3, 3, 3.1, 3.0)
    matrices = {"random order": cosines, "after seriation": cosines[order][:, order]}
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=False):
        image = ax.imshow(matrix, cmap="Blues")
        ax.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=axes[1], shrink=0.7)
    axes[2].plot(targets[order], "o", color=COLORS[0], markersize=3)
    axes[2].set(xlabel="seriation rank", ylabel=f"true {target_name}")
    caption = f"Cosine similarity of {len(targets)} test embeddings. Seriation uses no labels."
    return Plot(name="seriation", caption=caption, figure=figure)


def plot_sweep_curves(
    name: str,
    caption: str,
    curves: Mapping[str, Sequence[tuple[float, np.ndarray]]],
    x_label: str,
    metric: str,
) -> Plot:
    """Plots the mean and the standard deviation of a metric against a swept value.

    Args:
      name: The stem of the exported file.
      caption: The first sentence of the caption.
      curves: By legend label, pairs of a swept value and the `[runs]` scores at that value.
      x_label: The name of the swept value.
      metric: The name of the metric.

    Returns:
      A plot with one line for each of `curves`.
    """
    figure, (ax,) = _create_grid(1, 1, 7.5, 3.4)
    styles = itertools.cycle(itertools.product("os^", COLORS))
    for (label, points), (marker, color) in zip(curves.items(), styles, strict=False):
        x, scores = zip(*sorted(points, key=lambda point: point[0]), strict=True)
        means = [values.mean() for values in scores]
        stds = [values.std(ddof=1) if len(values) > 1 else 0 for values in scores]
        color = GRAY if label.startswith("supervised") and len(curves) > 1 else color
        ax.errorbar(x, means, stds, label=label, color=color, marker=marker, ms=4, capsize=2)
    ticks = sorted({x for points in curves.values() for x, _ in points})
    if ticks[0] > 0 and ticks[-1] / ticks[0] > 4:
        ax.set_xscale("log")
    ax.minorticks_off()
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set(xlabel=x_label, ylabel=format_metric_label(metric))
    ax.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside right upper")
    caption += " Error bars are one standard deviation over seeds."
    return Plot(name=name, caption=caption, figure=figure)
