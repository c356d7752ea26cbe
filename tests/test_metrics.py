import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import r2_score

from rankmatch_jax import metrics
from tests.helpers import REFERENCES


def test_distribution_metrics_match_pyldl():
    reference = REFERENCES["metrics"]
    scores = metrics.distribution_metrics(reference["d"], reference["h"])
    assert scores == pytest.approx(reference["scores"], abs=1e-9, rel=0)


@pytest.mark.parametrize("seed", range(5))
def test_distribution_metrics_match_loop_reference(seed):
    rng = np.random.default_rng(seed)
    d, h = rng.multinomial(4, [1 / 6] * 6) / 4, rng.dirichlet([1] * 6)
    pairs = list(zip(d, h, strict=True))
    expected = {
        "kl": sum(p * math.log(p / q) for p, q in pairs if p),
        "cosine": sum(p * q for p, q in pairs) / math.hypot(*d) / math.hypot(*h),
        "intersection": sum(map(min, pairs)),
        "chebyshev": max(abs(p - q) for p, q in pairs),
        "clark": math.hypot(*((p - q) / (p + q) for p, q in pairs)),
        "canberra": sum(abs(p - q) / (p + q) for p, q in pairs),
    }
    assert metrics.distribution_metrics([d, d], [h, h]) == pytest.approx(expected)


def test_regression_metrics_match_scipy_and_sklearn():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 9, 50).astype(float)
    p = y + rng.normal(size=50)
    expected = {
        "mae": np.abs(y - p).mean(),
        "rmse": math.dist(y, p) / 50**0.5,
        "r2": r2_score(y, p),
        "spearman": stats.spearmanr(y, p).statistic,
        "gmean": stats.gmean(np.abs(y - p)),
    }
    assert metrics.regression_metrics(y[:, None], p[:, None]) == pytest.approx(expected)


def test_regression_metrics_constant_targets_give_zero_r2_and_spearman():
    scores = metrics.regression_metrics(np.ones((3, 1)), np.ones((3, 1)))
    assert (scores["r2"], scores["spearman"]) == (0, 0)
