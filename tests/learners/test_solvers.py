import dataclasses

import jax
import numpy as np
import pytest
import scipy.io
from scipy.special import expit, softmax

from rankmatch_jax import from_arrays
from rankmatch_jax.learners.solvers import SOLVERS, sldlf
from rankmatch_jax.learners.solvers.base import SolverInputs
from rankmatch_jax.learners.solvers.learner import SolverLearner
from rankmatch_jax.metrics import distribution_metrics
from rankmatch_jax.models.batching import predict_dataset
from tests.helpers import make_samples, make_toy_arrays, require_real_data

FEATURES, TARGETS = make_toy_arrays("distribution")
INPUTS = SolverInputs(
    features=FEATURES[:80], distributions=TARGETS[:80], unlabeled_features=FEATURES[80:140], seed=0
)


def make_supervised_inputs(features, targets):
    return SolverInputs(
        features=features, distributions=targets, unlabeled_features=features[:0], seed=0
    )


def fit_params(name, inputs=INPUTS, **settings):
    return jax.device_get(SOLVERS[name](**settings).solve(inputs))


def compute_kl(targets, predictions):
    return distribution_metrics(targets, np.broadcast_to(predictions, targets.shape))["kl"]


def compute_held_out_kl(name, **settings):
    predictions = SOLVERS[name](**settings).predict(fit_params(name, **settings), FEATURES[140:])
    np.testing.assert_allclose(predictions.sum(-1), 1, atol=1e-6)
    return compute_kl(TARGETS[140:], predictions)


@pytest.mark.parametrize("name", SOLVERS)
def test_solver_on_softmax_data_beats_constant_baseline(name):
    assert compute_held_out_kl(name) < 0.6 * compute_kl(TARGETS[140:], TARGETS[:80].mean(0))


def test_bfgs_on_softmax_data_recovers_model():
    assert compute_held_out_kl("bfgs") < 1e-5


@pytest.mark.parametrize("seed", range(3))
def test_bfgs_with_l2_and_unscaled_features_converges_in_60_iterations(seed):
    scales = 10 ** np.random.default_rng(seed).uniform(-1, 2, 6)
    features = np.c_[(FEATURES + 30) * scales, np.ones(len(FEATURES)), np.zeros(len(FEATURES))]
    inputs = make_supervised_inputs(features, TARGETS)
    weights = fit_params("bfgs", inputs, l2=1e-4, iterations=60)["weights"]
    penalty_gradient = 1e-4 * features.var(0).sum() * weights
    gradient = features.T @ (softmax(features @ weights, -1) - TARGETS) + penalty_gradient
    assert np.abs(gradient).max() < 1e-4 * np.abs(features.T @ (1 / 3 - TARGETS)).max()


def test_knn_by_default_averages_five_nearest_targets():
    nearest = np.argsort(np.linalg.norm(FEATURES[:80] - FEATURES[150], axis=1))[:5]
    predictions = SOLVERS["knn"]().predict(fit_params("knn"), FEATURES[150:151])
    np.testing.assert_allclose(predictions[0], TARGETS[nearest].mean(0))


def test_saldl_propagation_uses_distance_and_kl_divergence():
    solver, weights = SOLVERS["saldl"](weight=3.0), np.eye(6, 3)
    query_probs, labeled_probs = (
        softmax(FEATURES[80] @ weights),
        softmax(FEATURES[:80] @ weights, -1),
    )
    divergences = np.sum(query_probs * np.log(query_probs / labeled_probs), -1)
    distances = np.sum((FEATURES[:80] - FEATURES[80]) ** 2, -1) + 3 * divergences
    pseudo_labels = solver.propagate_labels(INPUTS, weights)
    np.testing.assert_allclose(pseudo_labels[0], TARGETS[np.argsort(distances)[:10]].mean(0))
    distance_only = dataclasses.replace(solver, weight=0.0).propagate_labels(INPUTS, weights)
    assert not np.allclose(pseudo_labels, distance_only)
    assert np.abs(fit_params("saldl")["weights"] - fit_params("bfgs")["weights"]).max() > 0.1


def test_df_ldl_with_piecewise_linear_logits_beats_bfgs():
    column = FEATURES[:, 0]
    features = np.c_[column, np.ones(len(column))]
    targets = softmax(np.outer(np.where(column > 0, 3, 0.3) * column, [1, 0]), -1)
    inputs = make_supervised_inputs(features, targets)
    error, bfgs_error = (
        compute_kl(targets, SOLVERS[name]().predict(fit_params(name, inputs), features))
        for name in ("df_ldl", "bfgs")
    )
    assert error < 0.1 * bfgs_error


def test_ldl_lrr_objective_equals_published_formula():
    features, targets, weights = FEATURES[:4], TARGETS[:4], 0.02 * FEATURES[10:16, :3]
    probs, ranking_loss = softmax(features @ weights, -1), 0.0
    for row, first, second in np.ndindex(4, 3, 3):
        difference = targets[row, first] - targets[row, second]
        label = (np.sign(difference) + 1) / 2
        score = expit(100 * (probs[row, first] - probs[row, second]))
        ranking_loss -= difference**2 * (label * np.log(score) + (1 - label) * np.log(1 - score))
    expected = (
        -np.sum(targets * np.log(probs)) + 5 / (2 * 4) * ranking_loss + np.sum(weights**2) / 2
    )
    objective = SOLVERS["ldl_lrr"](ranking_weight=5.0).make_objective(features, targets)
    loss, gradient = objective(weights.T)
    assert loss == pytest.approx(expected, rel=1e-9)
    step = 1e-7 * FEATURES[20:23]
    assert objective(weights.T + step)[0] - loss == pytest.approx(np.vdot(gradient, step), rel=1e-3)


def test_solver_learner_with_tuning_avoids_overfitting():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 80))
    targets = np.array([rng.multinomial(5, probs) for probs in softmax(features[:, :3], -1)]) / 5
    samples, errors = make_samples(from_arrays(features, targets), 100), []
    for tune in (False, True):
        model = SolverLearner(SOLVERS["bfgs"](), tune=tune).fit(samples)
        errors.append(compute_kl(targets[100:], predict_dataset(model, samples.inputs)[100:]))
    assert errors[1] < 0.9 * compute_kl(targets[100:], targets[:100].mean(0)) < errors[0]
    assert model.get_summary()["chosen"]["l2"] > 0


def test_ldl_scl_loss_equals_published_formula():
    features, targets, centers = FEATURES[:4], TARGETS[:4], TARGETS[10:12]
    codes, theta, code_weights = (
        np.exp(FEATURES[20:24, :2]),
        FEATURES[30:36, :3],
        FEATURES[40:42, :3],
    )
    probs = softmax(features @ theta + codes @ code_weights, -1)
    correlation_loss = sum(
        codes[row, cluster] * np.sum((probs[row] - centers[cluster]) ** 2)
        for row, cluster in np.ndindex(4, 2)
    )
    expected = np.sum(targets * np.log(targets / probs)) + 2 * correlation_loss
    expected += 0.1 * (np.sum(theta**2) + np.sum(code_weights**2)) + 0.3 * np.sum(1 / codes)
    solver = SOLVERS["ldl_scl"](l2=0.1, correlation_weight=2.0, barrier=3.0)
    params = {"theta": theta, "w": code_weights, "log_codes": np.log(codes)}
    loss = solver.compute_loss(features, targets, centers, params, progress=0.5)
    assert loss == pytest.approx(expected, rel=1e-4)


def test_sldlf_leaf_updates_lower_loss():
    splits = {"w": np.random.default_rng(0).normal(size=(2, 7, 6)), "b": np.zeros((2, 7, 1))}
    leaf_probs = sldlf.compute_leaf_probabilities(splits, FEATURES)
    np.testing.assert_allclose(leaf_probs.sum(1), 1, atol=1e-3)
    leaves, losses = np.full((2, 8, 3), 1 / 3), []
    for _ in range(4):
        losses.append(-np.sum(TARGETS.T * np.log(sldlf.compute_tree_outputs(leaf_probs, leaves))))
        leaves = sldlf.update_leaves(leaf_probs, TARGETS, leaves)
    assert (np.diff(losses) < 0).all()
    assert compute_held_out_kl("sldlf") < 0.2 * compute_held_out_kl("sldlf", leaf_updates=0)


@pytest.mark.parametrize(("name", "expected"), [("bfgs", 0.092), ("knn", 0.098)])
def test_solver_on_ten_sjaffe_folds_matches_published_chebyshev(name, expected):
    arrays = scipy.io.loadmat(require_real_data("features/SJAFFE.mat"))
    features, targets = arrays["features"][:210], arrays["labels"][:210]
    scores = []
    for fold in np.random.default_rng(0).permutation(210).reshape(10, -1):
        inputs = make_supervised_inputs(np.delete(features, fold, 0), np.delete(targets, fold, 0))
        with jax.default_matmul_precision("highest"):
            predictions = SOLVERS[name]().predict(fit_params(name, inputs), features[fold])
        scores.append(distribution_metrics(targets[fold], predictions)["chebyshev"])
    assert np.mean(scores) == pytest.approx(expected, abs=0.01)
