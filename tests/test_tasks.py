"""The contract that every task must satisfy."""

import numpy as np
import pytest

from rankmatch_jax.tasks import TASKS

pytestmark = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS.keys())


def draw_predictions(task, seed):
    return np.asarray(task.link(np.random.default_rng(seed).normal(size=(40, 3))), float)


def draw_targets(task, seed):
    values = draw_predictions(task, seed)
    return task.compute_decisions(values).astype(float) if task.is_categorical else values


def test_row_errors_averaged_equal_primary_metric(task):
    targets, predictions = draw_targets(task, 0), draw_predictions(task, 1)
    name, value = next(iter(task.compute_metrics(targets, predictions).items()))
    assert name == task.primary_metric
    assert task.compute_row_errors(targets, predictions).mean() == pytest.approx(value)


def test_fit_constants_on_primary_metric_beats_any_single_label(task):
    targets = draw_targets(task, 0)
    constants = task.fit_constants(targets)
    best = constants.get(task.primary_metric, constants["mean"])
    errors = [task.compute_row_errors(targets, row[None]).mean() for row in [best, *targets]]
    assert np.argmin(errors) == 0 and best.max() <= task.max_target


def test_blend_predictions_extreme_weights_return_one_member(task):
    first, second = draw_predictions(task, 0), draw_predictions(task, 1)
    np.testing.assert_allclose(task.blend_predictions(1, first, second), first, atol=1e-6)
    np.testing.assert_allclose(task.blend_predictions(0, first, second), second, atol=1e-6)
