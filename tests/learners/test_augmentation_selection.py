import dataclasses

import jax
import numpy as np
import pytest

from rankmatch_jax import from_arrays, get_config
from rankmatch_jax.data.decoding.input_spec import VolumeSpec
from rankmatch_jax.learners import network
from rankmatch_jax.learners.augmentation_selection import select_by_pixels, select_by_probe
from rankmatch_jax.models.featurizers import ImageResizer
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.training import views
from rankmatch_jax.training.config import AugmentConfig
from rankmatch_jax.training.recorder import Checkpoint
from rankmatch_jax.training.state import flatten_train_state
from tests.helpers import build_learner, make_samples, unpack_tiny_model

CNN = {"model.backbone": "cnn", "model.image_size": 16, "method": "supervised"}


def draw_lines(count=40):
    """Returns noisy images of a line, its signed angle and its horizontal offset."""
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:16, :16] - 7.5
    angles, offsets = rng.uniform(-0.7, 0.7, (count, 1, 1)), rng.uniform(-2, 2, (count, 1, 1))
    distances = (columns - offsets) * np.cos(angles) + rows * np.sin(angles)
    images = 200 * np.exp(-(distances**2) / 2) + rng.uniform(0, 30, distances.shape)
    return images[..., None].repeat(3, -1).astype(np.uint8), angles.ravel(), offsets.ravel()


def test_select_by_pixels_disables_only_augmentations_that_change_a_target():
    images, angles, offsets = draw_lines()
    noise = np.random.default_rng(1).normal(size=(len(angles), 3))

    def list_disabled(targets):
        samples = make_samples(from_arrays(images, targets, task="regression"))
        enabled = select_by_pixels(
            samples, ImageResizer(16, 16), AugmentConfig(), ["flip", "shift"]
        )
        return [name for name in enabled if not enabled[name]]

    assert list_disabled(angles) == ["flip"]
    assert list_disabled(offsets) == ["flip", "shift"]
    assert list_disabled(np.column_stack([np.abs(angles), noise, angles])) == ["flip"]
    assert list_disabled(np.abs(angles)) == list_disabled(noise) == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, ("flip", "shift")), ({"augment.flip": True}, ("shift",)), ({"recipe": "paper"}, ())],
)
def test_network_without_teacher_checks_only_unset_keys(settings, expected):
    learner, stored_config = build_learner(get_config("custom", CNN | settings), "regression")
    assert (
        learner.checked_augmentations
        == build_learner(stored_config, "regression")[0].checked_augmentations
        == expected
    )


def test_network_on_resume_uses_stored_selection(tmp_path, monkeypatch):
    images, angles, _ = draw_lines()
    config, data = get_config("custom", CNN | {"train.steps": 2}), from_arrays(images, angles)
    learner, samples = build_learner(config, "regression")[0], make_samples(data)
    first = learner.create_job(network.TrainingPhase(learner, samples))
    checkpoints = RunDirectory(tmp_path).checkpoints
    checkpoints.save_object(tmp_path / "model", first.model)
    restored = checkpoints.load_object(tmp_path / "model")
    assert restored.get_summary() == {"views": {"flip": False, "shift": True}}
    checkpoint = Checkpoint(step=1, model=restored, state=flatten_train_state(first.state))
    monkeypatch.delattr(network, "select_by_pixels")
    resumed = learner.create_job(network.TrainingPhase(learner, samples, checkpoint=checkpoint))
    expected = dataclasses.replace(learner.augment_config, flip=False)
    assert resumed.step_config.augment_config == first.step_config.augment_config == expected


def test_network_on_volumes_disables_flips_only_for_a_signed_target():
    rng, positions = np.random.default_rng(0), np.indices((12, 12, 12))
    centers, radii = rng.uniform(3, 8, (40, 3, 1, 1, 1)), rng.uniform(1.5, 3, (40, 1, 1, 1))
    volumes = 200 * np.exp(-((positions - centers) ** 2).sum(1) / radii**2)
    volumes = volumes[..., None].astype(np.uint8)
    config = get_config("custom", {"model.image_size": 12, "model.weights": "none"})
    learner, _ = build_learner(config, "regression", "volume")
    assert learner.checked_augmentations == ("flip",)
    for index, targets in enumerate([radii, *centers.swapaxes(0, 1)]):
        samples = make_samples(from_arrays(volumes, targets.ravel()))
        enabled = select_by_pixels(samples, learner.resizer, learner.augment_config, ["flip"])
        assert enabled == {"flip": index == 0}

    ramp = np.broadcast_to(1 + positions.sum(0)[..., None], (16, 12, 12, 12, 1)).astype(np.uint8)
    for flip in (True, False):
        augmented = views.augment_batch(
            AugmentConfig(flip=flip), VolumeSpec(), "weak", jax.random.key(0), ramp
        )
        assert np.all(augmented[:, 7, 7, 7] == augmented[:, 4, 4, 4] + 9) != flip


def test_select_by_probe_with_uninformative_second_image_keeps_shift(tmp_path):
    rng = np.random.default_rng(0)
    brightness = rng.uniform(50, 200, 50)
    noise = rng.uniform(-20, 20, (2, 50, 18, 18, 3))
    front = (brightness[:, None, None, None] + noise[0]).astype(np.uint8)
    side = (rng.uniform(50, 200, (50, 1, 1, 3)) + noise[1]).astype(np.uint8)
    samples = make_samples(from_arrays({"front": front, "side": side}, brightness))
    config = get_config(
        "custom", {"recipe": "quick", "model.backbone": unpack_tiny_model(tmp_path)}
    )
    probe, _ = build_learner(config, "regression")
    assert select_by_probe(samples, probe, AugmentConfig(), ["shift"]) == {"shift": True}


def test_select_by_pixels_for_centered_patterns_keeps_shift():
    rng = np.random.default_rng(0)
    patterns = np.kron(rng.integers(0, 200, (3, 4, 4, 1)), np.ones((1, 4, 4, 3)))
    patterns += patterns[:, ::-1, ::-1]  # Point symmetry fixes the centroid.
    classes = np.arange(60) % 3
    images = 0.5 * patterns[classes] + rng.uniform(0, 50, (60, 16, 16, 3))
    images *= rng.uniform(0.3, 1, (60, 1, 1, 1))
    samples = make_samples(from_arrays(images.astype(np.uint8), np.eye(3)[classes]))
    assert select_by_pixels(samples, ImageResizer(16, 16), AugmentConfig(), ["shift"]) == {
        "shift": True
    }
