"""Tests the choice between stretching and padding."""

import numpy as np
import pytest

from rankmatch_jax import from_arrays, get_config, train
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.learners.resize_selection import select_resize_mode
from rankmatch_jax.networks import registry
from tests.helpers import make_samples, unpack_tiny_model


def make_rectangles(count, max_color=235):
    """Returns noisy images of one color each, their widths over their heights, and their reds."""
    rng = np.random.default_rng(0)
    sizes, colors = rng.integers(24, 64, (count, 2)), rng.uniform(20, max_color, (count, 3))
    images = [
        (color + rng.uniform(-20, 20, (*size, 3))).astype(np.uint8)
        for size, color in zip(sizes, colors, strict=True)
    ]
    return images, sizes[:, 1:] / sizes[:, :1], colors[:, :1]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    backbone = registry.find_backbone(unpack_tiny_model(tmp_path_factory.mktemp("encoder")))
    return GaussianProcessProbe(encoders=(FrozenBackbone(backbone, backbone.image_size),))


@pytest.mark.parametrize("uses_probe", [False, True])
def test_select_resize_mode_pads_only_if_target_depends_on_shape(probe, uses_probe):
    images, ratios, reds = make_rectangles(60)
    modes = [
        select_resize_mode(make_samples(from_arrays(images, y)), probe if uses_probe else None)
        for y in (ratios, reds)
    ]
    assert modes == ["pad", "stretch"]


def test_train_with_aspect_ratio_target_pads_and_predicts_it(tmp_path):
    # The tiny encoder is untrained, so it distinguishes images from padding by brightness alone.
    images, ratios, _ = make_rectangles(120, max_color=50)
    config = get_config(
        "custom", {"recipe": "quick", "model.backbone": unpack_tiny_model(tmp_path)}
    )
    results = train(config, tmp_path / "run", data=from_arrays(images, ratios))
    assert results["resize"] == "pad"
    assert results["test"]["r2"] > 0.8
