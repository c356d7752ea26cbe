"""Scores a finished model and writes `results.json`, its predictions and its calibration."""

import importlib.metadata
import logging
import platform
from typing import Any

import jax
import numpy as np

from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.diagnostics import baselines, bootstrap, conformal, learning_curves
from rankmatch_jax.diagnostics.bootstrap import EvaluationSet
from rankmatch_jax.experiments import calibration
from rankmatch_jax.experiments.experiment import Experiment
from rankmatch_jax.inference.predictor import DEFAULT_COVERAGE, FULL_MODEL
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.ensemble import TeacherStudentEnsemble
from rankmatch_jax.storage.manifest import FORMAT_VERSION, Manifest
from rankmatch_jax.utils import files
from rankmatch_jax.utils.errors import UserError

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow")
# With fewer test groups, grouped cross-validation is the primary estimate of the error.
MIN_PRIMARY_TEST_GROUPS = 10

log = logging.getLogger(__name__)


def make_evaluation_set(
    validated: ValidatedDataset, group_ids: np.ndarray, indices: np.ndarray, manifest: Manifest
) -> EvaluationSet:
    """Selects labeled rows to score.

    Args:
      validated: The data set.
      group_ids: `[rows]`, for the whole data set.
      indices: The indices of the rows to score.
      manifest: The run's manifest, which has the rating scale.

    Returns:
      The labels, groups and subsets of those rows.
    """
    dataset = validated.dataset
    return EvaluationSet(
        task=dataset.task,
        targets=dataset.targets[indices],
        group_ids=group_ids[indices],
        ratings=manifest.ratings,
        subsets=None if dataset.subsets is None else dataset.subsets[indices],
    )


def _select_split(experiment: Experiment, split: str) -> EvaluationSet:
    assignment = experiment.split_assignment
    indices = assignment.get_indices(split)
    return make_evaluation_set(
        experiment.validated, assignment.group_ids, indices, experiment.manifest
    )


def compute_validation_scores(experiment: Experiment, model: Model) -> dict[str, float]:
    """Returns the metrics of `model` on the validation split, or nothing if that is empty."""
    if not experiment.split_assignment.counts["validation"]:
        return {}
    predictions = calibration.predict_split(experiment, model, "validation")
    return _select_split(experiment, "validation").score(predictions)


def _predict_test_split(experiment: Experiment, model: Model) -> dict[str, np.ndarray]:
    """Returns the predictions of `model` as "test", and its submodels'. Each network runs once."""
    if not isinstance(model, TeacherStudentEnsemble):
        return {"test": calibration.predict_split(experiment, model, "test")}
    submodels = model.get_submodels()
    means = {
        name: calibration.predict_split(experiment, submodel, "test", submodel.predict_mean)
        for name, submodel in submodels.items()
    }
    ensemble_mean = model.blend_means(means["teacher"], means.get("student"))
    return {"test": model.apply_decision_rule(ensemble_mean)} | {
        name: submodel.apply_decision_rule(means[name]) for name, submodel in submodels.items()
    }


def _score_baseline(
    experiment: Experiment, evaluation_set: EvaluationSet, is_cross_validated: bool
) -> dict[str, float]:
    """Scores each metric's best constant, fitted without the labels that it is scored on."""
    samples, ratings = experiment.samples, evaluation_set.ratings
    labels = samples.targets[samples.labeled]
    if is_cross_validated:
        has_probe = experiment.learner.probe is not None
        fold_count = learning_curves.PROBE_FOLD_COUNT if has_probe else learning_curves.FOLD_COUNT
        folds = [np.searchsorted(samples.labeled, fold) for fold in samples.make_folds(fold_count)]
        constants = baselines.cross_validate_constants(samples.task, labels, folds, ratings)
    else:
        constants = samples.task.fit_constants(labels, ratings)
    return baselines.score_constants(evaluation_set.score, constants, evaluation_set.targets.shape)


def get_dispersion(results: dict[str, Any]) -> bootstrap.Dispersion | None:
    """Returns the dispersion of the training labels' errors, if `results` has it."""
    return bootstrap.Dispersion(**results["dispersion"]) if "dispersion" in results else None


def _estimate_dispersion(
    experiment: Experiment, predictions: np.ndarray | None
) -> bootstrap.Dispersion:
    """Measures the training labels' out-of-fold errors or, without those, a constant's errors."""
    samples = experiment.samples
    labels, group_ids = samples.targets[samples.labeled], samples.group_ids[samples.labeled]
    if predictions is None:
        predictions = np.broadcast_to(np.ma.masked_invalid(labels).mean(0).filled(0), labels.shape)
    labels = conformal.mask_outlier_labels(samples.task, labels, group_ids)
    reference = EvaluationSet(task=samples.task, targets=labels, group_ids=group_ids)
    return reference.estimate_dispersion(predictions)


def _add_uncertainty(
    results: dict[str, Any],
    experiment: Experiment,
    split: str,
    predictions: np.ndarray,
    prefix: str = "",
) -> None:
    """Adds the baseline and confidence intervals of `split`, with `prefix` before their keys."""
    evaluation_set, is_cross_validated = _select_split(experiment, split), split == "labeled"
    min_groups = (
        bootstrap.MIN_CROSS_VALIDATED_GROUPS if is_cross_validated else bootstrap.MIN_GROUPS
    )
    results[f"{prefix}constant"] = _score_baseline(experiment, evaluation_set, is_cross_validated)
    results[f"{prefix}intervals"] = evaluation_set.compute_confidence_intervals(
        predictions, min_groups, get_dispersion(results)
    )
    if reason := bootstrap.explain_withheld_interval(evaluation_set.group_ids, min_groups):
        results["withheld"][f"{prefix}intervals"] = reason


def _record_primary_split(
    results: dict[str, Any], experiment: Experiment, split: str, predictions: np.ndarray
) -> None:
    """Writes the predictions and labels of `split`, and adds per-target metrics and intervals."""
    dataset, names = experiment.validated.dataset, experiment.manifest.target_names
    indices = experiment.split_assignment.get_indices(split)
    targets = dataset.targets[indices]
    if not np.isfinite(predictions[~np.isnan(targets)]).all():
        raise UserError(f"The finished model's predictions on the {split} rows are not finite.")
    if len(names) > 1 and (by_column := dataset.task.compute_target_metrics(targets, predictions)):
        results["targets"] = {names[column]: scores for column, scores in by_column.items()}
    ids = [dataset.ids[index] for index in indices]
    for name, values in (("predictions.csv", predictions), ("targets.csv", targets)):
        files.write_csv(experiment.run.path / name, files.format_target_rows(ids, names, values))
    _add_uncertainty(results, experiment, split, predictions)


def compute_out_of_fold_predictions(experiment: Experiment, model: Model) -> np.ndarray | None:
    """Returns `[labeled rows, targets]` predictions, each made without its group's labels.

    The result is None if `model` stores no such predictions and the run has a test set.
    """
    samples, learner, stored = experiment.samples, experiment.learner, model.out_of_fold_predictions
    if stored is None:
        if experiment.split_assignment.counts["test"]:
            return None
        log.info(
            "The model is saved. With no test set, %d more fits now cross-validate it.",
            learning_curves.FOLD_COUNT,
        )
    elif learner.probe:
        return learning_curves.compute_nested_cv_predictions(learner.probe, samples, stored)
    elif not 1 < samples.labeled_group_count < len(samples.labeled):
        return stored  # Other learners may leave out single rows, which is valid without groups.
    return learning_curves.cross_validate(learner, samples)


def write_results(
    experiment: Experiment, model: Model, out_of_fold: np.ndarray | None, seconds: float
) -> dict[str, Any]:
    """Scores and calibrates `model`. This is the only step of a run that reads test labels.

    Args:
      experiment: The run.
      model: The finished model.
      out_of_fold: The result of `compute_out_of_fold_predictions`.
      seconds: The training time.

    Returns:
      The content of `results.json`, which is written last.
    """
    samples, run, probe = experiment.samples, experiment.run, experiment.learner.probe
    test_set = _select_split(experiment, "test")
    test_count, test_group_count = len(test_set.targets), len(np.unique(test_set.group_ids))
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "test": {},
        "group_counts": {"labeled": samples.labeled_group_count, "test": test_group_count},
        "withheld": {},
        "dispersion": _estimate_dispersion(experiment, out_of_fold)._asdict(),
    }
    if test_count:
        predictions = _predict_test_split(experiment, model)
        _record_primary_split(results, experiment, "test", predictions["test"])
        results |= {name: test_set.score(values) for name, values in predictions.items()}
    # With one labeled group, out-of-fold rows do not estimate the error on a new group.
    if out_of_fold is not None and (samples.labeled_group_count > 1 or not test_count):
        if not test_count:
            _record_primary_split(results, experiment, "labeled", out_of_fold)
        elif test_group_count < min(
            MIN_PRIMARY_TEST_GROUPS, test_count, samples.labeled_group_count
        ):
            _add_uncertainty(results, experiment, "labeled", out_of_fold, "cross_validated_")
        results["cross_validated"] = _select_split(experiment, "labeled").score(out_of_fold)
        if probe and experiment.has_time_left():
            curve = learning_curves.compute_learning_curve(probe, samples, out_of_fold)
            results["learning_curve"] = curve
        if probe and probe.pool_size and len(samples.unlabeled) and experiment.has_time_left():
            gain = learning_curves.estimate_unlabeled_gain(probe, samples, out_of_fold)
            results["unlabeled"] = gain
    if validation_scores := compute_validation_scores(experiment, model):
        results["validation"] = validation_scores

    calibrations = calibration.calibrate_run(experiment, model, out_of_fold)
    intervals = calibrations[FULL_MODEL].get("intervals")
    if intervals and (reason := intervals.explain_withheld(DEFAULT_COVERAGE)):
        results["withheld"]["prediction_intervals"] = reason
    run.checkpoints.save_object(run.path / "calibration", calibrations)

    first_part = next(iter(experiment.manifest.input_spec.parts.values()))
    if isinstance(first_part, ImageSpec):
        results["resize"] = first_part.resize
    versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    results |= model.get_summary() | {
        "counts": experiment.split_assignment.counts,
        "seconds": seconds,
        "versions": versions | {"python": platform.python_version()},
        "devices": [device.device_kind for device in jax.devices()],
        "reading": experiment.describe_data().splitlines(),
    }
    files.write_json(run.path / "results.json", results)
    return results
