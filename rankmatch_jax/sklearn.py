"""Estimators for scikit-learn's pipelines and searches. A row of NaN in `y` is unlabeled."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from rankmatch_jax.config import builders, loading, resolve
from rankmatch_jax.config.components import DatasetInfo
from rankmatch_jax.data.readers import arrays, named_inputs, raw_inputs
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.data.tables.table import Column, Table, normalize_name
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.data.tables.target_values import read_targets
from rankmatch_jax.data.validation import validate_dataset
from rankmatch_jax.experiments.timing.planner import plan_run
from rankmatch_jax.experiments.timing.workload import Workload
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.tasks import CLASSIFICATION, DISTRIBUTION, MULTILABEL, REGRESSION, Task
from rankmatch_jax.training.batching import raise_error
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.errors import UserError, format_names, raise_issues


def _read_class_labels(columns: Sequence[Column]) -> tuple[list[str], np.ndarray]:
    """Returns the classes in the cells, possibly only one, and `[rows, classes]` distributions."""
    indices = range(len(columns[0].content))
    table_schema = TableSchema(
        column_by_role={}, targets=tuple(column.name for column in columns), form="choices"
    )
    targets = read_targets(Table("y", Path(), columns, indices, indices), table_schema)
    raise_issues([issue for _, issue in targets.issues])
    return list(targets.names), targets.values / targets.values.sum(-1, keepdims=True)


class _Estimator(BaseEstimator):
    """The base estimator. `X` is any input of `from_arrays`. No labels are held out.

    Args:
      recipe: The recipe. "quick" fits the Gaussian-process probe alone, in seconds.
      method: The method; by default the recipe's.
      settings: Other config values by dotted key, such as `{"probe.loss": "squared"}`.
      seed: The seed of a network's initial weights and batches.
    """

    _task: ClassVar[Task]

    def __init__(
        self,
        recipe: str = "quick",
        method: str | None = None,
        settings: Mapping[str, Any] | None = None,
        seed: int = 1,
    ) -> None:
        self.recipe = recipe
        self.method = method
        self.settings = settings
        self.seed = seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.required = True
        return tags

    def _validate_inputs(self, X: Any, reset: bool) -> Any:
        """Applies scikit-learn's checks to numeric arrays. Tables and images are unchanged."""
        if raw_inputs.is_data_frame(X) and reset:
            self.n_features_in_ = X.shape[1]
            self.feature_names_in_ = np.array(X.columns, object)
        if not sparse.issparse(X) and (  # A sparse DOK matrix is a dict.
            isinstance(X, Mapping) or raw_inputs.is_data_frame(X) or raw_inputs.contains_images(X)
        ):
            return X
        return validate_data(
            self,
            X,
            reset=reset,
            dtype=np.float64,
            ensure_all_finite="allow-nan",
            ensure_min_samples=1 + reset,
        )

    def _check_has_targets(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fits the model. It writes nothing but the cache.

        Args:
          X: The inputs: `[rows, features]` numbers, a data frame, images or file paths; or a
            dict of such inputs by name.
          y: The targets, `[rows]` or `[rows, targets]`. A row of NaN is unlabeled.
          groups: A group id for each row, `[rows]`. Internal folds never split a group.

        Returns:
          The estimator.
        """
        start_time = time.monotonic()
        self._check_has_targets(y)
        X = self._validate_inputs(X, reset=True)
        if not self._task.is_distribution and not raw_inputs.is_data_frame(y):
            y = check_array(
                y, ensure_2d=False, ensure_all_finite="allow-nan", dtype=np.float64, input_name="y"
            )
        if isinstance(X, np.ndarray):
            check_consistent_length(X, y)
        if not self._task.is_distribution and np.isnan(np.asarray(y, float)).all():
            raise ValueError(
                "Input y contains NaN in every row, so there is no label to learn from."
            )
        overrides = {"recipe": self.recipe, "method": self.method, "seed": self.seed}
        settings = loading.parse_settings(loading.get_config("custom", self.settings, **overrides))
        dataset = arrays.from_arrays(
            X,
            y,
            task=self._task.name,
            groups=groups,
            image_column=settings.get("data.image_column"),
            feature_columns=settings.get("data.feature_columns", ()),
        )
        validated = validate_dataset(dataset, min_label_count=2)
        dataset, indices = validated.dataset, np.arange(len(validated.digests))
        samples = validated.make_samples(indices, indices, validated.fit_input_spec(indices))
        dataset_info = DatasetInfo(
            task=self._task,
            modality=dataset.modality,
            labeled_count=len(samples.labeled),
            unlabeled_count=len(samples.unlabeled),
        )
        config = resolve.resolve_settings(settings, dataset_info)
        builders.warn_if_method_is_unused(settings, config)
        workload = Workload(
            settings=settings,
            config=config,
            learner=builders.build_learner(config, dataset_info),
            dataset_info=dataset_info,
            validated=validated,
            samples=samples,
            training_indices=indices,
            fixed_keys=settings.keys(),
        )
        workload = plan_run(workload, start_time)
        request = FitRequest(workload.learner, workload.samples)
        self.input_spec_ = workload.input_spec
        self.model_ = workload.learner.fit_batched({0: request}, raise_error)[0]
        self.features_ = tuple(dataset.features)
        self.target_names_ = list(dataset.target_names)
        self.is_flat_ = self._task.is_regression and np.ndim(y) == 1
        if self.input_spec_.is_spatial:
            cache.evict_lru_entries()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns `[rows, targets]` predictions, or `[rows]` if a regressor's `y` was flat."""
        check_is_fitted(self)
        X, spec = self._validate_inputs(X, reset=False), self.input_spec_
        inputs = named_inputs.read_model_inputs(X, spec, self.features_)
        raise_issues(list(inputs.issues.values()))
        predictions = predict_dataset(self.model_, Inputs.from_values(inputs.values, spec))
        return predictions[:, 0] if self.is_flat_ else predictions

    def _read_targets(self, y: Any) -> np.ndarray:
        """Parses `y` as `fit` does, and orders its columns as those of `predict`.

        Columns match by name, or by position if either `y` has no names. Class labels that `fit`
        did not see get additional columns at the end.
        """
        if not raw_inputs.is_data_frame(y) and not self._task.is_distribution:
            y = np.asarray(y, float)
        columns, expected = arrays.make_target_columns(y, None), self.target_names_
        are_classes = self._task.is_distribution and (
            len(columns) == 1 or not all(column.is_numeric for column in columns)
        )
        if are_classes:
            names, values = _read_class_labels(columns)
        else:
            dataset = arrays.from_arrays(np.arange(len(y))[:, None], y, task=self._task.name)
            names, values = list(dataset.target_names), dataset.targets
        default_names = [f"target_{index}" for index in range(len(expected))]
        is_positional = len(names) == 1 or default_names in (names, expected)
        if not are_classes and is_positional and len(names) == len(expected):
            return values
        keys, expected_keys = [*map(normalize_name, names)], [*map(normalize_name, expected)]
        if expected == default_names if are_classes else set(keys) != set(expected_keys):
            raise UserError(
                f"y has the targets {format_names(names)}, expected {format_names(expected)}."
            )
        indices = {key: index for index, key in enumerate(dict.fromkeys(expected_keys + keys))}
        targets = np.zeros((len(values), len(indices)))
        targets[:, [indices[key] for key in keys]] = values
        return targets


class Regressor(RegressorMixin, MultiOutputMixin, _Estimator):
    """Predicts one or more regression targets."""

    _task = REGRESSION

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the mean over targets of R^2 on each one's labeled rows. `y` is as in `fit`."""
        predictions, targets = self.predict(X), self._read_targets(y)
        check_consistent_length(predictions, targets, sample_weight)
        predictions = predictions.reshape(targets.shape)
        weights = np.ones(len(targets)) if sample_weight is None else np.asarray(sample_weight)
        scores = [
            r2_score(targets[mask, column], predictions[mask, column], sample_weight=weights[mask])
            for column, mask in enumerate(~np.isnan(targets).T)
            if mask.any()
        ]
        return float(np.mean(scores))


class DistributionEstimator(MultiOutputMixin, _Estimator):
    """Predicts label distributions. `y` is `[rows, classes]` vote counts or probabilities."""

    _task = DISTRIBUTION

    def score(self, X: Any, y: Any) -> float:
        """Returns minus the mean KL divergence over the labeled rows. `y` is as in `fit`."""
        predictions, targets = self.predict(X), self._read_targets(y)
        check_consistent_length(predictions, targets)
        predictions = np.pad(predictions, ((0, 0), (0, targets.shape[1] - predictions.shape[1])))
        mask = ~np.isnan(targets).any(-1)
        return -float(self._task.compute_row_errors(targets[mask], predictions[mask]).mean())


class Classifier(ClassifierMixin, _Estimator):
    """Predicts one class for each row. `y` is `[rows]` labels, with NaN or None if unlabeled.

    Attributes:
      classes_: The sorted labels, which are the columns of `predict_proba`.
    """

    _task = CLASSIFICATION

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fits the model to `[rows]` labels. The other arguments are those of `Regressor.fit`."""
        self._check_has_targets(y)
        labels = pd.Series(column_or_1d(y, warn=True)).convert_dtypes()
        known_labels = np.array(labels.dropna().tolist())
        check_classification_targets(known_labels)
        self.classes_, class_indices = np.unique(known_labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has {len(self.classes_)} class(es), expected at least 2.")
        one_hot = np.full((len(labels), len(self.classes_)), np.nan)
        one_hot[labels.notna()] = class_indices[:, None] == np.arange(len(self.classes_))
        names = [*map(str, self.classes_)]
        if len(set(map(normalize_name, names))) < len(names):
            return super().fit(X, one_hot, groups)
        return super().fit(X, pd.DataFrame(one_hot, columns=names), groups)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns `[rows, classes]` probabilities."""
        return super().predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Returns the most probable label of each row, `[rows]`."""
        class_indices = self.predict_proba(X).argmax(-1)
        return self.classes_[class_indices]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy on the labeled rows."""
        predictions, labels = self.predict(X), np.asarray(y, object).reshape(-1)
        check_consistent_length(predictions, labels, sample_weight)
        mask = pd.notna(labels)
        weights = None if sample_weight is None else np.asarray(sample_weight)[mask]
        return float(np.average(predictions[mask] == labels[mask], weights=weights))


class MultilabelClassifier(ClassifierMixin, MultiOutputMixin, _Estimator):
    """Predicts independent labels. `y` is `[rows, labels]` of 0 and 1, with NaN where unknown."""

    _task = MULTILABEL

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label, tags.target_tags.single_output = True, False
        return tags

    @property
    def classes_(self) -> np.ndarray:
        """The index of each label, as in scikit-learn's `OneVsRestClassifier`."""
        return np.arange(len(self.target_names_))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the probability of each label, `[rows, labels]`."""
        return super().predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Returns `[rows, labels]`, 1 where a label's probability is above 0.5 and else 0."""
        return self._task.compute_decisions(self.predict_proba(X)).astype(int)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the fraction of the labeled rows whose known labels are all predicted."""
        predictions, targets = self.predict(X), self._read_targets(y)
        check_consistent_length(predictions, targets, sample_weight)
        is_unknown = np.isnan(targets)
        is_correct, mask = ((predictions == targets) | is_unknown).all(-1), ~is_unknown.all(-1)
        weights = None if sample_weight is None else np.asarray(sample_weight)[mask]
        return float(np.average(is_correct[mask], weights=weights))
