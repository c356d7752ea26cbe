"""Tests networks on several images, metadata, volume slices and rectangular sizes."""

import dataclasses

import jax
import numpy as np
import pytest

from rankmatch_jax.data.decoding.input_spec import ImageSpec, MultiInputSpec, VectorSpec
from rankmatch_jax.data.samples import Inputs, Samples
from rankmatch_jax.learners import metadata_scaling
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.learners.network import NetworkLearner, PreprocessingConfig
from rankmatch_jax.methods.supervised import Supervised
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.featurizers import ImageResizer
from rankmatch_jax.networks import multi_input, registry
from rankmatch_jax.tasks import REGRESSION
from rankmatch_jax.training.batching import raise_error
from rankmatch_jax.training.config import AugmentConfig, TrainConfig
from tests.training.recorders import MemoryRecorder

SPEC = MultiInputSpec(
    specs=(("front", ImageSpec()), ("side", ImageSpec()), ("metadata", VectorSpec(feature_dim=2)))
)
LEARNER = NetworkLearner(
    method=Supervised(),
    backbone=registry.BACKBONES["cnn"],
    train_config=TrainConfig(
        steps=200, batch_size=16, learning_rate=3e-3, ema=0.9, log_every=100, checkpoint_every=100
    ),
    augment_config=AugmentConfig(shift=0.0),
    resizer=ImageResizer(size=(4, 8), decode_size=(4, 8)),
)


def make_two_view_samples(seed, absent_side_indices=()):
    """The target sums the colors of two images and the first metadata column, in equal parts."""
    values = np.random.default_rng(seed).uniform(-1, 1, (80, 4))
    images = np.full((80, 2, 4, 8, 3), 128, np.uint8)
    images[..., 0] = 128 + 100 * values[:, :2, None, None]
    rows = [
        (front, None if index in absent_side_indices else side, values[index, 2:])
        for index, (front, side) in enumerate(images)
    ]
    samples = Samples(
        inputs=Inputs.from_values(rows, SPEC),
        targets=values[:, :3].sum(1, keepdims=True),
        task=REGRESSION,
        target_names=["sum"],
        group_ids=np.arange(80),
        vote_counts=np.full(80, np.nan),
    )
    return samples, values


@pytest.fixture(scope="module")
def checkpoints():
    recorder, (samples, _) = MemoryRecorder(), make_two_view_samples(0, range(8))
    NetworkLearner.fit_batched({0: FitRequest(LEARNER, samples, recorder)}, raise_error)
    return recorder.checkpoints


def test_network_learner_with_two_images_and_metadata_uses_all_three(checkpoints):
    samples, _ = make_two_view_samples(1)
    predictions = predict_dataset(checkpoints[-1].model, samples.inputs)
    # A model that ignores one of the three parts has an error of at least 1/3.
    assert np.mean((predictions - samples.targets) ** 2) < 0.1


def test_network_model_with_absent_image_predicts_from_other_inputs(checkpoints):
    samples, values = make_two_view_samples(1, range(80))
    predictions = predict_dataset(checkpoints[-1].model, samples.inputs)[:, 0]
    assert np.mean((predictions - values[:, 0] - values[:, 2]) ** 2) < 0.1


def test_network_learner_resumed_from_disk_batches_matches_uninterrupted_run(checkpoints):
    learner = dataclasses.replace(LEARNER, preprocessing=PreprocessingConfig(memory_gb=0))
    samples, _ = make_two_view_samples(0, range(8))
    request = FitRequest(learner, samples, MemoryRecorder(checkpoints[0]))
    model = NetworkLearner.fit_batched({0: request}, raise_error)[0]
    expected = predict_dataset(checkpoints[-1].model, samples.inputs)
    np.testing.assert_allclose(predict_dataset(model, samples.inputs), expected, atol=1e-2)


def test_fit_metadata_scaler_with_useless_columns_shrinks_only_those():
    rng = np.random.default_rng(0)
    metadata = rng.normal(50, 10, (200, 12))
    targets = metadata[:, :1] / 10 + rng.normal(size=(200, 2))
    targets[100:], targets[:30, 1], metadata[::9], metadata[:, -1] = np.nan, np.nan, np.nan, 3
    stds = metadata_scaling.fit_metadata_scaler(metadata, targets)(metadata).std(0)
    assert stds[0] > 0.9 * metadata_scaling.MAX_GAIN
    assert stds[1:].max() < 0.1 * metadata_scaling.MAX_GAIN


def test_extract_slices_with_unequal_axes_centers_each_slice():
    volumes = np.random.default_rng(0).uniform(1, 2, (2, 8, 6, 4, 1)).astype(np.float32)
    slices = np.array(jax.jit(multi_input.extract_slices)(volumes))
    assert slices.shape == (6, 8, 8, 3)
    np.testing.assert_array_equal(slices[3, 2:6, 1:7, 1], np.rot90(volumes[1, 4, :, :, 0]))
    np.testing.assert_array_equal(slices[5, 1:7, :, 1], np.rot90(volumes[1, :, :, 2, 0]))
    assert np.count_nonzero(slices[3]) == 6 * 4 * 3


@pytest.mark.parametrize("shape", [(8, 256, 3), (256, 8, 3)])
def test_cnn_with_rectangular_image_downsamples_longer_side(shape):
    layers = registry.infer_shapes(registry.BACKBONES["cnn"].module, shape)[1]["params"]
    assert layers["layer6"]["kernel"].shape == (4 * 128, 128)
