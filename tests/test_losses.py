import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rankmatch_jax import losses

TARGETS, PREDICTIONS = jnp.array([0.6, 0.3, 0.1]), jnp.array([0.3, 0.5, 0.2])


def sample_votes_and_prediction(seed):
    """Returns vote counts that include zeros, and a predicted distribution."""
    rng = np.random.default_rng(seed)
    return rng.multinomial(10, rng.dirichlet([0.4] * 6)), rng.dirichlet([1] * 6)


def test_prr_matches_hand_computed_values():
    assert losses.prr_labeled(TARGETS, PREDICTIONS, 0.25) == pytest.approx(0.9)
    assert losses.prr_labeled(TARGETS, PREDICTIONS, 0.1) == pytest.approx(0.9)
    assert losses.prr_unlabeled(TARGETS, PREDICTIONS, 0.25) == pytest.approx(0.2)


@pytest.mark.parametrize("seed", range(10))
def test_kl_and_prr_match_loop_reference(seed):
    votes, h = sample_votes_and_prediction(seed)
    d = votes / 10
    pairs = [(j, k) for j, k in itertools.permutations(range(6), 2) if votes[j] - votes[k] > 2]
    kl = sum(p * math.log(p / q) for p, q in zip(d, h, strict=True) if p)
    labeled = sum(max(0, (d[j] - d[k]) - (h[j] - h[k])) for j, k in pairs)
    unlabeled = sum(max(0, h[k] - h[j]) for j, k in pairs)
    assert losses.kl_divergence(d, np.log(h)) == pytest.approx(kl, abs=1e-5)
    assert losses.prr_labeled(d, h, 0.2) == pytest.approx(labeled, abs=1e-5)
    assert losses.prr_unlabeled(d, h, 0.2) == pytest.approx(unlabeled, abs=1e-5)


def test_prr_gap_equal_to_threshold_is_ignored():
    for low in range(9):
        d = jnp.array([low + 2, low]) / 10
        assert losses.prr_labeled(d, jnp.array([0.0, 1.0]), 0.2) == 0


def test_kl_has_finite_gradients_at_zero_targets():
    d, logits = jnp.array([1.0, 0, 0]), jnp.array([0.0, -200, 3])
    target_gradient, logit_gradient = jax.grad(losses.kl_divergence, (0, 1))(d, logits)
    assert np.isfinite(target_gradient).all()
    np.testing.assert_allclose(logit_gradient, jax.nn.softmax(logits) - d, atol=1e-6)


def test_gaussian_nll_matches_hand_computed_value():
    value = losses.gaussian_nll(jnp.array([1.0]), jnp.array([3.0]), jnp.log(jnp.array([2.0])))
    assert value == pytest.approx((4 / 2 + math.log(2)) / 2)


@pytest.mark.parametrize("targets", [[1, 5, 2, 9, 4], [1, 1, 2, 7, 7]])
def test_ordinal_entropy_matches_loop_reference(targets):
    features, y = np.random.default_rng(0).normal(size=(5, 4)), np.array(targets, float)

    def l2_normalize(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    unit_features = l2_normalize(features)
    centers = {label: l2_normalize(unit_features[y == label].mean(0)) for label in y}
    pairs = list(itertools.combinations(centers, 2))
    gaps = [abs(a - b) for a, b in pairs]
    diversity = [
        (abs(a - b) - min(gaps)) / max(gaps) * np.linalg.norm(centers[a] - centers[b])
        for a, b in pairs
    ]
    tightness = np.mean(
        [np.sum((p - centers[t]) ** 2) for p, t in zip(unit_features, y, strict=True)]
    )
    value = losses.ordinal_entropy(jnp.array(features), jnp.array(y)[:, None])
    assert value == pytest.approx(tightness - np.mean(diversity), abs=1e-5)


@pytest.mark.parametrize("features", [np.eye(4), np.ones((4, 4)), np.zeros((4, 4))])
@pytest.mark.parametrize("targets", [np.ones(4), np.arange(4.0)])
def test_ordinal_entropy_degenerate_inputs_give_finite_gradients(features, targets):
    value, gradient = jax.value_and_grad(losses.ordinal_entropy)(features, targets[:, None])
    assert np.isfinite(value) and np.isfinite(gradient).all()
