"""Weak and strong augmentation of volumes."""

import jax
import jax.numpy as jnp
from jax import Array

PADDING_FRACTION = 12 / 130  # The maximum shift, as a fraction of the longest side.


def _flip_and_shift(volume: Array, uniforms: Array) -> Array:
    max_shift = round(PADDING_FRACTION * max(volume.shape))
    for axis, (flip, shift) in enumerate(uniforms):
        length = volume.shape[axis]
        index = jnp.arange(length) + (shift * (2 * max_shift + 1)).astype(jnp.int32) - max_shift
        index = jnp.where(flip < 0.5, index[::-1], index)
        volume = jnp.take(volume, jnp.where(index < 0, length, index), axis, fill_value=0)
    return volume


def _apply_gamma_and_cutout(volume: Array, uniforms: Array) -> Array:
    in_box = jnp.array(True)
    for length, center in zip(volume.shape[:3], uniforms[:3], strict=True):
        distance = jnp.abs(jnp.arange(length) / length - center)
        in_box = in_box[..., None] & (distance < uniforms[3] / 4)
    corrected = 255 * (volume / 255) ** (2 ** (uniforms[4] - 0.5))
    return jnp.where(in_box[..., None], 0, jnp.round(corrected)).astype(jnp.uint8)


def weak(key: Array, volumes: Array, flip: bool = True) -> Array:
    """Applies random flips and a random crop of the zero-padded volume.

    Args:
      key: A PRNG key.
      volumes: uint8 volumes, `[batch, x, y, z, 1]`.
      flip: Whether to flip each spatial axis with probability 0.5.

    Returns:
      uint8 volumes of the same shape.
    """
    uniforms = jax.random.uniform(key, (len(volumes), 3, 2))
    return jax.vmap(_flip_and_shift)(volumes, uniforms if flip else uniforms.at[..., 0].set(1))


def strong(key: Array, volumes: Array, flip: bool = True) -> Array:
    """Applies the weak augmentation, a gamma in [0.7, 1.4] and Cutout of up to half each side.

    Args:
      key: A PRNG key.
      volumes: uint8 volumes, `[batch, x, y, z, 1]`.
      flip: Whether to flip each spatial axis with probability 0.5.

    Returns:
      uint8 volumes of the same shape.
    """
    weak_key, key = jax.random.split(key)
    uniforms = jax.random.uniform(key, (len(volumes), 5))
    return jax.vmap(_apply_gamma_and_cutout)(weak(weak_key, volumes, flip), uniforms)
