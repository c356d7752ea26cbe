"""Runs a network for inference, with each batch sharded over the devices of this process.

No function here communicates with another process, so one process can score a model alone.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rankmatch_jax.networks.cpu_kernels import cpu_ops

_BATCH_AXIS = "batch"
# Limits on the rows and on the input elements that one device gets in one call.
_MAX_DEVICE_ROWS = 256
_MAX_CPU_ELEMENTS, _MAX_ACCELERATOR_ELEMENTS = 2**21, 2**24
_MAX_PENDING_CALLS = 4


@functools.cache
def _get_local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), (_BATCH_AXIS,))


def replicate_locally(tree: Any) -> Any:
    """Copies a pytree of host arrays to every local device."""
    return jax.device_put(tree, NamedSharding(_get_local_mesh(), PartitionSpec()))


def get_batch_size(row_size: int) -> int:
    """Returns the number of rows, of `row_size` elements each, in one call on all local devices.

    One device's share is a power of two that does not depend on the number of devices. Each device
    therefore runs the same program, and gives the same results, for any such number.
    """
    max_elements = _MAX_CPU_ELEMENTS if cpu_ops.is_cpu_backend() else _MAX_ACCELERATOR_ELEMENTS
    device_rows = min(2 ** int(np.log2(max(max_elements / row_size, 1))), _MAX_DEVICE_ROWS)
    return device_rows * jax.local_device_count()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_sharded(
    function: Callable[..., Any], static_arguments: tuple[Hashable, ...], variables: Any, x: Any
) -> Any:
    apply, mesh = functools.partial(function, *static_arguments), _get_local_mesh()
    if mesh.size == 1:
        return apply(variables, x)
    rows = PartitionSpec(_BATCH_AXIS)
    return jax.shard_map(
        apply, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
    )(variables, x)


def _slice_padded(array: np.ndarray, start: int, row_count: int) -> np.ndarray:
    """Returns `row_count` rows from `start` on, and repeats the last row if there are fewer."""
    if start + row_count <= len(array):
        return array[start : start + row_count]
    return array.take(np.arange(start, start + row_count), axis=0, mode="clip")


def apply_in_batches(
    function: Callable[..., Any], static_arguments: tuple[Hashable, ...], variables: Any, x: Any
) -> Any:
    """Computes `function(*static_arguments, variables, x)` in jitted batches of one size.

    Calls are dispatched asynchronously, so transfers in both directions overlap with computation.

    Args:
      function: Maps each row independently, to an array or a pytree of arrays.
      static_arguments: The arguments for which `function` is compiled.
      variables: The result of `replicate_locally`.
      x: An array or a pytree of arrays, `[rows, ...]`. A single row is not padded to a full batch.

    Returns:
      The outputs as host arrays, `[rows, ...]`.
    """
    leaves, input_structure = jax.tree.flatten(jax.device_get(x))
    mesh, row_count = _get_local_mesh(), len(leaves[0])
    row_size = sum(leaf[0].size for leaf in leaves)
    batch_size = get_batch_size(row_size) if row_count > 1 else mesh.size
    sharding = NamedSharding(mesh, PartitionSpec(_BATCH_AXIS))
    pending: collections.deque[tuple[int, list[jax.Array]]] = collections.deque()
    results: list[np.ndarray] = []
    for start in range(0, row_count, batch_size):
        batch = jax.tree.unflatten(
            input_structure, [_slice_padded(a, start, batch_size) for a in leaves]
        )
        outputs, output_structure = jax.tree.flatten(
            _apply_sharded(function, static_arguments, variables, jax.device_put(batch, sharding))
        )
        for output in outputs:
            output.copy_to_host_async()
        pending.append((start, outputs))
        results = results or [np.empty((row_count, *y.shape[1:]), y.dtype) for y in outputs]
        while len(pending) > (_MAX_PENDING_CALLS if start + batch_size < row_count else 0):
            offset, outputs = pending.popleft()
            for result, output in zip(results, outputs, strict=True):
                result[offset : offset + batch_size] = np.asarray(output)[: row_count - offset]
    return jax.tree.unflatten(output_structure, results)
