"""3x3 convolutions by Winograd's minimal filtering algorithm.

An output tile of `t x t` takes `(t + 2)^2` multiplications per pair of channels instead of `9 t^2`.
The transforms amplify rounding errors, so use float32 and not bfloat16.

Reference: Lavin and Gray, "Fast algorithms for convolutional neural networks", CVPR 2016.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

_Residuals = tuple[Array, Array]

KERNEL_TRANSFORM_COST = 45  # In units of the time that the products of one tile take.

# By tile size: the 1D input, kernel and output transforms (`B^T`, `G` and `A^T` in the paper).
_TRANSFORMS = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}


def select_tile_size(x: Array) -> int | None:
    """Returns the tile size with the lowest cost, or None if direct convolution is cheaper."""
    batch_size, height, width, _ = x.shape
    costs: dict[int | None, int] = {None: 9 * batch_size * height * width}
    for tile_size in _TRANSFORMS:
        tile_count = batch_size * math.ceil(height / tile_size) * math.ceil(width / tile_size)
        costs[tile_size] = (tile_size + 2) ** 2 * (tile_count + KERNEL_TRANSFORM_COST)
    return min(costs, key=costs.__getitem__)


def _make_2d_transforms(tile_size: int) -> list[np.ndarray]:
    return [np.kron(m, m).astype(np.float32) for m in map(np.array, _TRANSFORMS[tile_size])]


def _apply_transform(matrix: np.ndarray, x: Array) -> Array:
    """Maps `[positions, ..., channels]` to `[len(matrix), rows, channels]`."""
    # Without the barriers, XLA fuses the product with adjacent ops and runs it as a scalar loop.
    flat = optimization_barrier(matrix @ optimization_barrier(x).reshape(matrix.shape[1], -1))
    return flat.reshape(len(matrix), -1, x.shape[-1])


def _extract_tiles(x: Array, tile_size: int, border: int) -> Array:
    """Returns `[(tile_size + 2 border)^2, batch, tile_rows, tile_columns, channels]`.

    With a `border` of 1, a tile is one block of the padded input, and two rows and columns of the
    next blocks. XLA compiles this five times faster than a stack of one slice for each position.
    """
    row_count, column_count = (math.ceil(length / tile_size) + border for length in x.shape[1:3])
    bottom, right = row_count * tile_size - x.shape[1], column_count * tile_size - x.shape[2]
    x = jnp.pad(x, [(0, 0), (border, bottom - border), (border, right - border), (0, 0)])
    tiles = x.reshape(len(x), row_count, tile_size, column_count, tile_size, -1)
    tiles = tiles.transpose(2, 4, 0, 1, 3, 5)
    if border:
        tiles = optimization_barrier(tiles.reshape(-1)).reshape(tiles.shape)
        tiles = jnp.concatenate([tiles[:, :, :, :, :-1], tiles[:, :2, :, :, 1:]], axis=1)
        tiles = jnp.concatenate([tiles[:, :, :, :-1], tiles[:2, :, :, 1:]], axis=0)
    return tiles.reshape(-1, *tiles.shape[2:])


def _merge_tiles(tiles: Array, tile_size: int, shape: tuple[int, ...]) -> Array:
    """Assembles tiles into an array with the batch size, height and width of `shape`."""
    batch_size, height, width, _ = shape
    row_count, column_count = math.ceil(height / tile_size), math.ceil(width / tile_size)
    grid = tiles.reshape(tile_size, tile_size, batch_size, row_count, column_count, -1)
    grid = grid.transpose(2, 3, 0, 4, 1, 5)
    grid = grid.reshape(batch_size, row_count * tile_size, column_count * tile_size, -1)
    return optimization_barrier(grid[:, :height, :width])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: Array, kernel: Array, tile_size: int) -> Array:
    """Convolves with stride 1 and padding 1, as `A^T [(G kernel G^T) * (B^T x B)] A` per tile.

    Args:
      x: `[batch, height, width, in_channels]`.
      kernel: `[3, 3, in_channels, out_channels]`.
      tile_size: 2 or 4; see `select_tile_size`.

    Returns:
      `[batch, height, width, out_channels]`.
    """
    return _convolve_forward(x, kernel, tile_size)[0]


def _convolve_forward(x: Array, kernel: Array, tile_size: int) -> tuple[Array, _Residuals]:
    input_transform, kernel_transform, output_transform = _make_2d_transforms(tile_size)
    x_tiles = _apply_transform(input_transform, _extract_tiles(x, tile_size, border=1))
    products = x_tiles @ _apply_transform(kernel_transform, kernel)
    y = _merge_tiles(_apply_transform(output_transform, products), tile_size, x.shape)
    return y, (x_tiles, kernel)


def _convolve_backward(tile_size: int, residuals: _Residuals, g: Array) -> tuple[Array, Array]:
    x_tiles, kernel = residuals
    input_transform, kernel_transform, output_transform = _make_2d_transforms(tile_size)
    flipped_kernel = _apply_transform(kernel_transform[:, ::-1], kernel)
    g_tiles = _apply_transform(input_transform, _extract_tiles(g, tile_size, border=1))
    products = jnp.einsum("pro,pio->pri", g_tiles, flipped_kernel)
    dx = _merge_tiles(_apply_transform(output_transform, products), tile_size, g.shape)
    dproducts = _apply_transform(output_transform.T, _extract_tiles(g, tile_size, border=0))
    dkernel = _apply_transform(kernel_transform.T, jnp.einsum("pri,pro->pio", x_tiles, dproducts))
    return dx, dkernel.reshape(kernel.shape)


convolve.defvjp(_convolve_forward, _convolve_backward)
