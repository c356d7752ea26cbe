"""Trains, stores, resumes and reuses a tiny ViT with adapters."""

import dataclasses

import numpy as np
import pytest

from rankmatch_jax import from_arrays
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.learners.network import NetworkLearner
from rankmatch_jax.methods.supervised import Supervised
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.featurizers import ImageResizer
from rankmatch_jax.networks import lora, registry
from rankmatch_jax.storage.objects import ObjectStore
from rankmatch_jax.training.batching import raise_error
from rankmatch_jax.training.config import AugmentConfig, TrainConfig
from rankmatch_jax.utils import files
from tests.helpers import make_samples, unpack_tiny_model
from tests.training.recorders import MemoryRecorder


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """Returns a learner, its samples, and its checkpoints at steps 2 and 4."""
    backbone = registry.find_backbone(unpack_tiny_model(tmp_path_factory.mktemp("models")))
    size, rng = backbone.image_size, np.random.default_rng(0)
    images = rng.integers(0, 256, (12, size, size, 3), np.uint8)
    samples = make_samples(from_arrays(images, rng.normal(size=(12, 1))))
    learner = NetworkLearner(
        method=Supervised(),
        backbone=backbone.replace_fields(frozen_layer_count=2),
        train_config=TrainConfig(
            steps=4, batch_size=4, learning_rate=0.05, schedule="constant", checkpoint_every=2
        ),
        augment_config=AugmentConfig(enabled=False),
        resizer=ImageResizer(size=size, decode_size=size),
        lora_rank=2,
    )
    recorder = MemoryRecorder()
    NetworkLearner.fit_batched({0: FitRequest(learner, samples, recorder)}, raise_error)
    return learner, samples, recorder.checkpoints


def test_checkpoint_holds_only_head_and_adapters_of_unfrozen_blocks(trained_run, tmp_path):
    learner, _, checkpoints = trained_run
    model, state = checkpoints[-1].model, checkpoints[-1].state
    encoder = FrozenBackbone(learner.backbone, learner.resizer.size).get_encoder(ImageSpec())
    ObjectStore(tmp_path).save_object(tmp_path / "model", (model, encoder))
    assert len(list(tmp_path.glob("encoder-*"))) == 1
    paths = [*files.read_arrays(tmp_path / "model.safetensors"), *state]
    backbone_paths = [path for path in paths if "backbone/" in path]
    assert backbone_paths and all("/layer2/" in p and "/lora_" in p for p in backbone_paths)
    assert all(x.any() for x in lora.select_adapters(model.variables).values())


def test_fit_resumed_from_stored_checkpoint_equals_uninterrupted_run(trained_run, tmp_path):
    learner, samples, checkpoints = trained_run
    ObjectStore(tmp_path).save_object(tmp_path / "model", checkpoints[0].model)
    stored = checkpoints[0]._replace(model=ObjectStore(tmp_path).load_object(tmp_path / "model"))
    request = FitRequest(learner, samples, MemoryRecorder(stored))
    model = NetworkLearner.fit_batched({0: request}, raise_error)[0]
    assert model.weights.file.parent == tmp_path
    np.testing.assert_equal(model.variables, checkpoints[-1].model.variables)


@pytest.mark.parametrize("rank", [2, 3, 0])
def test_initialize_model_from_lora_run_starts_at_its_predictions(trained_run, tmp_path, rank):
    learner, samples, checkpoints = trained_run
    source = checkpoints[-1].model
    learner = dataclasses.replace(learner, lora_rank=rank, load_initial_model=lambda: source)
    ObjectStore(tmp_path).save_object(tmp_path / "model", learner.initialize_model(samples))
    model = ObjectStore(tmp_path).load_object(tmp_path / "model")
    expected = predict_dataset(source, samples.inputs)
    np.testing.assert_allclose(predict_dataset(model, samples.inputs), expected, atol=1e-5)
    assert (tmp_path / f"encoder-{source.weights.name}.safetensors").exists() == (rank == 2)
