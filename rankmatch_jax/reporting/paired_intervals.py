"""Confidence intervals for the difference between two models that were scored on the same rows."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from rankmatch_jax.diagnostics.bootstrap import (
    EvaluationSet,
    count_effective_groups,
    explain_withheld_interval,
)

MAX_JACKKNIFE_BLOCKS = 30
# Relative to the score. Equivalent float32 training runs can differ by this much.
ROUNDING_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class PairedRuns:
    """A run and its baseline run, with the same seed and fold.

    Attributes:
      scores: The metrics of the run and of the baseline run.
      evaluation_set: The scored rows, with group ids shared by all pairs; None if not stored.
      predictions: `[rows, targets]` of both runs, if `evaluation_set` is set.
    """

    scores: Sequence[Mapping[str, float]]
    evaluation_set: EvaluationSet | None = None
    predictions: Sequence[np.ndarray] = ()


@dataclasses.dataclass(frozen=True)
class Difference:
    """A mean paired difference, with the half width of its 95% interval or why it has none."""

    mean: float
    pair_count: int
    half_width: float | None = None
    withheld_reason: str = ""

    @property
    def bounds(self) -> tuple[float, float] | None:
        if self.half_width is None:
            return None
        return self.mean - self.half_width, self.mean + self.half_width


def _compute_jackknife_variances(
    pairs: Sequence[PairedRuns], group_ids: np.ndarray, metrics: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Returns by metric the delete-a-block jackknife variance and its degrees of freedom."""
    groups, group_indices = np.unique(group_ids, return_inverse=True)
    block_count = min(len(groups), MAX_JACKKNIFE_BLOCKS)
    group_blocks = np.random.default_rng(0).permutation(len(groups)) % block_count
    differences = np.full((block_count, len(pairs), len(metrics)), np.nan)
    for pair_index, pair in enumerate(pairs):
        assert pair.evaluation_set is not None
        row_blocks = group_blocks[np.searchsorted(groups, pair.evaluation_set.group_ids)]
        for block in range(block_count):
            mask = row_blocks != block
            mask |= ~mask.any()  # A fold can lie within one block.
            scores, baseline = (
                pair.evaluation_set.score(values, mask) for values in pair.predictions
            )
            differences[block, pair_index] = [
                scores.get(metric, np.nan) - baseline.get(metric, np.nan) for metric in metrics
            ]
    variances = (block_count - 1) * differences.mean(1).var(0)
    effective_count = count_effective_groups(group_blocks[group_indices])
    return {
        metric: (float(variance), max(effective_count - 1, 1))
        for metric, variance in zip(metrics, variances, strict=True)
    }


def estimate_differences(
    pairs: Sequence[PairedRuns], metrics: Sequence[str]
) -> dict[str, Difference]:
    """Estimates each metric of the runs minus that of their baseline runs.

    The variance of the mean over pairs and the jackknife variance over groups of scored rows are
    added. The interval is Student's t with the Welch-Satterthwaite degrees of freedom.

    Args:
      pairs: At least one. If a pair has no stored rows, the interval is over pairs alone.
      metrics: Names that all scores have.

    Returns:
      The difference by metric.
    """
    evaluation_sets = [pair.evaluation_set for pair in pairs if pair.evaluation_set is not None]
    row_variances, reason = {}, ""
    if len(evaluation_sets) == len(pairs):
        group_ids = np.concatenate([evaluation_set.group_ids for evaluation_set in evaluation_sets])
        reason = explain_withheld_interval(group_ids) or ""
        if not reason:
            row_variances = _compute_jackknife_variances(pairs, group_ids, metrics)
    elif len(pairs) == 1:
        reason = "one pair"

    def estimate_difference(metric: str) -> Difference:
        scores, baseline = np.array([[s[metric] for s in pair.scores] for pair in pairs]).T
        result = Difference(mean=float(np.mean(scores - baseline)), pair_count=len(pairs))
        components = [row_variances[metric]] if row_variances else []
        if len(pairs) > 1:
            components.append((np.var(scores - baseline, ddof=1) / len(pairs), len(pairs) - 1))
        if reason or not np.isfinite(components).all():
            return dataclasses.replace(
                result, withheld_reason=reason or "the stored rows do not determine this metric"
            )
        total = sum(variance for variance, _ in components)
        degrees = 1 / sum((v / total) ** 2 / count for v, count in components) if total else 1
        half_width = stdtrit(degrees, 0.975) * total**0.5
        tolerance = ROUNDING_TOLERANCE * np.abs(baseline).mean()
        return dataclasses.replace(result, half_width=float(max(half_width, tolerance)))

    return {metric: estimate_difference(metric) for metric in metrics}
