import numpy as np
import pytest

from rankmatch_jax import from_arrays
from rankmatch_jax.diagnostics import attribution, influence
from rankmatch_jax.learners.probe import GaussianProcessProbe
from tests.helpers import make_samples


def make_region_predictor(*regions, scales=(1,)):
    """Returns a model whose targets are the scaled means of `regions`, and its list of inputs."""
    calls = []

    def predict(inputs):
        inputs = list(inputs)
        calls.extend(inputs)
        return np.array([[x[region].mean() for region in regions] for x in inputs]) * scales

    return predict, calls


@pytest.mark.parametrize("shape", [(64, 64, 3), (37, 90, 3), (16, 20, 12, 1)])
@pytest.mark.parametrize("seed", range(5))
def test_compute_attribution_with_one_informative_region_concentrates_there(shape, seed):
    rng = np.random.default_rng(seed)
    grid = attribution.make_grid(shape[:-1], depth=3)
    region, pixels = grid[rng.integers(len(grid))], rng.integers(0, 60, shape, np.uint8)
    pixels[region] = 250
    predict, calls = make_region_predictor(region)
    result = attribution.compute_attribution(predict, pixels)
    assert result.heatmap.shape == shape[:-1]
    assert result.heatmap[region].sum() == pytest.approx(1, abs=1e-4)
    assert result.heatmap[result.top_region].sum() == pytest.approx(1, abs=1e-4)
    assert result.top_change[0] < -180
    assert len(calls) <= attribution.DEFAULT_REGION_COUNT + 1


def test_compute_attribution_with_targets_of_different_scales_weights_them_equally():
    regions, pixels = (np.s_[:8, :8], np.s_[24:, 8:16]), np.zeros((32, 32, 3), np.uint8)
    for region in regions:
        pixels[region] = 200
    predict, _ = make_region_predictor(*regions, scales=(1, 1000))
    heatmap = attribution.compute_attribution(predict, pixels, pools_targets=False).heatmap
    assert [heatmap[region].sum() for region in regions] == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 5, 3), (8, 8, 3), (2, 1, 3, 1)])
@pytest.mark.parametrize("pools_targets", [True, False])
def test_compute_attribution_with_constant_model_is_zero(shape, pools_targets):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    predict, _ = make_region_predictor(np.s_[:], scales=(0,))
    heatmap = attribution.compute_attribution(predict, pixels, 64, pools_targets).heatmap
    np.testing.assert_array_equal(heatmap, np.zeros(shape[:-1]))


def test_synthesize_background_keeps_texture_and_omits_objects():
    pixels = np.random.default_rng(0).integers(80, 120, (50, 70, 3), np.uint8)
    expected_std = pixels.std()
    pixels[:20, :30] = 255
    background = attribution.synthesize_background(pixels)
    assert background.shape == pixels.shape and background.max() < 120
    assert background.std() == pytest.approx(expected_std, rel=0.1)


def test_fit_weight_scorer_weights_reproduce_probe_predictions():
    rng = np.random.default_rng(0)
    x, queries = rng.normal(size=(60, 3)), rng.normal(size=(20, 3))
    y = np.sin(2 * x[:, :1]) + x[:, 1:2] + rng.normal(0, 0.1, (60, 1))
    samples, probe = make_samples(from_arrays(x, y)), GaussianProcessProbe(loss="squared")
    scorer = influence.fit_weight_scorer(probe, samples)
    weights = scorer.compute_scores(lambda featurizer: featurizer(queries))
    reproduced = weights @ (y[scorer.indices] - y.mean()) + y.mean()
    expected = probe.fit(samples)(lambda featurizer: featurizer(queries))
    assert np.abs(reproduced - expected).mean() < 0.05 * y.std()
