import dataclasses

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

from rankmatch_jax import UserError
from rankmatch_jax.data.decoding.input_spec import ImageSpec, MultiInputSpec, VectorSpec, VolumeSpec
from rankmatch_jax.data.samples import Inputs, Samples
from rankmatch_jax.learners import FrozenBackbone
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.learners.ridge import RidgeLearner
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.featurizers import resize_images
from rankmatch_jax.models.volumes import CoarseVoxels, extract_central_slices
from rankmatch_jax.networks import registry
from rankmatch_jax.storage.objects import ObjectStore
from rankmatch_jax.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from tests.helpers import unpack_tiny_model

TRAIN, TEST = np.arange(80), np.arange(80, 120)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    backbone = registry.find_backbone(unpack_tiny_model(tmp_path_factory.mktemp("model")))
    return FrozenBackbone(backbone=backbone, image_size=backbone.image_size)


def make_training_samples(inputs, targets, task=REGRESSION):
    targets = np.asarray(targets, float).reshape(len(inputs), -1)
    return Samples(
        inputs=inputs,
        targets=targets,
        task=task,
        target_names=[str(index) for index in range(targets.shape[1])],
        group_ids=np.arange(len(inputs)),
        vote_counts=np.full(len(inputs), np.nan),
    )


def draw_images(values, seed):
    """Returns noisy images whose red channel is proportional to `values`, which are in [0, 1]."""
    images = np.random.default_rng(seed).uniform(60, 110, (len(values), 8, 8, 3))
    images[..., 0] += 140 * values[:, None, None]
    return list(images.astype(np.uint8))


def make_named_inputs(**columns):
    specs = tuple(
        (name, VectorSpec(feature_dim=column.shape[1]) if name == "metadata" else ImageSpec())
        for name, column in columns.items()
    )
    return Inputs.from_values(
        list(zip(*columns.values(), strict=True)), MultiInputSpec(specs=specs)
    )


def fit_and_predict(encoders, inputs, targets, task=REGRESSION):
    samples = make_training_samples(inputs, targets, task)[TRAIN]
    model = GaussianProcessProbe(encoders=encoders).fit(samples)
    return model, predict_dataset(model, inputs[TEST])


def compute_relative_error(predictions, targets):
    return np.abs(predictions[:, 0] - targets).mean() / np.abs(targets - targets.mean()).mean()


def test_probe_two_images_and_metadata_reads_all_and_reloads(encoder, tmp_path):
    front, side, weight = np.random.default_rng(0).random((3, 120))
    inputs = make_named_inputs(
        front=draw_images(front, 1), side=draw_images(side, 2), metadata=weight[:, None]
    )
    targets = front + side + weight
    model, predictions = fit_and_predict((encoder,), inputs, targets)
    assert compute_relative_error(predictions, targets[TEST]) < 0.25  # Two inputs give 0.58.
    ObjectStore(tmp_path).save_object(tmp_path / "model", model)
    restored = ObjectStore(tmp_path).load_object(tmp_path / "model")
    np.testing.assert_array_equal(predict_dataset(restored, inputs[TEST]), predictions)


def test_probe_volumes_reads_slices_and_voxels(encoder):
    rng = np.random.default_rng(0)
    on_slice, off_slice = rng.random((2, 120))
    volumes = rng.uniform(0, 50, (120, 28, 8, 8, 1))
    volumes[:, 12:16] += 200 * on_slice[:, None, None, None, None]
    volumes[:, :8, :2, :2] += 200 * off_slice[:, None, None, None, None]
    spec = VolumeSpec(field_of_view_mm=(28, 8, 8))
    inputs = Inputs.from_values(list(volumes.astype(np.uint8)), spec)
    _, predictions = fit_and_predict((encoder,), inputs, on_slice + off_slice)
    assert compute_relative_error(predictions, (on_slice + off_slice)[TEST]) < 0.4
    with pytest.raises(UserError, match="weights of a 3D ResNet"):
        RidgeLearner(encoder=encoder).fit(make_training_samples(inputs, on_slice))


@pytest.mark.parametrize("axis", range(3))
def test_extract_central_slices_native_size_returns_upright_plane(axis):
    volumes = np.random.default_rng(0).integers(0, 256, (2, 6, 7, 5, 1), np.uint8)
    plane = np.take(volumes[0, ..., 0], volumes.shape[axis + 1] // 2, axis)
    images = extract_central_slices(volumes, axis, plane.shape[::-1])
    np.testing.assert_array_equal(images[0], np.rot90(plane)[..., None].repeat(3, -1))


def test_coarse_voxels_partial_blocks_returns_block_means():
    volumes = np.random.default_rng(0).integers(0, 256, (2, 4, 6, 3, 1), np.uint8)
    expected = [[volume[:, :4].mean(), volume[:, 4:].mean()] for volume in volumes]
    featurizer = CoarseVoxels(decode_size=6, volume_shape=(4, 6, 3))
    np.testing.assert_allclose(featurizer(volumes), expected, rtol=1e-5)


def test_resize_images_rectangle_commutes_with_transposition():
    images = np.random.default_rng(0).integers(0, 256, (2, 6, 10, 3), np.uint8)
    transposed = resize_images(images.swapaxes(1, 2), (7, 4)).swapaxes(1, 2)
    np.testing.assert_allclose(resize_images(images, (4, 7)), transposed, atol=1)


def test_encoder_rectangular_size_reads_whole_image(encoder):
    patch_size = encoder.backbone.module.patch_size
    wide = dataclasses.replace(encoder, image_size=(2 * patch_size, 8 * patch_size))
    featurizer = wide.get_encoder(ImageSpec())
    images = np.zeros((2, *featurizer.input_shape), np.uint8)
    images[1, -patch_size:, -patch_size:] = 255
    features, grid = featurizer(images), featurizer.feature_slices[-1]
    cell_changes = np.abs(np.diff(features[:, grid.columns], axis=0)).reshape(4, -1).sum(1)
    assert cell_changes.argmax() == 3
    np.testing.assert_allclose(jax.jit(featurizer)(images), features, atol=0.05)


def test_ridge_named_inputs_raises_user_error(encoder):
    values = np.linspace(0, 1, 6)
    inputs = make_named_inputs(front=draw_images(values, 0), metadata=values[:, None])
    with pytest.raises(UserError, match="data.feature_columns"):
        RidgeLearner(encoder=encoder).fit(make_training_samples(inputs, values))


@pytest.mark.parametrize("tag_count", [4, 10])
def test_probe_multilabel_with_unknown_and_rare_tags_is_calibrated(tag_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, tag_count))
    ticks = (x > 0).astype(float)
    ticks[:, 0], ticks[:, 1] = x[:, 0] > 1.5, 0
    labels = np.where(rng.random(ticks.shape) < 0.1, np.nan, ticks)
    inputs = Inputs.from_values(x, VectorSpec(feature_dim=tag_count))
    model, predictions = fit_and_predict((), inputs, labels, MULTILABEL)
    assert ((predictions > 0.5) == ticks[TEST]).mean() > 0.88
    is_rare = ticks[TEST, 0] == 1
    assert predictions[is_rare, 0].mean() > 4 * predictions[~is_rare, 0].mean()
    assert predictions[:, 1].max() < 0.02
    np.testing.assert_array_equal(np.isnan(model.out_of_fold_predictions), np.isnan(labels[TRAIN]))


def test_probe_absent_view_is_imputed_from_similar_view(encoder):
    values = np.random.default_rng(0).random(120)
    side = draw_images(values, 2)[:70] + [None] * 50
    inputs = make_named_inputs(front=draw_images(values, 1), side=side)
    samples = make_training_samples(inputs, values)[TRAIN].mask_labels(np.arange(70, 80))
    predictions = predict_dataset(GaussianProcessProbe((encoder,)).fit(samples), inputs[TEST])
    assert compute_relative_error(predictions, values[TEST]) < 0.2  # The mean alone gives 0.5.


def test_probe_useless_metadata_costs_under_two_percent(encoder):
    values, ratios = np.random.default_rng(0).random(120), []
    images = draw_images(values, 1)
    for seed in range(3):
        rng = np.random.default_rng(seed + 1)
        targets = values + 0.15 * rng.normal(size=120)
        with_metadata, without_metadata = (
            compute_relative_error(fit_and_predict((encoder,), inputs, targets)[1], targets[TEST])
            for inputs in (
                make_named_inputs(front=images, metadata=rng.normal(size=(120, 1))),
                Inputs.from_values(images, ImageSpec()),
            )
        )
        ratios.append(with_metadata / without_metadata)
    assert np.mean(ratios) < 1.02


def test_probe_classification_with_rare_classes_generalizes():
    x, classes = load_digits(return_X_y=True)
    weights = 0.6**classes / (0.6**classes).sum()
    indices = np.random.default_rng(0).choice(len(x), 120, replace=False, p=weights)
    inputs = Inputs.from_values(x, VectorSpec(feature_dim=64))
    samples = make_training_samples(inputs, np.eye(10)[classes], CLASSIFICATION)[indices]
    held_out = np.setdiff1d(np.arange(len(x)), indices)
    predictions = predict_dataset(GaussianProcessProbe().fit(samples), inputs[held_out])
    is_correct = predictions.argmax(1) == classes[held_out]
    assert np.average(is_correct, weights=weights[held_out]) > 0.86
    assert is_correct[classes[held_out] >= 4].mean() > 0.3  # These have under 10 labels each.
