"""Geometric operations as `[2, 3]` affine matrices from output to input (x, y) coordinates.

`size` is an image's `(height, width)`. `warp` applies the matrices.
"""

import jax.numpy as jnp
from jax import Array

Scalar = float | Array
Size = tuple[int, ...]

GREY = 127


def identity() -> Array:
    """Returns the identity transform."""
    return jnp.eye(2, 3)


def rotate(size: Size, degrees: Scalar) -> Array:
    """Returns a counterclockwise rotation about the image center."""
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    y, x = size[0] / 2, size[1] / 2
    return jnp.array([[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y]])


def shear_x(size: Size, amount: Scalar) -> Array:
    """Returns the shear `x -> x + amount * y`."""
    return identity().at[0, 1].set(amount)


def shear_y(size: Size, amount: Scalar) -> Array:
    """Returns the shear `y -> y + amount * x`."""
    return identity().at[1, 0].set(amount)


def translate_x(size: Size, fraction: Scalar) -> Array:
    """Returns a translation by `fraction` of the width."""
    return identity().at[0, 2].set(fraction * size[1])


def translate_y(size: Size, fraction: Scalar) -> Array:
    """Returns a translation by `fraction` of the height."""
    return identity().at[1, 2].set(fraction * size[0])


def _reflect_index(index: Array, length: int) -> Array:
    return length - 1 - jnp.abs(length - 1 - jnp.abs(index))


def warp(
    image: Array,
    matrices: Array,
    flip: bool | Array = False,
    shift: tuple[int, int] | Array = (0, 0),
    hole: tuple[int, int, int, int] | Array = (0, 0, 0, 0),
) -> Array:
    """Applies a flip, a shift, affine transforms and Cutout in a single gather.

    The result equals that of applying them in this order with nearest-neighbor sampling.

    Args:
      image: `[height, width, channels]`.
      matrices: Affine transforms in the order of application, `[transforms, 2, 3]`.
      flip: Whether to flip horizontally.
      shift: The (y, x) offset of a crop from the reflect-padded image.
      hole: The Cutout box as (top, left, bottom, right), excluding bottom and right.

    Returns:
      `[height, width, channels]`, with `GREY` in the box and in pixels from outside the image.
    """
    height, width, channels = image.shape
    y, x = jnp.arange(height)[:, None], jnp.arange(width)[None]
    is_visible = (y < hole[0]) | (x < hole[1]) | (y >= hole[2]) | (x >= hole[3])
    for matrix in matrices[::-1]:
        x, y = (
            jnp.floor(row[0] * (x + 0.5) + row[1] * (y + 0.5) + row[2]).astype(jnp.int32)
            for row in matrix
        )
        is_visible &= (x >= 0) & (x < width) & (y >= 0) & (y < height)
    y, x = _reflect_index(y + shift[0], height), _reflect_index(x + shift[1], width)
    index = jnp.where(is_visible, y * width + jnp.where(flip, width - 1 - x, x), 0)
    pixels = image.reshape(-1, channels).at[index].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(is_visible[..., None], pixels, GREY)
