"""Entropy minimization of pseudo-labels, for tasks whose true targets are 0 or 1.

Label distributions and regression targets are not binary, so their pseudo-labels are unchanged.
"""

import jax
import jax.numpy as jnp
from jax import Array

from rankmatch_jax.tasks import Task


def harden_predictions(task: Task, predictions: Array) -> Array:
    """Replaces `[..., targets]` probabilities by decisions, 0 or 1, if `task.is_categorical`."""
    if not task.is_categorical:
        return predictions
    if task.is_distribution:
        return jax.nn.one_hot(predictions.argmax(-1), predictions.shape[-1])
    return jnp.round(predictions)


def sharpen_predictions(task: Task, predictions: Array, temperature: float | Array) -> Array:
    """Divides the logits of `[..., targets]` class or tag probabilities by `temperature`.

    Args:
      task: Predictions of a task that is not categorical are returned unchanged.
      predictions: `[..., targets]`.
      temperature: Values below 1 lower the entropy.
    """
    if not task.is_categorical:
        return predictions
    log_predictions = jnp.log(jnp.maximum(predictions, 1e-30))
    log_complements = 0 if task.is_distribution else jnp.log(jnp.maximum(1 - predictions, 1e-30))
    return task.link((log_predictions - log_complements) / jnp.maximum(temperature, 1e-3))
