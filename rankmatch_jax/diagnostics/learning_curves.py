"""Cross-validation, learning curves, and the gain from unlabeled data."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.diagnostics import bootstrap
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.models.batching import predict_dataset

FOLD_COUNT, MIN_TRAINING_LABELS, MAX_SCORED_ROWS = 5, 5, 1000
PROBE_FOLD_COUNT, MAX_NESTED_CV_LABELS = 8, 300
MAX_REFITTED_GROUPS = 30
SLOPE_DECAY = 0.6  # The log-log slope of the next doubling, relative to the fitted slope.


def _merge_folds(
    samples: Samples, folds: Sequence[np.ndarray], fold_predictions: Iterable[np.ndarray]
) -> np.ndarray:
    """Returns the predictions of all `folds` in the order of the labeled rows."""
    predictions = np.full(samples.targets.shape, np.nan)
    for fold, values in zip(folds, fold_predictions, strict=True):
        predictions[fold] = values
    return predictions[samples.labeled]


def cross_validate(learner: Learner, samples: Samples) -> np.ndarray:
    """Returns out-of-fold predictions, `[labeled rows, targets]`, from `FOLD_COUNT` fits."""
    folds = samples.make_folds(FOLD_COUNT)
    predictions = (
        predict_dataset(learner.fit(samples.drop_rows(fold)), samples.inputs[fold])
        for fold in folds
    )
    return _merge_folds(samples, folds, predictions)


def compute_nested_cv_predictions(
    probe: GaussianProcessProbe, samples: Samples, out_of_fold: np.ndarray | None = None
) -> np.ndarray:
    """Refits the probe's hyperparameters for each fold, if there are few labels or groups.

    The closed-form out-of-fold predictions exclude each label from the posterior, but not from
    hyperparameter optimization, so their error is optimistically biased on small data sets.

    Args:
      probe: The probe to refit.
      samples: The training rows.
      out_of_fold: `[labeled rows, targets]`, the closed-form predictions of the fitted probe. If
        None, the probe is fitted where they are needed.

    Returns:
      `[labeled rows, targets]` predictions; the closed-form ones if no refit is needed.
    """
    label_count, group_count = len(samples.labeled), samples.labeled_group_count
    has_few_groups = group_count <= MAX_REFITTED_GROUPS and group_count < label_count
    if has_few_groups or PROBE_FOLD_COUNT < label_count <= MAX_NESTED_CV_LABELS:
        folds = samples.make_folds(PROBE_FOLD_COUNT)
        return _merge_folds(samples, folds, probe.iterate_refit_predictions(samples, folds, folds))
    if out_of_fold is None:
        return np.asarray(probe.fit(samples).out_of_fold_predictions)
    return out_of_fold


def compare_errors(
    errors_without: np.ndarray, errors_with: np.ndarray, group_ids: np.ndarray
) -> dict[str, Any]:
    """Tests whether the unlabeled data changed the cross-validated error.

    Args:
      errors_without: `[rows]` errors of the fits without unlabeled data.
      errors_with: `[rows]` errors of the fits with it.
      group_ids: `[rows]`.

    Returns:
      Both mean errors, the `verdict`, and either the 95% interval of the `gain` or the reason why
      it is `withheld`.
    """
    result: dict[str, Any] = {
        "without": float(errors_without.mean()),
        "with": float(errors_with.mean()),
    }
    if reason := bootstrap.explain_withheld_interval(
        group_ids, bootstrap.MIN_CROSS_VALIDATED_GROUPS
    ):
        return result | {"withheld": reason, "verdict": "unclear"}
    gains = errors_without - errors_with
    _, inverse, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    replicates = (gains.sum() - np.bincount(inverse, gains)) / (len(gains) - sizes)
    half_width = bootstrap.compute_half_width(
        replicates, bootstrap.count_effective_groups(group_ids)
    )
    gain = float(gains.mean())
    verdict = "unclear" if abs(gain) <= half_width else "helped" if gain > 0 else "hurt"
    return result | {"gain": [gain - half_width, gain + half_width], "verdict": verdict}


def estimate_unlabeled_gain(
    probe: GaussianProcessProbe, samples: Samples, out_of_fold: np.ndarray
) -> dict[str, Any]:
    """Compares the probe's cross-validated error with that of a fit on the labeled rows alone.

    Args:
      probe: The probe, with `pool_size > 0`.
      samples: The training rows.
      out_of_fold: `[labeled rows, targets]`, from `compute_nested_cv_predictions`.

    Returns:
      The result of `compare_errors`.
    """
    control = dataclasses.replace(probe, pool_size=0)
    control_predictions = compute_nested_cv_predictions(control, samples)
    targets = samples.targets[samples.labeled]
    return compare_errors(
        errors_without=samples.task.compute_row_errors(targets, control_predictions),
        errors_with=samples.task.compute_row_errors(targets, out_of_fold),
        group_ids=samples.group_ids[samples.labeled],
    )


def compute_learning_curve(
    probe: GaussianProcessProbe, samples: Samples, out_of_fold: np.ndarray
) -> dict[str, Any]:
    """Estimates the probe's held-out error with 1/8, 1/4, 1/2 and all of the labels.

    Args:
      probe: The probe to refit on subsets of the labels.
      samples: The training rows.
      out_of_fold: `[labeled rows, targets]`, the predictions of the fit on all labels.

    Returns:
      The label counts (`labels`), the primary metric at each (`errors`) and, where a power law
      can be fitted to the last three points, the extrapolation to twice the labels (`doubled`).
    """
    labeled, task = samples.labeled, samples.task
    full_errors = np.full(len(samples), np.nan)
    full_errors[labeled] = task.compute_row_errors(samples.targets[labeled], out_of_fold)
    full_error = float(full_errors[labeled].mean())
    max_repeats = 1 if len(labeled) > MAX_SCORED_ROWS else 3
    fold_counts = {min(count, samples.labeled_group_count) for count in (8, 4, 2)} - {1}
    subsets = [
        (fold_count, training)
        for fold_count in sorted(fold_counts, reverse=True)
        for training in samples.make_folds(fold_count)[:max_repeats]
        if MIN_TRAINING_LABELS <= len(training) < len(labeled)
    ]
    holdouts = [np.setdiff1d(labeled, training) for _, training in subsets]
    queries = [samples.subsample_indices(holdout, MAX_SCORED_ROWS) for holdout in holdouts]
    refits = probe.iterate_refit_predictions(samples, holdouts, queries)
    totals = collections.defaultdict(list)
    for (fold_count, training), scored, predictions in zip(subsets, queries, refits, strict=True):
        subset_errors = task.compute_row_errors(samples.targets[scored], predictions)
        totals[fold_count].append((len(training), subset_errors.sum(), full_errors[scored].sum()))
    counts, errors = [], []
    for repeats in totals.values():
        size, subset_total, full_total = np.mean(repeats, axis=0)
        # The ratio to the full fit on the same rows cancels the sampling noise of those rows.
        if full_total > 0:
            counts.append(round(float(size)))
            errors.append(float(subset_total / full_total * full_error))
    counts.append(len(labeled))
    errors.append(full_error)
    curve: dict[str, Any] = {"labels": counts, "errors": errors}
    if len(set(counts[-3:])) > 1 and min(errors) > 0:
        slope = np.polyfit(np.log(counts[-3:]), np.log(errors[-3:]), 1)[0]
        curve["doubled"] = full_error * float(2 ** (SLOPE_DECAY * np.clip(slope, -0.6, 0)))
    return curve
