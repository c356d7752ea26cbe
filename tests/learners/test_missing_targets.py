import numpy as np
import pytest

from rankmatch_jax import from_arrays
from rankmatch_jax.learners.probe import GaussianProcessProbe, kernel_sets
from rankmatch_jax.learners.probe.marginal_likelihood import MarginalLikelihood
from rankmatch_jax.learners.probe.posterior import compute_posterior
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.featurizers import fit_vector_scaler
from tests.helpers import make_samples


def make_targets(rng, row_count):
    targets = rng.normal(size=(row_count, 5))
    targets[:, 1:4][rng.random((row_count, 3)) < 0.3] = np.nan
    targets[:, 4] = 2 * targets[:, 3]
    return targets


@pytest.mark.parametrize("group_sizes", [[1] * 30, [3] * 10, [20, 6, 4]])
def test_posterior_with_missing_cells_equals_refits_on_observed_rows(group_sizes):
    rng = np.random.default_rng(0)
    design, noise = rng.normal(size=(30, 8)), 2.0
    targets = 0.1 * make_targets(rng, 30)  # No residual is large enough to be downweighted.
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    result = compute_posterior(design, targets, noise, groups)

    def fit_ridge(mask, column):
        mask = mask & ~np.isnan(targets[:, column])
        x = design[mask]
        return np.linalg.solve(x.T @ x + noise * np.eye(8), x.T @ targets[mask, column])

    for column in range(5):
        np.testing.assert_allclose(result.coefficients[:, column], fit_ridge(True, column))
        expected = [design[row] @ fit_ridge(groups != groups[row], column) for row in range(30)]
        np.testing.assert_allclose(
            result.out_of_fold_predictions[:, column], expected + 0 * targets[:, column]
        )


def test_marginal_likelihood_with_missing_cells_equals_sum_over_observed_columns():
    rng = np.random.default_rng(0)
    vectors, targets = rng.normal(size=(30, 3)), make_targets(rng, 30)
    kernel_set = kernel_sets.build_kernel_set([fit_vector_scaler(vectors)], vectors, 1, None)
    features = kernel_set.compute_features(kernel_set.reference)

    def compute_loss_and_gradient(row_mask, columns):
        likelihood = MarginalLikelihood(kernel_set.components, [x[row_mask] for x in features])
        log_params = likelihood.prior_mean  # Here the prior's loss and gradient are 0.
        return likelihood.compute_loss_and_gradient(log_params, targets[row_mask][:, columns])

    by_column = [compute_loss_and_gradient(~np.isnan(targets[:, c]), [c]) for c in range(5)]
    losses, gradients = zip(*by_column, strict=True)
    loss, gradient = compute_loss_and_gradient(slice(None), slice(None))
    assert loss == pytest.approx(sum(losses))
    np.testing.assert_allclose(gradient, sum(gradients), rtol=1e-6)


def test_probe_with_scattered_missing_cells_optimizes_hyperparameters_once(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 3))
    complete = x @ rng.normal(size=(3, 12))
    targets = np.where(rng.random(complete.shape) < 0.1, np.nan, complete)
    shapes, optimize_hyperparameters = [], MarginalLikelihood.optimize_hyperparameters
    monkeypatch.setattr(
        MarginalLikelihood,
        "optimize_hyperparameters",
        lambda self, y: shapes.append(y.shape) or optimize_hyperparameters(self, y),
    )
    samples = make_samples(from_arrays(x, targets, task="regression"))
    model = GaussianProcessProbe().fit(samples)
    assert shapes == [(80, 12)]
    assert np.abs(predict_dataset(model, samples.inputs) - complete)[np.isnan(targets)].max() < 0.05
    np.testing.assert_array_equal(np.isnan(model.out_of_fold_predictions), np.isnan(targets))
