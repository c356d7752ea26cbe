"""Metrics with 95% confidence intervals from a grouped jackknife."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from rankmatch_jax import metrics
from rankmatch_jax.tasks import Task

MIN_GROUPS, MIN_EFFECTIVE_GROUPS = 5, 3
# Cross-validated errors share training rows, so they need more groups than test errors do.
MIN_CROSS_VALIDATED_GROUPS = 10
MIN_BLOCKS, MAX_BLOCKS, MAX_JACKKNIFE_ROWS = 20, 200, 4_000_000
ROWS_PER_SKLEARN_CALL = 15_000  # The fixed cost of scoring one class, as a row count.
HEAVY_TAILED_METRICS = ("mae", "rmse", "r2", "kl", "log_loss")
MAX_RELATIVE_HALF_WIDTH = 3  # A reference sample raises an upper bound at most exp(3)-fold.
# With more skewed targets and no larger reference sample, an interval needs these group counts.
MAX_SKEWNESS = 1
MIN_GROUPS_IF_SKEWED = {"mae": 50, "rmse": np.inf}


def count_effective_groups(group_ids: np.ndarray) -> float:
    """Returns Kish's count of equally large groups: `sum(sizes)**2 / sum(sizes**2)`."""
    sizes = np.unique(group_ids, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def explain_withheld_interval(group_ids: np.ndarray, min_groups: int = MIN_GROUPS) -> str | None:
    """Returns why rows with `group_ids` support no confidence interval, or None if they do."""
    group_count = len(np.unique(group_ids))
    if group_count < min_groups:
        unit = "rows" if group_count == len(group_ids) else "groups"
        return f"A 95% interval needs at least {min_groups} {unit}, and there are {group_count}."
    if (effective_count := count_effective_groups(group_ids)) < MIN_EFFECTIVE_GROUPS:
        return (
            f"A 95% interval needs at least {MIN_EFFECTIVE_GROUPS} groups of similar size, and"
            f" these {group_count} groups are equivalent to {effective_count:.1f}."
        )
    return None


def compute_half_width(
    replicates: np.ndarray, effective_count: float, is_bounded: bool = False
) -> float:
    """Computes the half width of a 95% t interval from jackknife replicates.

    Heavy tails make the variance estimate unstable, so the degrees of freedom are Satterthwaite's,
    `2 / (2 / (count - 1) + excess_kurtosis / count)`, and at most `effective_count - 1`.

    Args:
      replicates: `[count]`, the statistic without each block of groups in turn.
      effective_count: From `count_effective_groups`.
      is_bounded: Whether the statistic is a proportion, whose kurtosis is then ignored.

    Returns:
      The half width, or 0 if all replicates are equal.
    """
    count, deviations = len(replicates), replicates - replicates.mean()
    variance = np.mean(deviations**2)
    if not variance:
        return 0.0
    kurtosis = np.mean((deviations**2 / variance) ** 2)
    # The bias-corrected estimate, G2 of Joanes and Gill (1998).
    excess = ((count + 1) * (kurtosis - 3) + 6) * (count - 1) / ((count - 2) * (count - 3))
    excess = 0 if is_bounded else max(excess, 0)
    degrees_of_freedom = min(2 / (2 / (count - 1) + excess / count), effective_count - 1)
    return float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt((count - 1) * variance))


def _convert_to_error(name: str, value: float) -> float:
    """Returns the distance of the metric `name` from its best value."""
    return 1 - value if name in metrics.HIGHER_IS_BETTER else value


def _compute_proportion_bounds(value: float, sample_size: float) -> list[float]:
    """Returns the Clopper-Pearson interval at an effective size (Korn and Graubard, 1998)."""
    successes, failures = value * sample_size, (1 - value) * sample_size
    return [
        float(betaincinv(successes, failures + 1, 0.025)) if successes > 0 else 0.0,
        float(betaincinv(successes + 1, failures, 0.975)) if failures > 0 else 1.0,
    ]


def _compute_bounds(name: str, value: float, half_width: float) -> tuple[float, float]:
    """Returns the hull of the symmetric interval and the one on a variance-stabilizing scale.

    That scale is Fisher's z for correlations, and the logarithm of the error otherwise. A sample
    that lacks the rare large errors has both a low mean and a low variance, which it offsets.
    """
    if name in metrics.CORRELATIONS:
        clipped = np.clip(value, -1 + 1e-9, 1 - 1e-9)
        low, high = np.tanh(np.arctanh(clipped) + np.array([-1, 1]) * half_width / (1 - clipped**2))
        return min(low, value - half_width), max(high, value + half_width)
    error = _convert_to_error(name, value)
    excess = error * np.expm1(min(half_width / error, 20)) if error > 0 else half_width
    if name in metrics.HIGHER_IS_BETTER:
        return value - excess, value + half_width
    return value - half_width, value + excess


class Dispersion(NamedTuple):
    """The uncertainty of the mean errors on a reference sample, such as the training labels.

    A small test set often lacks the rare large errors of a skewed target, so it underestimates
    its own variance. A larger reference sample has them, and sets a minimum for that variance.

    Attributes:
      relative_half_widths: By metric, the half width of its 95% interval over its error.
      group_count: The effective group count of the reference sample.
      row_count: Its row count.
    """

    relative_half_widths: Mapping[str, float]
    group_count: float
    row_count: int

    def rescale_half_widths(self, group_ids: np.ndarray) -> dict[str, float]:
        """Returns the relative half widths for rows with `group_ids`; none for a larger sample."""
        ratio = min(
            self.group_count / count_effective_groups(group_ids), self.row_count / len(group_ids)
        )
        if ratio <= 1:
            return {}
        return {
            name: min(width * ratio**0.5, MAX_RELATIVE_HALF_WIDTH)
            for name, width in self.relative_half_widths.items()
        }


class EvaluationSet(NamedTuple):
    """The labeled rows on which predictions are scored.

    Attributes:
      task: The task, which defines the metrics.
      targets: `[rows, targets]`, NaN where missing.
      group_ids: `[rows]`. The jackknife leaves out the rows of a group together.
      ratings: The value of each class, if the classes are an ordinal scale.
      subsets: `[rows]`, the name of each row's subset, if subsets are also scored separately.
    """

    task: Task
    targets: np.ndarray
    group_ids: np.ndarray
    ratings: Sequence[float] = ()
    subsets: np.ndarray | None = None

    def score(
        self, predictions: np.ndarray, mask: np.ndarray | slice = slice(None)
    ) -> dict[str, float]:
        """Returns all metrics of `[rows, targets]` predictions, on the rows in `mask`."""
        targets, predictions = self.targets[mask], predictions[mask]
        scores = self.task.compute_metrics(targets, predictions)
        if len(self.ratings):
            scores |= metrics.rating_metrics(targets, predictions, self.ratings)
        if self.subsets is not None:
            scores |= metrics.subset_metrics(targets, predictions, self.subsets[mask])
        return scores

    def get_range(self, name: str) -> tuple[float, float]:
        """Returns the lowest and the highest value that the metric `name` can take."""
        if name in metrics.CORRELATIONS:
            return -1, 1
        class_count = self.targets.shape[1]
        maxima = dict.fromkeys((*metrics.HIGHER_IS_BETTER, "chebyshev"), 1.0) | {
            "kl": -np.log(metrics.EPSILON),
            "log_loss": -np.log(metrics.EPSILON),
            "clark": class_count**0.5,
            "canberra": class_count,
            "emd": np.abs(np.diff(self.ratings)).sum(),
            "rating_mae": np.ptp(self.ratings) if len(self.ratings) else np.inf,
        }
        return -np.inf if name == "r2" else 0, maxima.get(name, np.inf)

    def _has_skewed_target(self) -> bool:
        """Whether the absolute skewness of any regression target exceeds `MAX_SKEWNESS`.

        With few groups, it must also exceed two standard errors, `2 * sqrt(6 / groups)`.
        """
        threshold = max(MAX_SKEWNESS, 2 * (6 / len(np.unique(self.group_ids))) ** 0.5)
        targets = np.ma.masked_invalid(self.targets)
        skewness = ((targets.anom(0) / targets.std(0)) ** 3).mean(0).filled(0)
        return self.task.is_regression and bool((np.abs(skewness) > threshold).any())

    def _select_scored_rows(self, name: str) -> np.ndarray:
        """Returns a mask of the rows on which the metric `name` depends."""
        subset = name.partition("_")[2]
        if self.subsets is not None and subset in self.subsets:
            return self.subsets == subset
        return np.ones(len(self.targets), bool)

    def _compute_half_widths(self, predictions: np.ndarray, min_groups: int) -> dict[str, float]:
        """Returns the jackknife half width of each metric that has enough groups and varies."""
        if explain_withheld_interval(self.group_ids, min_groups):
            return {}
        group_indices = np.unique(self.group_ids, return_inverse=True)[1]
        group_count = group_indices.max() + 1
        cost = len(predictions)
        if self.task.is_categorical:
            cost = (cost + ROWS_PER_SKLEARN_CALL) * predictions.shape[1]
        max_blocks = np.clip(MAX_JACKKNIFE_ROWS // cost, MIN_BLOCKS, MAX_BLOCKS)
        blocks = (np.random.default_rng(0).permutation(group_count) % max_blocks)[group_indices]
        replicates = [self.score(predictions, blocks != block) for block in np.unique(blocks)]
        half_widths = {}
        for name, value in self.score(predictions).items():
            group_ids = self.group_ids[self._select_scored_rows(name)]
            if explain_withheld_interval(group_ids, min_groups):
                continue
            half_width = compute_half_width(
                np.array([replicate.get(name, value) for replicate in replicates]),
                count_effective_groups(group_ids),
                is_bounded=name in metrics.PROPORTIONS,
            )
            if half_width > 1e-12 * abs(value):
                half_widths[name] = half_width
        return half_widths

    def estimate_dispersion(self, predictions: np.ndarray) -> Dispersion:
        """Measures these rows as a reference sample, from `[rows, targets]` predictions."""
        half_widths = self._compute_half_widths(predictions, MIN_GROUPS)
        values = self.score(predictions)
        return Dispersion(
            relative_half_widths={
                name: half_widths[name] / error
                for name in HEAVY_TAILED_METRICS
                if name in half_widths and (error := _convert_to_error(name, values[name])) > 0
            },
            group_count=count_effective_groups(self.group_ids),
            row_count=len(predictions),
        )

    def compute_confidence_intervals(
        self,
        predictions: np.ndarray,
        min_groups: int = MIN_GROUPS,
        dispersion: Dispersion | None = None,
    ) -> dict[str, list[float]]:
        """Computes 95% confidence intervals by the jackknife over groups.

        Args:
          predictions: `[rows, targets]`.
          min_groups: The minimum group count for an interval.
          dispersion: That of a reference sample, which sets minimum widths.

        Returns:
          The lower and upper bound by metric name. A metric is omitted if its rows have too few
          groups (see also `MIN_GROUPS_IF_SKEWED`), or if it does not vary between groups, which
          leaves its variance unknown. An accuracy of 0 or 1 has the interval of one trial for each
          group.
        """
        values, result = self.score(predictions), {}
        minima = dispersion.rescale_half_widths(self.group_ids) if dispersion else {}
        required_counts = MIN_GROUPS_IF_SKEWED if not minima and self._has_skewed_target() else {}
        for name, half_width in self._compute_half_widths(predictions, min_groups).items():
            if len(np.unique(self.group_ids)) < required_counts.get(name, 0):
                continue
            if name in minima:
                half_width = max(half_width, minima[name] * _convert_to_error(name, values[name]))
            value = values[name]
            if name not in metrics.PROPORTIONS:
                bounds = _compute_bounds(name, value, half_width)
                result[name] = np.clip(bounds, *self.get_range(name)).tolist()
            elif 0 < value < 1:
                sample_size = value * (1 - value) * (ndtri(0.975) / half_width) ** 2
                result[name] = _compute_proportion_bounds(value, min(sample_size, len(predictions)))
        has_enough_groups = not explain_withheld_interval(self.group_ids, min_groups)
        if has_enough_groups and values.get("accuracy") in (0, 1):
            sample_size = count_effective_groups(self.group_ids)
            result["accuracy"] = _compute_proportion_bounds(values["accuracy"], sample_size)
        return result
