"""Task objects, which define what a model's targets and raw outputs mean."""

import abc
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from rankmatch_jax import classification_metrics, constant_predictors, losses, metrics
from rankmatch_jax.utils import arrays

DECISION_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """The link function, supervised loss, metrics and best constants of one type of target.

    Attributes:
      name: The value of `data.task`.
      default_method: The value of `method` if the user sets none.
      is_distribution: Whether each row of targets is non-negative and sums to 1.
      is_regression: Whether the targets are real measurements, rather than probabilities.
      is_categorical: Whether every target is 0 or 1. Such a task has decisions, and conformal
        prediction sets in place of intervals.
      primary_metric: The metric that `compute_row_errors` returns for each row.
      max_target: The largest possible target value. Only unbounded targets can be outliers.
      pools_errors: Whether the errors of all columns are on one scale. If so, they have one
        conformal quantile and are averaged within a row; otherwise each column is separate.
    """

    name: ClassVar[str]
    default_method: ClassVar[str]
    is_distribution: ClassVar[bool]
    is_regression: ClassVar[bool] = False
    is_categorical: ClassVar[bool] = False
    primary_metric: ClassVar[str]
    max_target: ClassVar[float]
    pools_errors: ClassVar[bool]

    @abc.abstractmethod
    def loss(self, targets: Array, outputs: Array) -> Array:
        """Returns the supervised loss of each sample, `[...]`, from `[..., targets]` arrays."""

    @abc.abstractmethod
    def link(self, outputs: Array) -> Array:
        """Maps raw network outputs, `[..., targets]`, to the space of the targets."""

    @abc.abstractmethod
    def compute_metrics(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        """Returns the test metrics of `[rows, targets]` predictions, the primary one first."""

    @abc.abstractmethod
    def blend_predictions(self, weight: float, first: Any, second: Any) -> Any:
        """Averages two `[rows, targets]` predictions, with `weight` on `first`."""

    @abc.abstractmethod
    def fit_constants(
        self, targets: np.ndarray, ratings: Sequence[float] = ()
    ) -> dict[str, np.ndarray]:
        """Fits the constant prediction that optimizes each metric.

        Args:
          targets: `[rows, targets]` training labels, NaN where missing.
          ratings: The value of each class, if the classes are an ordinal scale.

        Returns:
          A `[targets]` prediction by metric name. The entry "mean" serves all other metrics.
        """

    def compute_error_scale_features(
        self, predictions: np.ndarray, mean: np.ndarray, std: np.ndarray
    ) -> np.ndarray:
        """Computes the regressors of the log error scale in normalized conformal prediction.

        Args:
          predictions: `[rows, targets]`.
          mean: `[targets]`, the mean of the calibration set's predictions.
          std: `[targets]`, their standard deviation.

        Returns:
          `[rows, targets, 2]`. The default of zeros gives every prediction the same scale.
        """
        return np.zeros((*predictions.shape, 2))

    def is_supported_by(self, task_names: Collection[str]) -> bool:
        """Returns whether a method or learner that lists `task_names` can fit this task."""
        return self.name in task_names

    def compute_decisions(self, predictions: np.ndarray) -> np.ndarray:
        """Returns a `[rows, targets]` mask of the predicted classes, if `is_categorical`."""
        raise NotImplementedError(f"data.task={self.name} has no decisions.")

    def compute_target_metrics(
        self, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[int, dict[str, float]]:
        """Returns metrics by column index, or nothing if columns cannot be scored separately."""
        return {}

    def compute_row_errors(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Returns the primary metric of each row, `[rows]`, from `[rows, targets]` arrays."""
        return metrics.row_errors(self.name, targets, predictions)


class DistributionTask(Task):
    """Label distribution learning: outputs are logits, and the loss is the KL divergence."""

    name = "distribution"
    default_method = "rankmatch"
    is_distribution = True
    primary_metric = "kl"
    max_target = 1
    pools_errors = True

    def loss(self, targets: Array, outputs: Array) -> Array:
        return losses.kl_divergence(targets, outputs)

    def link(self, outputs: Array) -> Array:
        return jax.nn.softmax(outputs)

    def compute_metrics(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return metrics.distribution_metrics(targets, predictions)

    def blend_predictions(self, weight: float, first: Any, second: Any) -> Any:
        """Returns the normalized weighted geometric mean."""
        xp = arrays.get_array_namespace(first)
        first, second = (xp.log(xp.maximum(x, 1e-30)) for x in (first, second))
        return arrays.softmax(weight * first + (1 - weight) * second)

    def fit_constants(
        self, targets: np.ndarray, ratings: Sequence[float] = ()
    ) -> dict[str, np.ndarray]:
        return constant_predictors.fit_distribution_constants(targets, ratings)

    def compute_error_scale_features(
        self, predictions: np.ndarray, mean: np.ndarray, std: np.ndarray
    ) -> np.ndarray:
        """Returns the log Bernoulli variance of each probability, padded with 0."""
        return np.stack([np.log(predictions * (1 - predictions) + 1e-3), 0 * predictions], axis=-1)


class RegressionTask(Task):
    """Regression of one or more targets, some of which may be missing (NaN) in a row."""

    name = "regression"
    default_method = "clss"
    is_distribution = False
    is_regression = True
    primary_metric = "mae"
    max_target = np.inf
    pools_errors = False

    def loss(self, targets: Array, outputs: Array) -> Array:
        return losses.squared_error(targets, outputs)

    def link(self, outputs: Array) -> Array:
        return outputs

    def compute_metrics(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return metrics.regression_metrics(targets, predictions)

    def blend_predictions(self, weight: float, first: Any, second: Any) -> Any:
        return weight * first + (1 - weight) * second

    def fit_constants(
        self, targets: np.ndarray, ratings: Sequence[float] = ()
    ) -> dict[str, np.ndarray]:
        return constant_predictors.fit_regression_constants(targets)

    def compute_error_scale_features(
        self, predictions: np.ndarray, mean: np.ndarray, std: np.ndarray
    ) -> np.ndarray:
        """Returns a linear and a quadratic function of the standardized prediction."""
        standardized = ((predictions - mean) / std).clip(-2.5, 2.5)
        return np.stack([standardized, (standardized**2 - 1) / 2], axis=-1)

    def compute_target_metrics(
        self, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[int, dict[str, float]]:
        return metrics.target_metrics(targets, predictions)


class ClassificationTask(DistributionTask):
    """One class for each row. Targets are one-hot, so their KL divergence is the log loss."""

    name = "classification"
    is_categorical = True
    primary_metric = "log_loss"

    def is_supported_by(self, task_names: Collection[str]) -> bool:
        return self.name in task_names or DistributionTask.name in task_names

    def compute_decisions(self, predictions: np.ndarray) -> np.ndarray:
        return np.arange(predictions.shape[1]) == predictions.argmax(-1, keepdims=True)

    def compute_metrics(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        log_loss = float(self.compute_row_errors(targets, predictions).mean())
        scores = classification_metrics.compute_multiclass_metrics(targets, predictions)
        return {"log_loss": log_loss} | scores

    def fit_constants(
        self, targets: np.ndarray, ratings: Sequence[float] = ()
    ) -> dict[str, np.ndarray]:
        return constant_predictors.fit_classification_constants(targets, ratings)

    def compute_target_metrics(
        self, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[int, dict[str, float]]:
        decisions = self.compute_decisions(predictions)
        return classification_metrics.compute_class_metrics(targets, predictions, decisions)

    def compute_row_errors(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        return -(targets * np.log(np.maximum(predictions, metrics.EPSILON, dtype=float))).sum(-1)


class MultilabelTask(Task):
    """Independent binary labels, NaN where unknown. Outputs are logits of a sigmoid."""

    name = "multilabel"
    default_method = "rankmatch"
    is_distribution = False
    is_categorical = True
    primary_metric = "log_loss"
    max_target = 1
    pools_errors = True

    def loss(self, targets: Array, outputs: Array) -> Array:
        return losses.binary_cross_entropy(targets, outputs)

    def link(self, outputs: Array) -> Array:
        return jax.nn.sigmoid(outputs)

    def compute_decisions(self, predictions: np.ndarray) -> np.ndarray:
        return predictions > DECISION_THRESHOLD

    def compute_metrics(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        log_loss = float(self.compute_row_errors(targets, predictions).mean())
        decisions = self.compute_decisions(predictions)
        scores = classification_metrics.compute_multilabel_metrics(targets, predictions, decisions)
        return {"log_loss": log_loss} | scores

    def blend_predictions(self, weight: float, first: Any, second: Any) -> Any:
        """Returns the sigmoid of the weighted mean of the logits."""
        xp = arrays.get_array_namespace(first)
        first, second = (
            xp.log(xp.maximum(x, 1e-30) / xp.maximum(1 - x, 1e-7)) for x in (first, second)
        )
        return xp.exp(-xp.logaddexp(0, -weight * first - (1 - weight) * second))

    def fit_constants(
        self, targets: np.ndarray, ratings: Sequence[float] = ()
    ) -> dict[str, np.ndarray]:
        return constant_predictors.fit_multilabel_constants(targets)

    def compute_target_metrics(
        self, targets: np.ndarray, predictions: np.ndarray
    ) -> dict[int, dict[str, float]]:
        decisions = self.compute_decisions(predictions)
        return classification_metrics.compute_class_metrics(targets, predictions, decisions)

    def compute_row_errors(self, targets: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        cell_losses = classification_metrics.compute_binary_log_losses(targets, predictions)
        return np.nanmean(cell_losses, axis=-1)


DISTRIBUTION, REGRESSION = DistributionTask(), RegressionTask()
CLASSIFICATION, MULTILABEL = ClassificationTask(), MultilabelTask()
TASKS: dict[str, Task] = {
    task.name: task for task in (DISTRIBUTION, REGRESSION, CLASSIFICATION, MULTILABEL)
}
