import dataclasses

import jax
import numpy as np
import pytest

from rankmatch_jax import UserError
from rankmatch_jax.config import loading
from rankmatch_jax.networks import lora, registry, rematerialization
from rankmatch_jax.networks.head import BackboneWithHead, flatten_variables
from tests.helpers import build_learner, unpack_tiny_model


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    path = unpack_tiny_model(tmp_path_factory.mktemp("models"), "dinov2")
    return registry.find_backbone(path).replace_fields(precision="float32")


def make_network(backbone, network_count=1, dropout=0.0):
    """Returns a network, its head and nonzero adapters, its frozen weights, and a batch."""
    rng, shape = np.random.default_rng(0), (backbone.image_size, backbone.image_size, 3)
    module = backbone.replace_fields(dropout=dropout).module
    network = BackboneWithHead(module, 3, network_count=network_count, dropout=dropout)
    weights = flatten_variables({"backbone": backbone.load_pretrained_variables(shape)})
    adapters = [lora.initialize_adapters(weights, 2, 0, (index,)) for index in range(network_count)]
    variables = network.initialize_variables(shape, 0, None, {}, adapters)
    variables = {path: np.float32(rng.normal(x, 0.1)) for path, x in variables.items()}
    return network, variables, weights, np.float32(rng.uniform(0, 255, (2, *shape)))


def test_initialize_adapters_covers_six_layers_of_each_unfrozen_block():
    module = registry.BACKBONES["siglip2_base"].module
    weights = flatten_variables({"backbone": registry.infer_shapes(module, (224, 224, 3))[1]})
    adapters = lora.initialize_adapters(weights, rank=16, frozen_layer_count=11, seed=(0,))
    assert adapters.keys() == {
        f"backbone/params/layer{index}/{name}/lora_{factor}"
        for index in (11, 12)
        for name in ("query", "key", "value", "out", "mlp/fc1", "mlp/fc2")
        for factor in "ab"
    }
    a, b = (adapters[f"backbone/params/layer12/mlp/fc2/lora_{factor}"] for factor in "ab")
    assert (a.shape, b.shape) == ((3072, 16), (16, 768))
    assert a.var() == pytest.approx(1 / 3072, rel=0.05) and not b.any()


def test_merge_adapters_for_two_networks_preserves_outputs(backbone):
    network, variables, weights, x = make_network(backbone, network_count=2)
    predict = jax.jit(lambda *v: network.apply(*v, x, jax.random.key(0), False)[0].features)
    merged, frozen = lora.merge_adapters(variables, weights)
    assert not lora.select_adapters(merged) and not merged.keys() & frozen.keys()
    expected = predict(variables, weights)
    np.testing.assert_allclose(predict(merged, frozen), expected, atol=1e-4)
    assert np.abs(expected[0] - expected[1]).max() > 0.01


def test_gradient_with_rematerialization_is_unchanged(backbone, monkeypatch):
    network, variables, weights, x = make_network(backbone, dropout=0.1)

    def compute_gradient():
        def compute_loss(variables, key):
            return (network.apply(variables, weights, x, key, True)[0].values ** 2).sum()

        traced = jax.jit(jax.grad(compute_loss)).trace(variables, jax.random.key(0))
        return traced.lower().compile()(variables, jax.random.key(0)), str(traced.jaxpr)

    expected, plain_program = compute_gradient()
    monkeypatch.setattr(rematerialization, "get_memory_limit", lambda: 0)
    actual, program = compute_gradient()
    assert "prevent_cse" in program and "prevent_cse" not in plain_program
    for path, gradient in expected.items():
        assert np.abs(gradient).max() > 0
        np.testing.assert_allclose(actual[path], gradient, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "model.backbone=resnet18 is a ResNet"),
        ({"model.backbone": "dinov2_small", "model.weights": "none"}, "initialized randomly"),
    ],
)
def test_build_learner_with_lora_and_no_pretrained_vit_raises(settings, message):
    with pytest.raises(UserError, match=f"model.lora_rank=4 .*{message}"):
        build_learner({"model.lora_rank": 4, **settings})


def test_large_recipe_without_lora_fine_tunes_and_stored_run_keeps_its_settings():
    learner, config = build_learner({"recipe": "large", "model.lora_rank": 0})
    expected = learner.student.train_config
    assert (expected.learning_rate, expected.layer_decay) == (3e-5, 0.8)
    del config["model.lora_rank"], config["train.layer_decay"]
    student = build_learner(loading.parse_stored_settings(config))[0].student
    assert student.lora_rank == 0
    assert student.train_config == dataclasses.replace(expected, layer_decay=1.0)
