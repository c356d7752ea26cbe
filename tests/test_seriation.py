import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import rankdata

from rankmatch_jax import seriation


def make_robinson_matrix(seed, n=12):
    """Returns a permuted similarity matrix of points on a line, and the points' ranks."""
    rng = np.random.default_rng(seed)
    points = rng.permutation(np.cumsum(rng.uniform(0.5, 1, n)))
    return np.exp(-np.abs(points[:, None] - points) / 4), points.argsort().argsort()


def is_same_order(ranks, expected):
    return np.array_equal(ranks, expected) or np.array_equal(ranks, len(expected) - 1 - expected)


@pytest.mark.parametrize("shift", [0, -0.9, -5])
def test_seriation_permuted_robinson_matrix_recovers_order(shift):
    matrices, orders = zip(*map(make_robinson_matrix, range(20)), strict=True)
    results = jax.jit(jax.vmap(seriation.seriation))(np.stack(matrices) + shift)
    assert all(map(is_same_order, results, orders))


@pytest.mark.parametrize("seed", range(10))
def test_seriation_noise_below_eigengap_bound_recovers_order(seed):
    matrix, expected = make_robinson_matrix(seed)
    values = np.linalg.eigvalsh(np.diag(matrix.sum(1)) - matrix)
    gap = seriation.fiedler(matrix)[1]
    assert gap == pytest.approx(values[2] - values[1], abs=1e-3)
    noise = np.random.default_rng(seed).normal(size=matrix.shape)
    noise += noise.T
    noise *= gap / (8 * len(matrix) ** 0.5) / np.linalg.norm(noise, 1)
    assert is_same_order(seriation.seriation(matrix + noise), expected)


@pytest.mark.parametrize("n", [7, 200])
def test_rank_matches_scipy_descending_ranks(n):
    scores = np.random.default_rng(0).integers(0, n, (3, n)).astype(np.float32)
    np.testing.assert_allclose(seriation.rank(scores), rankdata(-scores, axis=-1) / n, rtol=1e-6)


def test_rank_gradient_matches_blackbox_formula():
    scores, g = np.random.default_rng(0).normal(size=(2, 9)).astype(np.float32)
    (gradient,) = jax.vjp(seriation.rank, scores)[1](g)
    expected = (rankdata(-(scores + 2 * g)) - rankdata(-scores)) / 9 / 2
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_rank_loss_decreases_after_gradient_step(seed):
    rng = np.random.default_rng(seed)
    similarity, ranks = jnp.array(rng.uniform(0, 0.2, (10, 10))), jnp.array(rng.permutation(10))
    before, gradient = jax.jit(jax.value_and_grad(seriation.rank_loss))(similarity, ranks)
    assert seriation.rank_loss(similarity - 0.2 * gradient, ranks) < before


def test_rank_correlation_is_minus_one_if_reversed_and_zero_if_constant():
    x = jnp.array([3.0, 1, 2, 7])
    assert seriation.rank_correlation(x, -(x**3)) == pytest.approx(-1)
    assert seriation.rank_correlation(x, jnp.ones(4)) == 0
