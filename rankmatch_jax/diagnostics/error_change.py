"""Estimates how much an approximation of a model, such as a quantized graph, raises its error."""

import dataclasses
from typing import NamedTuple

import numpy as np

from rankmatch_jax.diagnostics import bootstrap
from rankmatch_jax.tasks import Task

# An increase of this many times the tolerance is clear without a confidence interval.
MAX_TOLERANCE_MULTIPLE = 5
_MIN_ERROR = 1e-12


class ErrorChange(NamedTuple):
    """The primary metric of a model and of its approximation.

    Attributes:
      original_error: The error of the model.
      approximate_error: The error of its approximation.
      relative_change: The increase, as a fraction of the model's held-out error.
      interval: The 95% confidence interval of `relative_change`; None with too few groups.
    """

    original_error: float
    approximate_error: float
    relative_change: float
    interval: tuple[float, float] | None

    @property
    def conservative_change(self) -> float:
        """`relative_change` plus about one standard error."""
        upper_bound = self.interval[1] if self.interval else self.relative_change
        return (self.relative_change + upper_bound) / 2

    def is_clearly_worse(self, tolerance: float) -> bool:
        """Returns whether the increase is significantly above `tolerance`, or far above it."""
        is_significant = self.interval is not None and self.interval[0] > tolerance
        return is_significant or self.relative_change > MAX_TOLERANCE_MULTIPLE * tolerance


@dataclasses.dataclass(frozen=True)
class ComparisonSet:
    """Labeled rows on which a model and its approximation are compared.

    A model's errors on its own training rows are too small, and any perturbation raises small
    errors more than large ones. `out_of_fold_predictions` removes that bias. Without them, the
    estimate on training rows tends to overstate the increase.

    Attributes:
      task: Defines the metric.
      targets: `[rows, targets]`.
      group_ids: `[rows]`.
      out_of_fold_predictions: For training rows, `[rows, targets]`. If set, they stand for the
        model's predictions, and the approximation's deviation on each row is added to them.
      held_out_error: For other training rows, a lower bound of the relative change's denominator.
    """

    task: Task
    targets: np.ndarray
    group_ids: np.ndarray
    out_of_fold_predictions: np.ndarray | None = None
    held_out_error: float = 0.0

    def compare_predictions(self, original: np.ndarray, approximate: np.ndarray) -> ErrorChange:
        """Returns the paired change in error between two `[rows, targets]` predictions."""
        task, out_of_fold = self.task, self.out_of_fold_predictions
        if not np.isfinite(approximate).all():
            error = float(task.compute_row_errors(self.targets, original).mean())
            return ErrorChange(
                original_error=error,
                approximate_error=np.inf,
                relative_change=np.inf,
                interval=None,
            )
        if out_of_fold is not None:
            # This is `out_of_fold + approximate - original`, in logits for probabilities.
            midpoint = task.blend_predictions(0.5, out_of_fold, approximate)
            original, approximate = out_of_fold, task.blend_predictions(2, midpoint, original)
        before, after = (task.compute_row_errors(self.targets, x) for x in (original, approximate))
        changes = (after - before) / max(before.mean(), self.held_out_error, _MIN_ERROR)
        change, interval = float(changes.mean()), None
        if not bootstrap.explain_withheld_interval(self.group_ids):
            groups = np.unique(self.group_ids)
            half_width = bootstrap.compute_half_width(
                np.array([changes[self.group_ids != group].mean() for group in groups]),
                bootstrap.count_effective_groups(self.group_ids),
            )
            interval = (change - half_width, change + half_width)
        return ErrorChange(
            original_error=float(before.mean()),
            approximate_error=float(after.mean()),
            relative_change=change,
            interval=interval,
        )
