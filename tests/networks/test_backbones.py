import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from rankmatch_jax import UserError
from rankmatch_jax.networks import layers, registry, text, vit
from rankmatch_jax.networks.head import unflatten_variables
from rankmatch_jax.networks.pretrained import architectures, hub, weights
from tests.helpers import REFERENCES, require_pretrained, unpack_tiny_model


def assert_features_match(backbone, size, values):
    y, x, c = np.indices((size, size, 3))
    image = (127.5 + 127 * np.sin(x / 7 + c) * np.cos(y / 11 - c)).astype(np.uint8)
    module = backbone.replace_fields(precision="float32").module
    variables = backbone.load_pretrained_variables((size, size, 3))
    with jax.default_matmul_precision("highest"):
        features = jax.jit(module.apply)(
            unflatten_variables(variables), image[None].astype(np.float32)
        )[0]
    np.testing.assert_allclose(features[:: max(len(features) // 16, 1)], values, atol=1e-3)


@pytest.mark.parametrize("name", REFERENCES["features"])
def test_pretrained_features_match_pytorch(name):
    assert_features_match(require_pretrained(name), **REFERENCES["features"][name])


@pytest.mark.parametrize("name", REFERENCES["tiny"])
def test_local_model_directory_features_match_pytorch(tmp_path, name):
    backbone = registry.find_backbone(unpack_tiny_model(tmp_path, name))
    assert backbone.image_size == REFERENCES["tiny"][name]["size"]
    assert_features_match(backbone, **REFERENCES["tiny"][name])


def test_embed_labels_matches_pytorch():
    for name, values in REFERENCES["text"].items():
        vectors = text.embed_labels(require_pretrained(name).weights, ["fear", "joy"], 768)
        np.testing.assert_allclose(vectors[1, ::48], values, atol=1e-3)


@pytest.mark.parametrize("name", [n for n, b in registry.BACKBONES.items() if b.weights])
def test_registry_backbone_matches_pinned_model_config(name):
    # The large model's weights take 3.5 GB, so only its config is read and compared.
    is_large = name == "siglip2_large"
    require_pretrained("siglip2_base" if is_large else name)
    backbone = registry.find_backbone(name)
    source, _, revision = backbone.weights.partition("@")
    assert (is_large or source in REFERENCES["features"]) and len(revision) == 40
    assert architectures.build_pretrained_network(backbone.weights) == (
        backbone.module,
        backbone.image_size,
    )


def test_wrn_28_2_has_published_parameter_count():
    module = registry.find_backbone("wrn_28_2").module
    features, variables = registry.infer_shapes(module, (32, 32, 3))
    parameter_count = sum(x.size for x in jax.tree.leaves(variables["params"]))
    assert features.shape == (1, 128)
    assert parameter_count + 129 * 10 == 1_467_610  # With CIFAR-10's head.


def test_find_backbone_invalid_source_raises_user_error(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "convnext"}')
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    expected_messages = {
        tmp_path: "model_type 'convnext'",
        tmp_path / "run": "model.init",
        "a/b.pth": "pickle",
        "~/x.safetensors": "does not exist",
    }
    for source, message in expected_messages.items():
        with pytest.raises(UserError, match=message):
            registry.find_backbone(str(source))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "x.safetensors").touch()
    assert hub.resolve_revision("~/x.safetensors") == str(tmp_path / "x.safetensors")


@pytest.mark.parametrize(
    ("tokens", "train", "uses_cudnn"), [(65, False, True), (65, True, False), (64, True, True)]
)
def test_attention_odd_token_count_uses_cudnn_only_at_inference(
    monkeypatch, tokens, train, uses_cudnn
):
    calls = []
    monkeypatch.setattr("rankmatch_jax.networks.cpu_kernels.cpu_ops.is_cpu_backend", lambda: False)
    monkeypatch.setattr(layers, "has_fast_bfloat16_gpu", lambda: True)
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda q, k, v, **kw: calls.append(kw) or q
    )
    x = jnp.zeros((1, tokens, 16), jnp.bfloat16)
    assert vit.compute_attention(x, x, x, 2, train).shape == x.shape
    assert calls == ([{"implementation": "cudnn"}] if uses_cudnn else [])


def test_vit_with_dropout_depends_on_key(tmp_path):
    module = registry.find_backbone(unpack_tiny_model(tmp_path)).replace_fields(dropout=0.3).module
    x = jnp.ones((1, 18, 18, 3))
    variables = module.init(jax.random.key(0), x)
    a, b = (module.apply(variables, x, True, rngs={"dropout": jax.random.key(k)}) for k in (1, 2))
    assert not np.allclose(a, b, atol=1e-2)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "1 missing"),
        ({"conv1.weight": (8, 3, 7, 7), "extra.weight": (2,)}, "1 unexpected"),
        ({"conv1.weight": (9, 3, 7, 7)}, "1 with the wrong shape"),
    ],
)
def test_load_weights_mismatched_tensors_raise_user_error(tmp_path, tensors, message):
    file = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({k: np.zeros(shape) for k, shape in tensors.items()}, file)
    template = {"params": {"layer0": {"conv": {"kernel": np.zeros((7, 7, 3, 8))}}}}
    with pytest.raises(UserError, match=message):
        weights.load_pretrained_weights(str(file), template)


def test_load_weights_corrupt_file_raises_user_error(tmp_path):
    (tmp_path / "w.safetensors").write_text("not weights")
    with pytest.raises(UserError, match="not a readable"):
        weights.load_pretrained_weights(str(tmp_path / "w.safetensors"), {})


@pytest.mark.parametrize("width", [8, 64])
def test_dense_bfloat16_gradients_match_float32(width):
    x = jax.random.normal(jax.random.key(0), (5, 7, 32))
    variables = layers.Dense(width).init(jax.random.key(1), x)

    def compute_gradients(dtype):
        def compute_loss(variables, x):
            return jnp.sum(jnp.sin(layers.Dense(width, dtype).apply(variables, x).astype(float)))

        return jax.tree.leaves(jax.jit(jax.grad(compute_loss, (0, 1)))(variables, x))

    for actual, expected in zip(
        compute_gradients(jnp.bfloat16), compute_gradients(jnp.float32), strict=True
    ):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)
