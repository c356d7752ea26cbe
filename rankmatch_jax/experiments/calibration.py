"""Fits a run's conformal calibration and out-of-distribution detector, without test rows."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from rankmatch_jax.diagnostics import ensemble_calibration, ood
from rankmatch_jax.diagnostics.conformal import (
    ConformalCalibration,
    calibrate_intervals,
    compute_lower_bound,
)
from rankmatch_jax.experiments.experiment import Experiment
from rankmatch_jax.inference.predictor import FULL_MODEL
from rankmatch_jax.models.base import FeatureLookup, Model
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.encoder import find_encoder
from rankmatch_jax.models.ensemble import Holdout, TeacherStudentEnsemble
from rankmatch_jax.models.student import StudentModel
from rankmatch_jax.utils.errors import UserError

MAX_COMPARED_ROWS = 500

log = logging.getLogger(__name__)


def predict_split(
    experiment: Experiment,
    model: Model,
    split: str,
    function: Callable[[FeatureLookup], Any] | None = None,
) -> np.ndarray:
    """Returns the predictions of `model`, `[rows, targets]`, for the rows of `split`.

    Args:
      experiment: Provides the inputs and their splits.
      model: The model to apply.
      split: A split name, such as "validation".
      function: A method of `model` to apply in place of its `__call__`.
    """
    inputs = experiment.validated.make_inputs(experiment.manifest.input_spec)
    return predict_dataset(model, inputs[experiment.split_assignment.get_indices(split)], function)


def _fit_ood_detector(experiment: Experiment, model: Model) -> ood.OodDetector | None:
    samples, probe = experiment.samples, experiment.learner.probe
    indices = np.arange(len(samples))
    has_encoder = any(map(find_encoder, model.featurizers))
    if has_encoder:  # Other rows may not have been encoded yet.
        reference_indices = probe.select_reference_set(samples) if probe else samples.labeled
        indices = np.union1d(samples.labeled, reference_indices)
    max_count = ood.get_reference_count(experiment.manifest.feature_dim or 1)
    indices = samples.subsample_indices(indices, max_count)
    try:
        features = predict_dataset(model, samples.inputs[indices], model.compute_ood_features)
    except UserError:
        log.info("The model has no features, so it gives no out-of-distribution scores.")
        return None
    has_image_network = samples.inputs.input_spec.is_spatial and not has_encoder
    are_relu_outputs = bool(has_image_network and features.min() >= 0)
    return ood.fit_ood_detector(features, samples.group_ids[indices], are_relu_outputs)


def _calibrate_on_validation(
    experiment: Experiment, model: Model, fallback: ConformalCalibration | None = None
) -> ConformalCalibration | None:
    """Calibrates on the validation split, with `fallback` for coverages that need more rows."""
    indices = experiment.split_assignment.get_indices("validation")
    if not len(indices):
        return fallback
    calibration = calibrate_intervals(
        task=experiment.samples.task,
        targets=experiment.validated.dataset.targets[indices],
        predictions=predict_split(experiment, model, "validation"),
        group_ids=experiment.split_assignment.group_ids[indices],
    )
    return dataclasses.replace(calibration, fallback=fallback)


def _calibrate_ensemble(
    experiment: Experiment, model: TeacherStudentEnsemble, teacher: ConformalCalibration
) -> ConformalCalibration | None:
    if not model.student_weight:
        return teacher
    if model.holdout:
        return ensemble_calibration.calibrate_ensemble(teacher, model.student_weight, model.holdout)
    samples = experiment.samples
    indices = samples.unlabeled if len(samples.unlabeled) else samples.labeled
    inputs = samples.inputs[samples.subsample_indices(indices, MAX_COMPARED_ROWS)]
    widened = ensemble_calibration.widen_for_ensemble(
        teacher, predict_dataset(model.teacher, inputs), predict_dataset(model, inputs)
    )
    return _calibrate_on_validation(experiment, model, fallback=widened)


def _calibrate_student(
    experiment: Experiment, student: Model, holdout: Holdout | None
) -> ConformalCalibration | None:
    """Prefers validation errors, which are those of the final student, to holdout errors."""
    samples, fallback = experiment.samples, None
    if holdout:
        # The blend of a student that is kept alone is its prediction after the decision rule.
        predictions = holdout.blend if isinstance(student, StudentModel) else holdout.student
        direct = calibrate_intervals(samples.task, holdout.targets, predictions, holdout.group_ids)
        fallback = dataclasses.replace(direct, lower_bound=compute_lower_bound(samples.targets))
    return _calibrate_on_validation(experiment, student, fallback)


def calibrate_run(
    experiment: Experiment, model: Model, out_of_fold: np.ndarray | None
) -> dict[str, dict[str, Any]]:
    """Calibrates a finished model and each of its submodels.

    Args:
      experiment: The run.
      model: The finished model.
      out_of_fold: `[labeled rows, targets]` predictions; for an ensemble, the teacher's.

    Returns:
      By model name, its `ConformalCalibration` under the key `intervals` and its `OodDetector`
      under the key `familiarity`, where it has them.
    """
    samples = experiment.samples
    submodels = {
        name: submodel
        for name, submodel in model.get_submodels().items()
        if submodel.out_of_fold_predictions is None
    }
    entries: dict[str, dict[str, Any]] = {
        name: {"familiarity": _fit_ood_detector(experiment, member)}
        for name, member in ({FULL_MODEL: model} | submodels).items()
    }
    if out_of_fold is None:
        holdout = model.holdout if isinstance(model, StudentModel) else None
        intervals = _calibrate_student(experiment, model, holdout)
    else:
        labels, group_ids = samples.targets[samples.labeled], samples.group_ids[samples.labeled]
        intervals = calibrate_intervals(samples.task, labels, out_of_fold, group_ids)
    if (
        isinstance(model, TeacherStudentEnsemble)
        and model.student
        and model.out_of_fold_predictions is not None
        and intervals
    ):
        entries["teacher"] = {"intervals": intervals}
        entries["student"]["intervals"] = _calibrate_student(
            experiment, model.student, model.holdout
        )
        intervals = _calibrate_ensemble(experiment, model, intervals)
    else:
        for name, submodel in submodels.items():
            entries[name]["intervals"] = _calibrate_on_validation(experiment, submodel)
    entries[FULL_MODEL]["intervals"] = intervals
    return {
        name: {key: value for key, value in entry.items() if value is not None}
        for name, entry in entries.items()
    }
