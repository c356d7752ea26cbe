"""The metrics, losses and baselines of the categorical tasks."""

import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as reference

from rankmatch_jax.classification_metrics import compute_confusion_matrix
from rankmatch_jax.diagnostics import baselines
from rankmatch_jax.diagnostics.bootstrap import EvaluationSet
from rankmatch_jax.diagnostics.label_errors import compute_label_error_scores
from rankmatch_jax.tasks import CLASSIFICATION, MULTILABEL
from tests.helpers import draw_categorical_labels

TASKS = pytest.mark.parametrize("task", [CLASSIFICATION, MULTILABEL], ids=lambda task: task.name)


@pytest.mark.parametrize("class_count", [2, 4])
def test_classification_metrics_random_labels_equal_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    targets, predictions = draw_categorical_labels(rng, CLASSIFICATION, 80, [0] * class_count)
    true, predicted = targets.argmax(-1), predictions.argmax(-1)
    expected = {
        "log_loss": reference.log_loss(true, predictions),
        "accuracy": reference.accuracy_score(true, predicted),
        "balanced_accuracy": reference.balanced_accuracy_score(true, predicted),
        "macro_f1": reference.f1_score(true, predicted, average="macro"),
    }
    assert CLASSIFICATION.compute_metrics(targets, predictions) == pytest.approx(expected)


def test_classification_metrics_class_without_rows_is_not_in_balanced_accuracy():
    targets, predictions = np.eye(3)[[0, 0, 1, 1]], 0.1 + 0.7 * np.eye(3)[[0, 2, 1, 1]]
    assert CLASSIFICATION.compute_metrics(targets, predictions)["balanced_accuracy"] == 0.75
    assert list(CLASSIFICATION.compute_target_metrics(targets, predictions)) == [0, 1]
    expected = [[1, 0, 1], [0, 2, 0], [0, 0, 0]]
    assert compute_confusion_matrix(targets, predictions).tolist() == expected


def test_multilabel_metrics_random_labels_equal_scikit_learn():
    rng = np.random.default_rng(0)
    targets, predictions = draw_categorical_labels(rng, MULTILABEL, 80, [0, -1, -2])
    expected = {
        "log_loss": reference.log_loss(targets.ravel(), predictions.ravel()),
        "auroc": reference.roc_auc_score(targets, predictions),
        "average_precision": reference.average_precision_score(targets, predictions),
        "macro_f1": reference.f1_score(targets, predictions > 0.5, average="macro"),
        "accuracy": reference.accuracy_score(targets, predictions > 0.5),
    }
    assert MULTILABEL.compute_metrics(targets, predictions) == pytest.approx(expected)


def test_multilabel_metrics_unknown_cells_are_not_scored():
    targets, predictions = draw_categorical_labels(np.random.default_rng(0), MULTILABEL, 80, [0, 0])
    targets[:30, 1] = np.nan
    expected = MULTILABEL.compute_target_metrics(targets[30:, 1:], predictions[30:, 1:])[0]
    assert MULTILABEL.compute_target_metrics(targets, predictions)[1] == expected
    scores = MULTILABEL.compute_metrics(targets, predictions)
    predictions[:30, 1] = np.nan
    assert MULTILABEL.compute_metrics(targets, predictions) == scores


def test_multilabel_metrics_no_positive_row_omit_ranking_metrics():
    scores = MULTILABEL.compute_metrics(np.zeros((3, 2)), np.full((3, 2), 0.2))
    assert scores == pytest.approx({"log_loss": -np.log(0.8), "accuracy": 1})


def test_multilabel_loss_unknown_label_has_no_gradient():
    targets, logits = np.array([1, 0.25, np.nan]), np.array([0.0, 2.0, 3.0])
    expected = np.nan_to_num(special.expit(logits) - targets) / 3
    np.testing.assert_allclose(jax.grad(MULTILABEL.loss, 1)(targets, logits), expected, atol=1e-6)


def test_multilabel_blend_saturated_members_extrapolate_to_probabilities():
    first, second = np.float32([[0, 1, 0, 1]]), np.float32([[0, 1, 1, 0]])
    blend = MULTILABEL.blend_predictions(1.5, first, second)
    np.testing.assert_allclose(blend, first, atol=1e-6)


def test_baseline_cross_validated_multilabel_constants_have_chance_auroc():
    targets, _ = draw_categorical_labels(np.random.default_rng(0), MULTILABEL, 40, [-1, -1])
    constants = baselines.cross_validate_constants(MULTILABEL, targets, np.split(np.arange(40), 8))
    score_fn = EvaluationSet(MULTILABEL, targets, np.arange(40)).score
    scores = baselines.score_constants(score_fn, constants, targets.shape)
    assert scores["auroc"] == 0.5 and scores["macro_f1"] > 0


def test_baseline_cross_validated_balanced_classes_have_chance_accuracy():
    targets = np.eye(2)[np.arange(40) % 2]
    constants = baselines.cross_validate_constants(CLASSIFICATION, targets, np.arange(40)[:, None])
    score_fn = EvaluationSet(CLASSIFICATION, targets, np.arange(40)).score
    assert baselines.score_constants(score_fn, constants, targets.shape)["accuracy"] == 0.5


@pytest.mark.parametrize(("error_count", "group_size"), [(0, 1), (1, 1), (12, 1), (12, 5)])
def test_confidence_interval_of_accuracy_is_near_binomial_interval(error_count, group_size):
    classes, group_ids = np.arange(40) % 2, np.arange(40).repeat(group_size)
    predictions = 0.1 + 0.8 * np.eye(2)[classes ^ (np.arange(40) < error_count)]
    evaluation_set = EvaluationSet(CLASSIFICATION, np.eye(2)[classes][group_ids], group_ids)
    bounds = evaluation_set.compute_confidence_intervals(predictions[group_ids])["accuracy"]
    expected = stats.binomtest(40 - error_count, 40).proportion_ci()
    assert bounds == pytest.approx(list(expected), abs=0.015)


@TASKS
def test_label_error_scores_wrong_labels_rank_first(task):
    targets, predictions = draw_categorical_labels(np.random.default_rng(0), task, 300, [0] * 6)
    targets[:15] = np.roll(targets[:15], 1, axis=1)
    scores = compute_label_error_scores(task, targets, predictions, np.full(300, np.nan))
    assert reference.roc_auc_score(np.arange(300) < 15, scores) > 0.8
