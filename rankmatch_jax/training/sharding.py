"""Data parallelism: the device mesh, and transfers between the host and the devices."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rankmatch_jax.utils.cache import ArraySource
from rankmatch_jax.utils.errors import UserError

BATCH_AXIS = "batch"


def make_mesh(batch_sizes: Mapping[str, int]) -> Mesh:
    """Returns a 1-D mesh of all devices, after validating `batch_sizes`, by config key.

    The axis is partitioned automatically, so BatchNorm and sorting span the global batch.
    """
    device_count = jax.device_count()
    for key, size in batch_sizes.items():
        if size % device_count:
            raise UserError(
                f"{key} is {size}, which is not divisible among {device_count} devices. Set it to a"
                f" multiple of {device_count}, such as {size + -size % device_count}, or use fewer"
                " devices."
            )
    return Mesh(np.array(jax.devices()), (BATCH_AXIS,))


def replicate_tree(mesh: Mesh, tree: Any) -> Any:
    """Copies host arrays, which are equal in all processes, to every device of `mesh`."""
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), sharding, lambda _: np.asarray(x)), tree
    )


def load_sharded_batch(
    sharding: NamedSharding, inputs: ArraySource, indices: np.ndarray
) -> jax.Array:
    """Loads `inputs[indices]`. Each process reads only the shards of its local devices.

    Args:
      sharding: The partitioning of the axes of `indices`.
      inputs: `[rows, *input_shape]`.
      indices: Row indices, of any shape.

    Returns:
      A global array, `[*indices.shape, *input_shape]`.
    """
    shape = (*indices.shape, *inputs.shape[1:])

    def load_shard(shard: Any) -> np.ndarray:
        return inputs[indices[shard[: indices.ndim]]]

    return jax.make_array_from_callback(shape, sharding, load_shard)


def copy_to_host(tree: Any) -> Any:
    """Returns NumPy copies of replicated device arrays."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)), tree)
