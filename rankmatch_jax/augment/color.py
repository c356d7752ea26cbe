"""RandAugment's color operations, matching Pillow's.

Each maps one uint8 image, `[height, width, 3]`, to another.
"""

import jax
import jax.numpy as jnp
from jax import Array

Scalar = float | Array


def _blend_images(base: Array, image: Array, factor: Scalar) -> Array:
    base = base.astype(jnp.float32)
    return jnp.clip(base + factor * (image - base), 0, 255).astype(jnp.uint8)


def _compute_luminance(image: Array) -> Array:
    red, green, blue = (image[..., channel].astype(jnp.int32) for channel in range(3))
    return (19595 * red + 38470 * green + 7471 * blue + 2**15) >> 16


def brightness(image: Array, factor: Scalar) -> Array:
    """Interpolates between black (`factor=0`) and `image` (`factor=1`)."""
    return _blend_images(jnp.zeros(()), image, factor)


def saturation(image: Array, factor: Scalar) -> Array:
    """Interpolates between grayscale (`factor=0`) and `image`, like `ImageEnhance.Color`."""
    luminance = jax.lax.optimization_barrier(_compute_luminance(image))
    return _blend_images(luminance[..., None], image, factor)


def contrast(image: Array, factor: Scalar) -> Array:
    """Interpolates between the mean luminance (`factor=0`) and `image` (`factor=1`)."""
    return _blend_images(jnp.floor(_compute_luminance(image).mean() + 0.5), image, factor)


def sharpness(image: Array, factor: Scalar) -> Array:
    """Interpolates between a blurred image (`factor=0`) and `image`, except at the border."""
    x = image.reshape(len(image), -1).astype(jnp.float32)  # Flat rows vectorize well.
    column_sums = x[:-2] + x[1:-1] + x[2:]
    window_sums = column_sums[:, :-6] + column_sums[:, 3:-3] + column_sums[:, 6:]
    blurred = jnp.floor((window_sums + 4 * x[1:-1, 3:-3]) / 13 + 0.5)
    interior = jax.lax.optimization_barrier(_blend_images(blurred, x[1:-1, 3:-3], factor))
    return image.reshape(x.shape).at[1:-1, 3:-3].set(interior).reshape(image.shape)


def posterize(image: Array, bits: Scalar) -> Array:
    """Keeps the highest `floor(bits)` bits of each value."""
    dropped_bits = 8 - jnp.minimum(bits, 8).astype(jnp.uint8)
    return image >> dropped_bits << dropped_bits


def solarize(image: Array, threshold: Scalar) -> Array:
    """Inverts the values at or above the threshold."""
    return jnp.where(image.astype(jnp.float32) < threshold, image, 255 - image)


def autocontrast(image: Array) -> Array:
    """Rescales each channel to the range [0, 255]."""
    rows = image.reshape(len(image), -1)
    low = rows.min(0).reshape(-1, 3).min(0)
    high = rows.max(0).reshape(-1, 3).max(0)
    low, high = jax.lax.optimization_barrier([jnp.tile(x, image.shape[1]) for x in (low, high)])
    rescaled = ((rows - low) * 255.0 + 0.5) / jnp.maximum(high - low, 1)
    return jnp.where(high > low, rescaled.astype(jnp.uint8), rows).reshape(image.shape)


def equalize(image: Array) -> Array:
    """Equalizes the histogram of each channel."""
    bins = image.astype(jnp.int32) + 256 * jnp.arange(3)
    counts = jnp.zeros(768, jnp.int32).at[bins].add(1, mode="promise_in_bounds").reshape(3, 256)
    counts_below = counts.cumsum(-1) - counts
    step = jnp.where(counts > 0, counts_below, 0).max(-1, keepdims=True) // 255
    lookup_table = jnp.minimum((counts_below + step // 2) // jnp.maximum(step, 1), 255)
    lookup_table = jnp.where(step > 0, lookup_table, jnp.arange(256)).astype(jnp.uint8)
    return lookup_table.reshape(-1).at[bins].get(mode="promise_in_bounds")
