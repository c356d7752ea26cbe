"""Decides whether a transformer recomputes its blocks in the backward pass, to save memory."""

from typing import Any

import jax
import numpy as np

from rankmatch_jax.networks.cpu_kernels import cpu_ops

# What JAX allocates by default on a 16 GB GPU. It stands for a device that reports no limit.
DEFAULT_MEMORY_LIMIT = 12 * 10**9
# The remainder is for a second network, the weights, the teacher's encoder and the inputs.
MAX_ACTIVATION_FRACTION = 0.25


def get_memory_limit() -> int:
    """Returns the number of bytes that JAX may allocate on one device."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", DEFAULT_MEMORY_LIMIT)


def should_rematerialize(activation_count: int, dtype: Any) -> bool:
    """Returns whether a batch's `activation_count` values of `dtype` are too many to store."""
    item_size = 4 if cpu_ops.is_cpu_backend() else np.dtype(dtype).itemsize  # See `Dense`.
    bytes_per_device = activation_count * item_size / jax.device_count()
    return bytes_per_device > MAX_ACTIVATION_FRACTION * get_memory_limit()
