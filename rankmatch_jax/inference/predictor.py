"""Loads a trained model from its run directory, and applies it to files, tables and arrays."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from rankmatch_jax.data.readers import named_inputs
from rankmatch_jax.data.tables.input_columns import RawInputs
from rankmatch_jax.diagnostics.conformal import ConformalCalibration
from rankmatch_jax.models import batching
from rankmatch_jax.models.base import FeatureLookup, Model
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.utils.errors import DataIssue, UserError, raise_issues

FULL_MODEL = "model"
DEFAULT_COVERAGE = 0.9
# The student's test error, relative to the ensemble's, above which using it logs a warning.
_MAX_STUDENT_ERROR_RATIO = 1.1

log = logging.getLogger(__name__)


class Predictions(NamedTuple):
    """The predictions for the readable inputs.

    Attributes:
      ids: The id of each readable input.
      values: The predictions, `[rows, targets]`.
      ood_scores: Out-of-distribution scores, `[rows]`; None if the run stores no detector.
      issues: One for each unreadable input.
      embeddings: `[rows, embedding_dim]`, if they were requested and an input is readable.
    """

    ids: list[str]
    values: np.ndarray
    ood_scores: np.ndarray | None
    issues: list[DataIssue]
    embeddings: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A trained model with the manifest and calibration of its run.

    Attributes:
      run: The run directory.
      model: The run's model, or one of its submodels.
      submodel_name: The name of that submodel, or `FULL_MODEL`.
    """

    run: RunDirectory
    model: Model
    submodel_name: str = FULL_MODEL

    @property
    def target_names(self) -> list[str]:
        return list(self.run.manifest.target_names)

    def _get_submodel(self, name: str) -> "Predictor":
        submodel = self.model.get_submodels().get(name)
        return dataclasses.replace(self, model=submodel, submodel_name=name) if submodel else self

    @property
    def student(self) -> "Predictor":
        """The trained network without its teacher: smaller and faster, and often less accurate."""
        student = self._get_submodel("student")
        results = self.run.results if self.run.is_finished and student is not self else {}
        if scores := results.get("student"):
            metric = next(iter(scores))
            if scores[metric] > _MAX_STUDENT_ERROR_RATIO * results["test"][metric]:
                log.warning(
                    "The student alone has a test %s of %.4g, and the whole model %.4g.",
                    metric,
                    scores[metric],
                    results["test"][metric],
                )
        return student

    @property
    def teacher(self) -> "Predictor":
        """The teacher without its student."""
        return self._get_submodel("teacher")

    @functools.cached_property
    def _calibration(self) -> dict[str, Any]:
        if not (self.run.path / "calibration.json").exists():
            return {}
        by_model = self.run.checkpoints.load_object(self.run.path / "calibration")
        if self.submodel_name == "teacher":  # It shares the full model's OOD detector.
            return by_model[FULL_MODEL] | by_model.get("teacher", {})
        return by_model.get(self.submodel_name, by_model[FULL_MODEL])

    def list_search_directories(self, inputs: Any, data_directory: str | None) -> list[Path]:
        """Returns where to search for the files that the table `inputs` names.

        That is `data_directory` if it is set. Otherwise it is, in order: the run's `data.dir`
        relative to this table, the table's directory, and the run's `data.dir` itself.
        """
        if data_directory:
            return [Path(data_directory)]
        if not self.run.manifest.input_spec.is_spatial:
            return []
        run_data_directory, run_table = map(self.run.config.get, ("data.dir", "data.file"))
        candidates = [Path(run_data_directory)] if run_data_directory else []
        if isinstance(inputs, str | os.PathLike):
            table_directory = Path(inputs).absolute().parent
            candidates.insert(0, table_directory)
            if run_data_directory and run_table:
                relative_path = os.path.relpath(run_data_directory, Path(run_table).parent)
                candidates.insert(0, table_directory / relative_path)
        return [path for path in candidates if path.is_dir()]

    def read_inputs(self, inputs: Any, data_directory: str | None = None) -> RawInputs:
        """Reads the argument of `predict`, with a table's files under `data_directory` if set."""
        manifest = self.run.manifest
        raw = named_inputs.read_model_inputs(
            inputs,
            manifest.input_spec,
            manifest.features,
            manifest.table_schema,
            self.list_search_directories(inputs, data_directory),
        )
        if not manifest.input_spec.is_spatial and raw.values.shape[1:] != (manifest.feature_dim,):
            raise UserError(
                f"Expected [n, {manifest.feature_dim}] features, not {raw.values.shape}."
            )
        return raw

    def _iterate_outputs(
        self,
        function: Callable[[FeatureLookup], Any],
        inputs: RawInputs,
        issues: dict[int, DataIssue],
        use_cache: bool = False,
    ) -> Iterator[tuple[list[int], Any]]:
        """Yields row indices and `function`'s output for each batch. Adds the rest to `issues`."""

        def record_error(index: int, message: str) -> None:
            issues[index] = DataIssue("a file is unreadable", f"{inputs.ids[index]} ({message})")

        issues.update(inputs.issues)
        batches = batching.iterate_raw_batches(
            values=inputs.values,
            indices=np.delete(np.arange(len(inputs.ids)), list(issues)),
            input_spec=self.run.manifest.input_spec,
            featurizers=self.model.featurizers,
            on_error=record_error,
            use_cache=use_cache,
        )
        return batching.map_pipelined(lambda item: (item[0], function(item[1])), batches)

    def iterate_predictions(
        self,
        inputs: RawInputs,
        issues: dict[int, DataIssue],
        with_embeddings: bool = False,
        use_cache: bool = False,
    ) -> Iterator[Predictions]:
        """Predicts the readable inputs in order, with only a few batches in memory.

        Args:
          inputs: The result of `read_inputs`.
          issues: Receives the issue of each unreadable input, by row index.
          with_embeddings: Whether to return embeddings too.
          use_cache: Whether frozen features are read from and written to the disk cache.

        Yields:
          The predictions for one batch of at least one row. Their `issues` are empty.
        """
        model, detector = self.model, self._calibration.get("familiarity")

        def predict_batch(get_features: FeatureLookup) -> tuple[np.ndarray, Any, Any]:
            values, ood_scores = np.asarray(model(get_features), np.float64), None
            if detector is not None:
                ood_scores = detector.compute_ood_scores(model.compute_ood_features(get_features))
            embeddings = model.compute_embeddings(get_features) if with_embeddings else None
            return values, ood_scores, embeddings

        outputs = self._iterate_outputs(predict_batch, inputs, issues, use_cache)
        for indices, (values, ood_scores, embeddings) in outputs:
            ids = [inputs.ids[index] for index in indices]
            yield Predictions(
                ids=ids, values=values, ood_scores=ood_scores, issues=[], embeddings=embeddings
            )

    def predict_readable(self, inputs: RawInputs, with_embeddings: bool = False) -> Predictions:
        """Predicts the readable inputs, and lists the others as issues."""
        issues: dict[int, DataIssue] = {}
        batches = self.iterate_predictions(inputs, issues, with_embeddings)
        outputs = batching.concatenate_batches(
            (batch.values, batch.ood_scores, batch.embeddings) for batch in batches
        )
        empty_values = np.empty((0, len(self.target_names)))
        values, ood_scores, embeddings = outputs or (empty_values, None, None)
        return Predictions(
            ids=[name for index, name in enumerate(inputs.ids) if index not in issues],
            values=values,
            ood_scores=ood_scores,
            issues=[issues[index] for index in sorted(issues)],
            embeddings=embeddings,
        )

    def _predict_all(self, inputs: Any) -> Predictions:
        predictions = self.predict_readable(self.read_inputs(inputs))
        raise_issues(predictions.issues)
        return predictions

    def predict(self, inputs: Any) -> np.ndarray:
        """Predicts regression targets, or the probability of each class.

        Args:
          inputs: `[n, features]` vectors; image or volume arrays or files; a directory; or a table
            or data frame of features or of file names, whose columns are matched by name. A
            model with several inputs takes such a table, or a dict of inputs by name.

        Returns:
          The predictions, `[n, targets]`.

        Raises:
          UserError: If an input is unreadable.
        """
        return self._predict_all(inputs).values

    def intervals(
        self, predictions: np.ndarray, coverage: float = DEFAULT_COVERAGE
    ) -> tuple[np.ndarray, np.ndarray]:
        """Computes conformal prediction intervals.

        Args:
          predictions: The result of `predict`, `[n, targets]`.
          coverage: The fraction of true values that the intervals should contain.

        Returns:
          The lower and the upper bounds, each `[n, targets]`.
        """
        return self._get_conformal_calibration(coverage).predict_intervals(predictions, coverage)

    def prediction_sets(
        self, predictions: np.ndarray, coverage: float = DEFAULT_COVERAGE
    ) -> np.ndarray:
        """Computes conformal prediction sets, for classification and multi-label runs.

        Args:
          predictions: The result of `predict`, `[n, classes]`.
          coverage: The minimum fraction of true classes that the sets should contain.

        Returns:
          A `[n, classes]` mask of the classes in each set.
        """
        return self._get_conformal_calibration(coverage).predict_sets(predictions, coverage)

    def _get_conformal_calibration(self, coverage: float) -> ConformalCalibration:
        if "intervals" in self._calibration:
            return self._calibration["intervals"]
        kind = "sets" if self.run.manifest.task.is_categorical else "intervals"
        prefix = f"No prediction {kind} with coverage={coverage}: {self.run.path} has no"
        if self.submodel_name == "student":
            raise UserError(
                f"{prefix} held-out errors of the student alone. A new run stores them, unless"
                " model.student_share is set and data.validation_fraction is 0."
            )
        raise UserError(
            f"{prefix} held-out errors. Finish a run that has a probe,"
            " data.validation_fraction > 0 or data.test_fraction=0."
        )

    def describe_coverage(self, coverage: float) -> str:
        """Returns a sentence that defines what the intervals or sets cover at `coverage`."""
        calibration = self._get_conformal_calibration(coverage)
        if calibration.task.is_categorical:
            return (
                f"For new inputs like the labeled ones, the sets contain on average at least"
                f" {100 * coverage:g}% of the true classes, also of each class with enough labels."
            )
        values = "each target's true values"
        if calibration.task.is_distribution:
            values = "the true probabilities, pooled over all classes"
            if calibration.nonzero_mask is not None:
                values += ", and as many of the non-zero ones"
        return (
            f"For new inputs like the labeled ones, the intervals contain on average"
            f" {100 * coverage:g}% of {values}."
        )

    def unfamiliar(self, inputs: Any) -> np.ndarray:
        """Returns out-of-distribution scores in [0, 1], `[n]`. Above 0.5 is out of distribution."""
        ood_scores = self._predict_all(inputs).ood_scores
        if ood_scores is None:
            raise UserError(
                f"{self.run.path} has no out-of-distribution detector: the run is unfinished, or"
                " was trained by a version without one."
            )
        return ood_scores

    def features(self, inputs: Any) -> np.ndarray:
        """Returns `[n, embedding_dim]`: a network's head input, or a probe's pooled features."""
        issues: dict[int, DataIssue] = {}
        raw_inputs = self.read_inputs(inputs)
        outputs = self._iterate_outputs(self.model.compute_embeddings, raw_inputs, issues)
        embeddings = batching.concatenate_batches(output for _, output in outputs)
        raise_issues(list(issues.values()))
        if embeddings is None:
            raise UserError("inputs is empty, expected at least one input.")
        return embeddings


def load(
    workdir: str | os.PathLike[str], backbone: nn.Module | None = None, step: int | None = None
) -> Predictor:
    """Loads a trained model.

    Args:
      workdir: The run directory.
      backbone: The module that was passed to `train` as `backbone`, if any.
      step: The step of the checkpoint; by default the latest valid one.

    Returns:
      A predictor that needs only the run directory.
    """
    run = RunDirectory(workdir, backbone)
    return Predictor(run=run, model=run.load_model(step))
