"""Weak and strong augmentation of images, as in FixMatch (Sohn et al., 2020)."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.augment import color, geometry

# RandAugment's 14 operations as (function, minimum magnitude, maximum magnitude).
COLOR_OPERATIONS: dict[str, tuple[Callable[[Array, Array], Array], float, float]] = {
    "identity": (lambda image, _: image, 0, 0),
    "autocontrast": (lambda image, _: color.autocontrast(image), 0, 0),
    "equalize": (lambda image, _: color.equalize(image), 0, 0),
    "brightness": (color.brightness, 0.05, 0.95),
    "color": (color.saturation, 0.05, 0.95),
    "contrast": (color.contrast, 0.05, 0.95),
    "sharpness": (color.sharpness, 0.05, 0.95),
    "posterize": (color.posterize, 4, 9),
    "solarize": (color.solarize, 0, 256),
}
GEOMETRIC_OPERATIONS: dict[str, tuple[Callable[[geometry.Size, Array], Array], float, float]] = {
    "rotate": (geometry.rotate, -30, 30),
    "shear_x": (geometry.shear_x, -0.3, 0.3),
    "shear_y": (geometry.shear_y, -0.3, 0.3),
    "translate_x": (geometry.translate_x, -0.3, 0.3),
    "translate_y": (geometry.translate_y, -0.3, 0.3),
}
_OPERATIONS = [*COLOR_OPERATIONS.values(), *GEOMETRIC_OPERATIONS.values()]


def _sample_flip_and_shift(
    uniforms: Array, size: geometry.Size, flip: bool, shift: float
) -> tuple[Array, Array]:
    """Maps `[batch, 3]` uniform samples to flip flags, `[batch]`, and shifts, `[batch, 2]`."""
    max_shift = jnp.array([int(shift * length) for length in size])
    shifts = (uniforms[:, 1:] * (2 * max_shift + 1)).astype(jnp.int32) - max_shift
    return flip & (uniforms[:, 0] < 0.5), shifts


def _sample_cutout_boxes(uniforms: Array, size: geometry.Size) -> Array:
    """Maps `[batch, 3]` uniform samples to (top, left, bottom, right) boxes, `[batch, 4]`."""
    box_size = (uniforms[:, :1] * min(size) / 2).astype(jnp.int32)
    corner = (uniforms[:, 1:] * jnp.array(size)).astype(jnp.int32) - box_size // 2
    return jnp.concatenate([corner, corner + box_size], axis=-1)


def _make_affine_matrix(size: geometry.Size, operation: Array, magnitude: Array) -> Array:
    matrices = [build(size, magnitude) for build, _, _ in GEOMETRIC_OPERATIONS.values()]
    index = jnp.maximum(operation - len(COLOR_OPERATIONS) + 1, 0)
    return jnp.stack([geometry.identity(), *matrices])[index]


def _apply_color_operation(image: Array, operation: Array, magnitude: Array) -> Array:
    index = jnp.where(operation < len(COLOR_OPERATIONS), operation, 0)
    return jax.lax.switch(index, [f for f, _, _ in COLOR_OPERATIONS.values()], image, magnitude)


def _apply_color_operations(images: Array, operations: Array, magnitudes: Array) -> Array:
    # A vmapped switch runs every branch. That is faster on a GPU, but a loop is faster on a CPU.
    return jax.lax.platform_dependent(
        images,
        operations,
        magnitudes,
        cpu=lambda *batch: jax.lax.map(lambda row: _apply_color_operation(*row), batch),
        default=jax.vmap(_apply_color_operation),
    )


def weak(key: Array, images: Array, flip: bool = True, shift: float = 0.125) -> Array:
    """Applies a random horizontal flip and a random crop of the reflect-padded image.

    Args:
      key: A PRNG key.
      images: uint8 images, `[batch, height, width, 3]`.
      flip: Whether to flip each image horizontally with probability 0.5.
      shift: The maximum shift, as a fraction of the side length.

    Returns:
      uint8 images of the same shape.
    """
    uniforms = jax.random.uniform(key, (len(images), 3))
    flips, shifts = _sample_flip_and_shift(uniforms, images.shape[1:3], flip, shift)
    return jax.vmap(geometry.warp)(images, jnp.zeros((len(images), 0, 2, 3)), flips, shifts)


def strong(
    key: Array,
    images: Array,
    flip: bool = True,
    shift: float = 0.125,
    operations: int = 2,
    recolor: bool = True,
    distort: bool = True,
    cutout: bool = True,
) -> Array:
    """Applies the weak augmentation, RandAugment (Cubuk et al., 2020) and Cutout.

    The sampled color operations run first, so that all geometric operations combine into one warp.

    Args:
      key: A PRNG key.
      images: uint8 images, `[batch, height, width, 3]`.
      flip: Whether to flip each image horizontally with probability 0.5.
      shift: The maximum shift, as a fraction of the side length.
      operations: The number of RandAugment operations to sample per image.
      recolor: If False, sampled color operations are replaced with the identity.
      distort: If False, sampled geometric operations are replaced with the identity.
      cutout: Whether to fill a random square, of up to half the shorter side, with gray.

    Returns:
      uint8 images of the same shape.
    """
    size = images.shape[1:3]
    uniforms = jax.random.uniform(key, (len(images), 6 + 2 * operations))
    indices = (uniforms[:, 6::2] * len(_OPERATIONS)).astype(jnp.int32)
    indices = jnp.where(jnp.where(indices < len(COLOR_OPERATIONS), recolor, distort), indices, 0)
    low, high = jnp.array([(low, high) for _, low, high in _OPERATIONS]).T[:, indices]
    magnitudes = low + uniforms[:, 7::2] * (high - low)

    images, _ = jax.lax.scan(
        lambda x, sample: (_apply_color_operations(x, *sample), None),
        images,
        (indices.T, magnitudes.T),
    )
    make_matrices = jax.vmap(jax.vmap(functools.partial(_make_affine_matrix, size)))
    flips, shifts = _sample_flip_and_shift(uniforms[:, :3], size, flip, shift)
    boxes = cutout * _sample_cutout_boxes(uniforms[:, 3:6], size)
    return jax.vmap(geometry.warp)(images, make_matrices(indices, magnitudes), flips, shifts, boxes)
