import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rankmatch_jax.networks.cpu_kernels import cpu_ops, winograd
from rankmatch_jax.networks.layers import Conv
from rankmatch_jax.networks.small import CNN


def sample_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_same_values_and_gradients(optimized, reference, *arguments, tolerance=1e-4):
    def compute_value_and_gradients(function, *arguments):
        y, backward = jax.vjp(function, *arguments)
        return y, backward(sample_normal(*y.shape))

    with jax.default_matmul_precision("highest"):
        jitted = jax.jit(compute_value_and_gradients, static_argnums=0)
        results = (jax.tree.leaves(jitted(f, *arguments)) for f in (optimized, reference))
        for actual, expected in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape", "kernel_size", "stride"),
    [
        ((6, 40, 41, 3), 3, 1),
        ((5, 9, 8, 4), 3, 2),
        ((6, 9, 8, 16), 3, 1),
        ((6, 9, 8, 16), 3, 2),
        ((6, 9, 8, 64), 3, 1),
        ((3, 2, 2, 16), 3, 2),
        ((2, 15, 16, 3), 7, 2),
        ((3, 1, 1, 4), 3, 1),
        ((3, 4, 5, 4), 3, 2),
        ((2, 2, 2, 2, 3), 3, 1),
        ((3, 7, 8, 4), 1, 2),
        ((2, 5, 6, 7, 2), 1, 2),
        ((2, 5, 6, 7, 2), 3, 1),
        ((2, 7, 6, 7, 16), 3, 2),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_conv_values_and_gradients_match_xla(shape, kernel_size, stride, dtype, monkeypatch):
    reference = nn.Conv(
        5, (kernel_size,) * (len(shape) - 2), stride, padding=kernel_size // 2, use_bias=False
    )
    variables = {"params": {"kernel": sample_normal(*reference.kernel_size, shape[-1], 5)}}
    monkeypatch.setattr(cpu_ops, "PATCH_CHUNK_SIZE", 20_000)
    optimized = Conv(5, kernel_size, (stride,) * (len(shape) - 2), jnp.dtype(dtype))
    tolerance = {"float32": 1e-4, "bfloat16": 2e-2}[dtype]
    assert_same_values_and_gradients(
        optimized.apply, reference.apply, variables, sample_normal(*shape), tolerance=tolerance
    )


@pytest.mark.parametrize("shape", [(2, 8, 6, 4, 1), (2, 9, 5, 1, 2)])
def test_cnn_values_and_gradients_on_volumes_match_xla(shape):
    volumes = 127.5 + 50 * sample_normal(*shape)

    def apply_standard(variables, volumes):
        with cpu_ops.use_standard_ops():
            return CNN().apply(variables, volumes)

    variables = jax.jit(CNN().init)(jax.random.key(0), volumes)
    assert "conv_general" not in str(jax.make_jaxpr(CNN().apply)(variables, volumes))
    assert "conv_general" in str(jax.make_jaxpr(apply_standard)(variables, volumes))
    assert_same_values_and_gradients(CNN().apply, apply_standard, variables, volumes)


@pytest.mark.parametrize("tile_size", [2, 4])
@pytest.mark.parametrize("shape", [(3, 8, 8, 5), (2, 7, 10, 4), (4, 1, 2, 3)])
def test_winograd_values_and_gradients_match_xla(shape, tile_size):
    assert_same_values_and_gradients(
        lambda x, kernel: winograd.convolve(x, kernel, tile_size),
        lambda x, kernel: cpu_ops.convolve_standard(x, kernel, (1, 1)),
        sample_normal(*shape),
        sample_normal(3, 3, shape[-1], 6),
    )


def test_select_tile_size_increases_with_input_size():
    shapes = [(1, 7, 7, 512), (64, 2, 2, 512), (64, 14, 14, 128)]
    assert [winograd.select_tile_size(np.empty(shape)) for shape in shapes] == [None, 2, 4]


@pytest.mark.parametrize("shape", [(2, 8, 7, 3), (2, 1, 2, 3), (2, 5, 6, 7, 2)])
def test_max_pool_values_and_gradients_match_xla(shape):
    rank = len(shape) - 2
    assert_same_values_and_gradients(
        lambda x: cpu_ops.max_pool(nn.relu(x)),
        lambda x: nn.max_pool(nn.relu(x), (3,) * rank, (2,) * rank, ((1, 1),) * rank),
        sample_normal(*shape),
    )
