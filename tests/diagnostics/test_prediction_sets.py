"""Seeded simulations of the coverage of conformal prediction sets."""

import dataclasses

import numpy as np
import pytest

from rankmatch_jax import UserError
from rankmatch_jax.diagnostics import conformal, ensemble_calibration
from rankmatch_jax.diagnostics.conformal import calibrate_intervals
from rankmatch_jax.models.ensemble import Holdout
from rankmatch_jax.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from tests.diagnostics.test_simulations import assert_reaches_level
from tests.helpers import draw_categorical_labels

TASKS = pytest.mark.parametrize("task", [CLASSIFICATION, MULTILABEL], ids=lambda task: task.name)
BALANCED, IMBALANCED = [0, 0, 0, 0, 0], [1, 0, 0, -1, -4]


@TASKS
@pytest.mark.parametrize("group_size", [1, 4])
def test_predict_sets_balanced_classes_cover_without_excess(task, group_size):
    rng, coverages, sizes = np.random.default_rng(0), [], []
    for _ in range(40):
        labels = draw_categorical_labels(rng, task, 150, BALANCED)
        repeated = (x.repeat(group_size, axis=0) for x in (*labels, np.arange(150)))
        targets, predictions = draw_categorical_labels(rng, task, 300, BALANCED)
        sets = calibrate_intervals(task, *repeated).predict_sets(predictions, 0.9)
        coverages.append(sets[targets == 1].mean())
        sizes.append(sets.sum(-1).mean())
    assert_reaches_level(coverages, 0.9)
    assert np.mean(coverages) < 0.96 and np.mean(sizes) < 4


@TASKS
def test_predict_sets_rare_class_is_covered(task):
    rng, coverages = np.random.default_rng(0), []
    targets, predictions = draw_categorical_labels(rng, task, 20_000, IMBALANCED)
    assert targets[:, -1].mean() < 0.07
    for _ in range(30):
        calibration = calibrate_intervals(
            task, *draw_categorical_labels(rng, task, 1500, IMBALANCED)
        )
        coverages.append(
            calibration.predict_sets(predictions[targets[:, -1] == 1], 0.9)[:, -1].mean()
        )
    assert_reaches_level(coverages, 0.9)


@TASKS
@pytest.mark.parametrize("student_weight", [0.3, 1.0])
def test_calibrate_ensemble_overconfident_student_keeps_coverage(task, student_weight):
    rng, coverages = np.random.default_rng(0), []

    def draw_holdout(row_count):
        targets, teacher = draw_categorical_labels(rng, task, row_count, IMBALANCED)
        noise = np.exp(rng.normal(size=teacher.shape))
        student = task.blend_predictions(1.5, teacher, noise / noise.sum(-1, keepdims=True))
        blend = task.blend_predictions(student_weight, student, teacher)
        return Holdout(
            targets=targets,
            teacher=teacher,
            student=student,
            blend=blend,
            group_ids=np.arange(row_count),
        )

    for _ in range(40):
        teacher = calibrate_intervals(task, *draw_categorical_labels(rng, task, 200, IMBALANCED))
        ensemble = ensemble_calibration.calibrate_ensemble(
            teacher, student_weight, draw_holdout(50)
        )
        test = draw_holdout(300)
        coverages.append(ensemble.predict_sets(test.blend, 0.9)[test.targets == 1].mean())
    assert_reaches_level(coverages, 0.9)


def make_confident_labels(row_count):
    """Returns well predicted rows of classes 0 and 1, and two missed rows of class 2."""
    targets = np.eye(3)[np.arange(row_count) % 2]
    predictions = 0.01 + 0.97 * targets
    targets[[1, 3]] = [0, 0, 1]
    return targets, predictions


def test_predict_sets_two_labels_of_class_survive_row_limit(monkeypatch):
    monkeypatch.setattr(conformal, "MAX_RESIDUAL_COUNT", 30)
    calibration = calibrate_intervals(CLASSIFICATION, *make_confident_labels(100))
    sets = calibration.predict_sets(np.array([[0.6, 0.38, 0.02], [0.4, 0.599, 0.001]]), 0.9)
    assert sets.tolist() == [[True, False, True], [False, True, False]]


def test_predict_sets_class_absent_from_validation_uses_fallback():
    targets, predictions = make_confident_labels(100)
    validation = calibrate_intervals(CLASSIFICATION, targets[4:], predictions[4:])
    assert not validation.predict_sets(predictions, 0.9)[:, 2].any()
    fallback = calibrate_intervals(CLASSIFICATION, targets, predictions)
    assert dataclasses.replace(validation, fallback=fallback).predict_sets(predictions, 0.9)[1, 2]


def test_predict_sets_class_with_one_label_is_only_in_sets_where_probable():
    targets, predictions = make_confident_labels(100)
    calibration = calibrate_intervals(CLASSIFICATION, targets[2:], predictions[2:])
    sets = calibration.predict_sets(np.array([[0.96, 0.02, 0.02], [0.2, 0.2, 0.6]]), 0.9)
    assert sets[:, 2].tolist() == [False, True]


def test_predict_sets_too_few_labels_raises():
    targets, predictions = make_confident_labels(8)
    with pytest.raises(UserError, match="No prediction sets: a coverage of 0.9 needs 9 labels"):
        calibrate_intervals(CLASSIFICATION, targets, predictions).predict_sets(predictions, 0.9)


def test_calibration_output_of_other_task_raises():
    targets, predictions = make_confident_labels(20)
    with pytest.raises(UserError, match="multilabel has prediction sets"):
        calibrate_intervals(MULTILABEL, targets, predictions).predict_intervals(predictions, 0.9)
    with pytest.raises(UserError, match="regression has prediction intervals"):
        calibrate_intervals(REGRESSION, targets, predictions).predict_sets(predictions, 0.9)
