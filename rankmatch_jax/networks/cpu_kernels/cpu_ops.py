"""Matrix products, convolutions and pooling in the forms that XLA runs fastest on a CPU.

Convolutions use im2col: they extract input patches and multiply them by the flattened kernel.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.networks.cpu_kernels import winograd

PATCH_CHUNK_SIZE = 2**21  # The maximum number of patch values per chunk, to fit the CPU cache.
LARGE_KERNEL_SIZE = 2**19  # Re-reading a kernel this large for each chunk costs more than it saves.

export_mode = contextvars.ContextVar("export_mode", default=False)


@contextlib.contextmanager
def use_standard_ops() -> Iterator[None]:
    """Makes networks traced in this context use float32 and standard JAX ops, for export."""
    token = export_mode.set(True)
    try:
        yield
    finally:
        export_mode.reset(token)


def is_cpu_backend() -> bool:
    """Returns whether networks should use the kernels of this module."""
    return jax.default_backend() == "cpu" and not export_mode.get()


@functools.cache
def has_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 instructions."""
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()


def _copy_without_upcast(copy_fn: Callable[[Array], Array], x: Array) -> Array:
    """Applies `copy_fn`, which only rearranges values, without XLA's upcast of bfloat16."""
    if x.dtype != jnp.bfloat16:
        return copy_fn(x)
    bits = jax.lax.optimization_barrier(jax.lax.bitcast_convert_type(x, jnp.uint16))
    return jax.lax.bitcast_convert_type(copy_fn(bits), jnp.bfloat16)


def _materialize_transpose(x: Array) -> Array:
    """Returns a transposed copy. Flattening prevents XLA from only changing the layout."""
    flat = _copy_without_upcast(lambda x: x.T.reshape(-1), x)
    return jax.lax.optimization_barrier(flat).reshape(x.shape[::-1])


def _dot_float32(a: Array, b: Array) -> Array:
    # The barrier prevents XLA from fusing a transpose into the product: only the row-major
    # layout uses the CPU's bfloat16 instructions.
    return jnp.dot(*jax.lax.optimization_barrier((a, b)), preferred_element_type=jnp.float32)


def _compute_kernel_gradient(x: Array, g: Array) -> Array:
    """Computes `x.T @ g`, transposing the operand with fewer columns."""
    if x.shape[1] <= g.shape[1]:
        return _dot_float32(_materialize_transpose(x), g)
    return jax.lax.optimization_barrier(_dot_float32(_materialize_transpose(g), x)).T


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, dtype: Any) -> Array:
    """Multiplies matrices in `dtype`, accumulating in float32 in both passes."""
    return _dot_float32(x.astype(dtype), kernel.astype(dtype))


def _matmul_backward(dtype: Any, residuals: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    dx = _dot_float32(g.astype(dtype), _materialize_transpose(kernel.astype(dtype)))
    dkernel = _compute_kernel_gradient(x.astype(dtype), g.astype(dtype))
    return dx.astype(x.dtype), dkernel.astype(kernel.dtype)


_matmul.defvjp(lambda x, kernel, dtype: (_matmul(x, kernel, dtype), (x, kernel)), _matmul_backward)


def _flatten_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def apply_dense(x: Array, kernel: Array, dtype: Any) -> Array:
    """Computes `x @ kernel`, accumulating in float32 in the forward and backward passes.

    Args:
      x: `[..., in_features]`.
      kernel: `[in_features, out_features]`.
      dtype: The dtype of the operands.

    Returns:
      A float32 array, `[..., out_features]`.
    """
    return _matmul(_flatten_rows(x), kernel, dtype).reshape(*x.shape[:-1], -1)


def _stack_taps(x: Array, kernel_size: int, strides: tuple[int, ...]) -> Array:
    """Returns the input patch of each output position, concatenated along the channel axis."""
    spatial_shape, padding = x.shape[1:-1], (kernel_size // 2, kernel_size // 2)
    x = jnp.pad(x, [(0, 0), *[padding] * len(spatial_shape), (0, 0)])
    taps = []
    for starts in itertools.product(range(kernel_size), repeat=len(spatial_shape)):
        spans = zip(starts, spatial_shape, strides, strict=True)
        taps.append(x[:, *(slice(start, start + length, step) for start, length, step in spans)])
    return jnp.concatenate(taps, -1)


def _extract_patches(x: Array, kernel_size: int, strides: tuple[int, ...]) -> Array:
    return _copy_without_upcast(lambda x: _stack_taps(x, kernel_size, strides), x)


def _get_chunk_size(x: Array, kernel: Array, strides: tuple[int, ...]) -> int:
    """Returns the largest divisor of the batch size whose patches fit `PATCH_CHUNK_SIZE`."""
    if kernel.size >= LARGE_KERNEL_SIZE:
        return len(x)
    values_per_sample = max(x[0].size * len(kernel) ** 2 // (strides[0] * strides[1]), 1)
    limit = min(PATCH_CHUNK_SIZE // values_per_sample, len(x))
    return max((size for size in range(1, limit + 1) if len(x) % size == 0), default=1)


def _split_batch(x: Array, chunk_size: int) -> Array:
    return x.reshape(-1, chunk_size, *x.shape[1:])


def _convolve_by_patches(x: Array, kernel: Array, strides: tuple[int, ...]) -> Array:
    def convolve_chunk(chunk: Array) -> Array:
        patches = _extract_patches(chunk, len(kernel), strides)
        y = _dot_float32(_flatten_rows(patches), _flatten_rows(kernel))
        return y.reshape(*patches.shape[:-1], -1)

    chunk_size = _get_chunk_size(x, kernel, strides)
    if chunk_size == len(x):
        return convolve_chunk(x)
    y = jax.lax.map(convolve_chunk, _split_batch(x, chunk_size))
    return y.reshape(-1, *y.shape[2:])


def convolve_standard(x: Array, kernel: Array, strides: tuple[int, ...]) -> Array:
    """Convolves with XLA's implementation, padded by `kernel_size // 2`.

    Args:
      x: `[batch, *spatial_shape, in_channels]`.
      kernel: `[kernel_size, ..., kernel_size, in_channels, out_channels]`, in the dtype of `x`.
      strides: The stride on each spatial axis.

    Returns:
      `[batch, *ceil(spatial_shape / strides), out_channels]`.
    """
    axes = "XYZ"[: x.ndim - 2]
    padding = [(len(kernel) // 2, len(kernel) // 2)] * len(axes)
    layout = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_2d(x: Array, kernel: Array, strides: tuple[int, ...], dtype: Any) -> Array:
    if kernel.shape[-2] < 16 or (dtype == jnp.float32 and kernel.shape[-2] == 128):
        return convolve_standard(x, kernel.astype(x.dtype), strides)
    return _convolve_by_patches(x.astype(dtype), kernel.astype(dtype), strides)


def _convolve_2d_backward(
    strides: tuple[int, ...], dtype: Any, residuals: tuple[Array, Array], g: Array
) -> tuple[Array, Array]:
    """Returns the gradients of `x` and `kernel`, accumulating the latter over batch chunks."""
    x, kernel = residuals
    kernel_size, cast_kernel, g = len(kernel), kernel.astype(dtype), g.astype(dtype)

    def accumulate_gradient(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        x_chunk, g_chunk = chunk
        patches = _flatten_rows(_extract_patches(x_chunk, kernel_size, strides))
        return total + _dot_float32(_materialize_transpose(_flatten_rows(g_chunk)), patches), None

    chunk_size = _get_chunk_size(x, kernel, strides)
    dkernel = jnp.zeros((g.shape[-1], kernel.size // g.shape[-1]))
    if chunk_size == len(x):
        dkernel, _ = accumulate_gradient(dkernel, (x.astype(dtype), g))
    else:
        chunks = _split_batch(x.astype(dtype), chunk_size), _split_batch(g, chunk_size)
        dkernel, _ = jax.lax.scan(accumulate_gradient, dkernel, chunks)
    if strides == (1, 1):
        flipped_kernel = _copy_without_upcast(lambda k: k[::-1, ::-1].swapaxes(2, 3), cast_kernel)
        dx = _convolve_by_patches(g, flipped_kernel, strides)
    else:
        transpose_taps = jax.linear_transpose(lambda x: _stack_taps(x, kernel_size, strides), x)
        dtaps = _dot_float32(_flatten_rows(g), _materialize_transpose(_flatten_rows(cast_kernel)))
        (dx,) = transpose_taps(dtaps.reshape(*g.shape[:-1], -1))
    return dx, jax.lax.optimization_barrier(dkernel).T.reshape(kernel.shape)


_convolve_2d.defvjp(
    lambda x, kernel, strides, dtype: (_convolve_2d(x, kernel, strides, dtype), (x, kernel)),
    _convolve_2d_backward,
)


def convolve(x: Array, kernel: Array, strides: tuple[int, ...], dtype: Any) -> Array:
    """Convolves with the fastest implementation for these shapes, accumulating in float32.

    Args:
      x: float32 inputs, `[batch, *spatial_shape, in_channels]`, with 2 or 3 spatial axes.
      kernel: `[kernel_size, ..., kernel_size, in_channels, out_channels]`, of odd `kernel_size`.
      strides: The stride on each spatial axis. The padding is `kernel_size // 2`.
      dtype: The dtype of the operands of matrix products.

    Returns:
      A float32 array, `[batch, *ceil(spatial_shape / strides), out_channels]`.
    """
    kernel_size, in_channels, is_volume = len(kernel), kernel.shape[-2], x.ndim == 5
    # XLA falls back to scalar loops if the output is smaller than the kernel.
    is_small = all(n < kernel_size * step for n, step in zip(x.shape[1:-1], strides, strict=True))
    # The gradients of its strided 3D convolution are 8 to 20 times slower than those of a product.
    is_strided_volume = is_volume and min(strides) > 1 and in_channels >= 16
    if kernel_size == 1 or is_strided_volume or (is_small and (is_volume or in_channels < 16)):
        return apply_dense(_stack_taps(x, kernel_size, strides), _flatten_rows(kernel), dtype)
    if is_volume:
        return convolve_standard(x, kernel, strides)
    if (kernel_size, strides, dtype) == (3, (1, 1), jnp.float32) and in_channels >= 64:
        tile_size = winograd.select_tile_size(x)
        if tile_size:
            return winograd.convolve(x, kernel, tile_size)
    return _convolve_2d(x, kernel, strides, dtype)


def _move_blocks_to_channels(x: Array) -> Array:
    """Maps `[batch, 2x, 2y, 2z, channels]` to `[batch, x, y, z, 8 * channels]`."""
    half_shape = [length // 2 for length in x.shape[1:-1]]
    x = x.reshape(len(x), *(n for length in half_shape for n in (length, 2)), -1)
    return x.transpose(0, 1, 3, 5, 2, 4, 6, 7).reshape(len(x), *half_shape, -1)


def downsample_volumes(x: Array, kernel: Array) -> Array:
    """Convolves with kernel size 4, stride 2 and "SAME" padding, as one matrix product.

    Args:
      x: `[batch, x, y, z, in_channels]`.
      kernel: `[4, 4, 4, in_channels, out_channels]`.

    Returns:
      A float32 array, `[batch, *ceil(spatial_shape / 2), out_channels]`.
    """
    padding = [(1, 1 + length % 2) for length in x.shape[1:-1]]
    blocks = _move_blocks_to_channels(jnp.pad(x, [(0, 0), *padding, (0, 0)]))
    tap_slices = itertools.product((slice(None, -1), slice(1, None)), repeat=3)
    patches = jnp.concatenate([blocks[:, *slices] for slices in tap_slices], -1)
    block_kernel = _move_blocks_to_channels(kernel.reshape(1, 4, 4, 4, -1))
    return apply_dense(patches, block_kernel.reshape(-1, kernel.shape[-1]), jnp.float32)


def max_pool(x: Array) -> Array:
    """Applies max pooling with window 3, stride 2 and padding 1 to non-negative `x`."""
    for axis in range(1, x.ndim - 1):
        size = x.shape[axis]
        x = jnp.pad(x, [(1, 1) if other == axis else (0, 0) for other in range(x.ndim)])
        shifted = (jax.lax.slice_in_dim(x, start, start + size, 2, axis) for start in range(3))
        x = functools.reduce(jnp.maximum, shifted)
    return x
