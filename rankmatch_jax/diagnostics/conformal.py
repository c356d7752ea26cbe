"""Conformal prediction intervals and prediction sets, calibrated on held-out residuals."""

import dataclasses

import numpy as np
from scipy import optimize

from rankmatch_jax import metrics
from rankmatch_jax.data import outliers
from rankmatch_jax.models.base import serializable
from rankmatch_jax.tasks import Task
from rankmatch_jax.utils.errors import UserError

MAX_RESIDUAL_COUNT = 20_000
SLOPE_PRIOR_PRECISION = 10
GROUPS_PER_OUTLIER = 50


def _compute_row_weights(group_ids: np.ndarray) -> np.ndarray:
    """Returns `[rows]` weights that sum to 1 within each group."""
    _, inverse, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    return 1 / sizes[inverse]


def _count_independent_errors(errors: np.ndarray, group_ids: np.ndarray) -> float:
    """Estimates the effective sample size of absolute `errors` whose groups have equal weight.

    It is `group_count / mean(icc + (1 - icc) / sizes)`, where `icc` is the intraclass correlation
    of the errors' ranks. It lies between the group count and the row count.
    """
    _, inverse, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    if len(sizes) == len(errors) or not np.ptp(errors):
        return len(sizes)
    ranks = np.searchsorted(np.sort(errors), errors)
    deviations = ranks - (np.bincount(inverse, ranks) / sizes)[inverse]
    within_variance = deviations @ deviations / (len(errors) - len(sizes))
    correlation = np.clip(1 - within_variance / ranks.var(ddof=1), 0, 1)
    return len(sizes) / np.mean(correlation + (1 - correlation) / sizes)


def _compute_quantile(
    errors: np.ndarray, group_ids: np.ndarray, sample_size: float, coverage: float
) -> float:
    """Returns the conformal quantile of `errors`, in which each group has the same weight."""
    weights = _compute_row_weights(group_ids)
    return np.quantile(
        errors,
        min(coverage * (sample_size + 1) / sample_size, 1),
        method="inverted_cdf",
        weights=weights if np.ptp(weights) else None,
    )


def _count_required_groups(coverage: float) -> int:
    return max(int(np.ceil(coverage / (1 - coverage) - 1e-9)), 2)


def compute_set_scores(predictions: np.ndarray) -> np.ndarray:
    """Returns the nonconformity score of each class, `-log(probability)`."""
    return -np.log(np.maximum(predictions, metrics.EPSILON, dtype=float))


def compute_residuals(task: Task, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Returns `[rows, targets]` signed errors or, for a categorical task, true classes' scores.

    The result is NaN for a missing target, and for a class that a row does not have.

    Args:
      task: The task of the targets.
      targets: `[rows, targets]`.
      predictions: `[rows, targets]`, made without those targets.
    """
    if task.is_categorical:
        return np.where(targets == 1, compute_set_scores(predictions), np.nan)
    return targets - predictions


@serializable
class ConformalCalibration:
    """Held-out residuals, normalized by an error scale `exp(features(prediction) @ slopes)`.

    Attributes:
      task: The task, whose `compute_error_scale_features` gives the features.
      prediction_mean: `[targets]`, the mean of the held-out predictions.
      prediction_std: `[targets]`, their standard deviation.
      slopes: `[targets, 2]`, or `[2]` if the task pools its errors.
      residuals: `[rows, targets]`, from `compute_residuals` and divided by the error scale.
      lower_bound: `[targets]`, 0 for a target with no negative label, and otherwise `-inf`.
      group_ids: `[rows]`, the group of each row of `residuals`. If None, rows are independent.
      nonzero_mask: `[rows, classes]`, where a distribution's label is above 0. If set, the coverage
        also holds among those classes alone.
      fallback: The calibration for a coverage for which `residuals` has too few groups.
    """

    task: Task
    prediction_mean: np.ndarray
    prediction_std: np.ndarray
    slopes: np.ndarray
    residuals: np.ndarray
    lower_bound: np.ndarray
    group_ids: np.ndarray | None = None
    nonzero_mask: np.ndarray | None = None
    fallback: "ConformalCalibration | None" = None

    def compute_error_scales(self, predictions: np.ndarray) -> np.ndarray:
        """Returns the relative error scale, `[rows, targets]`, of each prediction."""
        features = self.task.compute_error_scale_features(
            predictions, self.prediction_mean, self.prediction_std
        )
        return np.exp((features * self.slopes).sum(-1))

    @property
    def _row_groups(self) -> np.ndarray:
        return np.arange(len(self.residuals)) if self.group_ids is None else self.group_ids

    def explain_withheld(self, coverage: float) -> str | None:
        """Returns why there are no intervals at `coverage`, or None if there are."""
        if not 0 < coverage < 1:
            return (
                f"coverage={coverage} is invalid: expected a number between 0 and 1, such as 0.9."
            )
        required_count, is_observed = _count_required_groups(coverage), ~np.isnan(self.residuals)
        masks = [is_observed.any(-1)] if self.task.is_categorical else is_observed.T
        group_count, row_count = min(
            ((len(np.unique(self._row_groups[mask])), mask.sum()) for mask in masks if mask.any()),
            default=(0, 0),
        )
        if group_count >= required_count:
            return None
        if self.fallback:
            return self.fallback.explain_withheld(coverage)
        unit = "labels" if group_count == row_count else "labeled groups"
        kind = "sets" if self.task.is_categorical else "intervals"
        return (
            f"No prediction {kind}: a coverage of {coverage} needs {required_count} {unit} with"
            f" held-out errors, and this model has {group_count}."
        )

    def _select_calibration(self, coverage: float) -> "ConformalCalibration":
        """Returns the first of `self` and its fallbacks that has enough groups for `coverage`."""
        if reason := self.explain_withheld(coverage):
            raise UserError(reason)
        if self.fallback and dataclasses.replace(self, fallback=None).explain_withheld(coverage):
            return self.fallback._select_calibration(coverage)
        return self

    def _compute_class_thresholds(self, coverage: float) -> np.ndarray:
        """Returns the conformal quantile of each class's own scores, `[classes]`.

        A class with too few groups gets its highest score, here or in `fallback`. A class with one
        group gets 0: its out-of-fold score is from a model that has not seen it, and would put
        the class in most sets.
        """
        thresholds = np.zeros(self.residuals.shape[1])
        inherited = self.fallback._compute_class_thresholds(coverage) if self.fallback else None
        for column, mask in enumerate(~np.isnan(self.residuals).T):
            scores, group_ids = self.residuals[mask, column], self._row_groups[mask]
            group_count = len(np.unique(group_ids))
            if group_count > 1:
                sample_size = _count_independent_errors(scores, group_ids)
                thresholds[column] = _compute_quantile(scores, group_ids, sample_size, coverage)
            if inherited is not None and group_count < _count_required_groups(coverage):
                thresholds[column] = max(thresholds[column], inherited[column])
        return thresholds

    def predict_sets(self, predictions: np.ndarray, coverage: float) -> np.ndarray:
        """Computes sets that contain a true class of a row from a new group.

        A set is the union of the predicted classes, the marginal set and the class-conditional set
        of Sadinle, Lei and Wasserman (2019). Marginal sets alone would omit rare classes. A class
        with `1 < n < coverage / (1 - coverage)` groups is covered with probability `n / (n + 1)`.

        Args:
          predictions: `[rows, classes]` probabilities.
          coverage: The minimum probability that a set contains a true class.

        Returns:
          A `[rows, classes]` mask of the classes in each set.

        Raises:
          UserError: If the task is not categorical, or with the reason of `explain_withheld`.
        """
        if not self.task.is_categorical:
            raise UserError(
                f"data.task={self.task.name} has prediction intervals, not prediction sets."
            )
        calibration = self._select_calibration(coverage)
        rows, columns = np.nonzero(~np.isnan(calibration.residuals))
        scores, group_ids = calibration.residuals[rows, columns], calibration._row_groups[rows]
        sample_size = _count_independent_errors(scores, group_ids)
        thresholds = np.maximum(
            _compute_quantile(scores, group_ids, sample_size, coverage),
            calibration._compute_class_thresholds(coverage),
        )
        is_conforming = compute_set_scores(predictions) <= thresholds
        return is_conforming | self.task.compute_decisions(predictions)

    def _compute_half_widths(self, coverage: float) -> np.ndarray:
        """Returns the quantile of the scaled errors: one per regression target, or one in all."""
        errors, group_ids = np.abs(self.residuals), self._row_groups
        if self.task.pools_errors:
            sample_size = _count_independent_errors(errors.mean(-1), group_ids)
            cell_groups = np.broadcast_to(group_ids[:, None], errors.shape)
            masks = [~np.isnan(errors), *([] if self.nonzero_mask is None else [self.nonzero_mask])]
            return np.max(
                [_compute_quantile(errors[m], cell_groups[m], sample_size, coverage) for m in masks]
            )
        half_widths = np.full(errors.shape[1], np.nan)
        for column, mask in enumerate(~np.isnan(errors).T):
            if mask.any():
                observed = errors[mask, column], group_ids[mask]
                sample_size = _count_independent_errors(*observed)
                half_widths[column] = _compute_quantile(*observed, sample_size, coverage)
        return half_widths

    def predict_intervals(
        self, predictions: np.ndarray, coverage: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Computes bounds that contain the label of a row from a new group.

        Groups have equal weight, and a coverage `c` needs `c / (1 - c)` of them, as in hierarchical
        conformal prediction (Lee, Barber and Willett, 2023).

        Args:
          predictions: `[rows, targets]`.
          coverage: The probability that an interval contains the label.

        Returns:
          The lower and the upper bounds, each `[rows, targets]`.

        Raises:
          UserError: If the task is categorical, or with the reason of `explain_withheld`.
        """
        if self.task.is_categorical:
            raise UserError(
                f"data.task={self.task.name} has prediction sets, not prediction intervals."
            )
        if (calibration := self._select_calibration(coverage)) is not self:
            return calibration.predict_intervals(predictions, coverage)
        half_widths = self._compute_half_widths(coverage) * self.compute_error_scales(predictions)
        lower = np.maximum(predictions - half_widths, np.minimum(self.lower_bound, predictions))
        return lower, np.minimum(predictions + half_widths, self.task.max_target)


def _fit_slopes(features: np.ndarray, errors: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Returns the `[2]` MAP slopes of the log scale of Laplace errors, under a Gaussian prior."""
    mask = ~np.isnan(errors)
    features, errors, group_ids = features[mask], np.abs(errors[mask]), group_ids[mask]
    if not errors.any():
        return np.zeros(2)
    features = features - features.mean(0)
    errors = errors / errors.mean()
    sample_size = _count_independent_errors(errors, group_ids)
    weights = _compute_row_weights(group_ids)

    def compute_loss(slopes: np.ndarray) -> float:
        mean_error = np.average(errors * np.exp(-features @ slopes), weights=weights)
        return sample_size * np.log(mean_error) + SLOPE_PRIOR_PRECISION * slopes @ slopes

    return optimize.minimize(compute_loss, np.zeros(2)).x


def mask_outlier_labels(task: Task, targets: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Replaces likely entry errors among unbounded targets by NaN.

    A column with more than one outlier per `GROUPS_PER_OUTLIER` groups has a heavy tail, and is
    left unchanged.

    Args:
      task: The task of `targets`.
      targets: `[rows, targets]` labels, NaN where missing.
      group_ids: `[rows]`.

    Returns:
      `[rows, targets]` labels.
    """
    if np.isfinite(task.max_target):
        return targets
    is_outlier = outliers.find_outliers(targets, outliers.TARGET_SPREAD_FACTOR)
    max_count = max(len(np.unique(group_ids)) // GROUPS_PER_OUTLIER, 1)
    return np.where(is_outlier & (is_outlier.sum(0) <= max_count), np.nan, targets)


def compute_lower_bound(targets: np.ndarray) -> np.ndarray:
    """Returns 0 for each column of `[rows, targets]` without a negative label, and else `-inf`."""
    return np.where((targets < 0).any(0), -np.inf, 0)


def calibrate_intervals(
    task: Task, targets: np.ndarray, predictions: np.ndarray, group_ids: np.ndarray | None = None
) -> ConformalCalibration:
    """Calibrates normalized conformal prediction (Papadopoulos et al., 2008), without outliers.

    Args:
      task: The task of `targets`.
      targets: `[rows, targets]`, NaN where missing.
      predictions: `[rows, targets]`, each predicted without the labels of its group.
      group_ids: `[rows]`. By default, each row is a separate group.

    Returns:
      The calibration, with at most `MAX_RESIDUAL_COUNT` rows. A categorical task keeps all rows,
      since a subsample could lack its rare classes.
    """
    stride = 1 if task.is_categorical else len(targets) // MAX_RESIDUAL_COUNT + 1
    group_ids = (np.arange(len(targets)) if group_ids is None else group_ids)[::stride]
    lower_bound = compute_lower_bound(targets)
    targets, predictions = targets[::stride], predictions[::stride]
    errors = compute_residuals(task, mask_outlier_labels(task, targets, group_ids), predictions)
    finite_predictions = np.ma.masked_invalid(predictions)
    mean, std = finite_predictions.mean(0).filled(0), finite_predictions.std(0).filled(0)
    std = np.where(std > 0, std, 1)
    features = task.compute_error_scale_features(predictions, mean, std)
    if task.is_categorical:
        slopes = np.zeros(2)
    elif task.pools_errors:
        slopes = _fit_slopes(features.reshape(-1, 2), errors.reshape(-1), np.arange(errors.size))
    else:
        slopes = np.stack(
            [_fit_slopes(features[:, i], errors[:, i], group_ids) for i in range(errors.shape[1])]
        )
    return ConformalCalibration(
        task=task,
        prediction_mean=mean,
        prediction_std=std,
        slopes=slopes,
        residuals=errors / np.exp((features * slopes).sum(-1)),
        lower_bound=lower_bound,
        group_ids=group_ids,
        nonzero_mask=targets > 0 if task.pools_errors and not task.is_categorical else None,
    )
