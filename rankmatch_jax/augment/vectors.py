"""Weak and strong augmentation of standardized feature vectors."""

import jax
from jax import Array


def weak(key: Array, vectors: Array, noise: float = 0.1) -> Array:
    """Adds Gaussian noise.

    Args:
      key: A PRNG key.
      vectors: Standardized features, `[batch, features]`.
      noise: The standard deviation of the Gaussian noise.

    Returns:
      Vectors of the same shape.
    """
    return vectors + noise * jax.random.normal(key, vectors.shape) if noise else vectors


def strong(key: Array, vectors: Array, noise: float = 0.1, drop: float = 0.5) -> Array:
    """Applies the weak augmentation and inverted dropout, which preserves the expected value.

    Args:
      key: A PRNG key.
      vectors: Standardized features, `[batch, features]`.
      noise: The standard deviation of the Gaussian noise.
      drop: The probability of replacing a feature with its mean, 0.

    Returns:
      Vectors of the same shape.
    """
    weak_key, key = jax.random.split(key)
    keep_mask = jax.random.bernoulli(key, 1 - drop, vectors.shape)
    return weak(weak_key, vectors, noise) * keep_mask / max(1 - drop, 1e-6)
