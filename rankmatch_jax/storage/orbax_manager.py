"""Orbax's `CheckpointManager`, configured for the `checkpoints` directory of a run.

Orbax takes seconds to import, so only code that saves or restores a train state imports this.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from rankmatch_jax.utils.root_logger import preserve_root_logger

_ITEM_NAME = "state"
# Deleted steps are first renamed into this subdirectory, so that none is left half deleted.
_TRASH_DIRECTORY = ".deleted"

ModelWriter = Callable[[Path], None]


class _StateHandler(ocp.PyTreeCheckpointHandler):
    """Saves the train state, and calls `write_model` on its step directory before the commit."""

    def __init__(self, write_model: ModelWriter | None, **options: Any) -> None:
        # With OCDBT, Orbax globs the path unescaped, and loses the arrays of a run in `a [b]`.
        super().__init__(use_ocdbt=False, **options)
        self._write_model = write_model

    def finalize(self, directory: Any) -> None:
        # The base method only merges the OCDBT files and array metadata of several processes.
        if self._write_model:
            self._write_model(Path(directory).parent)


class _CheckpointManager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """Returns False. Distributed runs disable JAX's preemption service, which Orbax polls."""
        return False


@contextlib.contextmanager
def _open_manager(
    directory: Path, max_to_keep: int | None = None, write_model: ModelWriter | None = None
) -> Iterator[ocp.CheckpointManager]:
    """Yields a synchronous manager that does not synchronize with other processes."""
    process = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}, barrier_sync_key_prefix=f"p{process}"
    )
    handler = _StateHandler(write_model, multiprocessing_options=single_process)
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(_ITEM_NAME, ocp.args.PyTreeSave, handler)
    registry.add(_ITEM_NAME, ocp.args.PyTreeRestore, handler)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=max_to_keep,
        create=False,
        todelete_subdir=_TRASH_DIRECTORY,
        enable_async_checkpointing=False,
        async_options=ocp.options.AsyncOptions(barrier_sync_fn=lambda **_: None),
        multiprocessing_options=single_process,
        save_root_metadata=False,
        lightweight_initialize=True,
    )
    with _CheckpointManager(directory, options=options, handler_registry=registry) as manager:
        yield manager


@preserve_root_logger()
def save_step(
    directory: Path,
    step: int,
    state: Mapping[str, np.ndarray],
    write_model: ModelWriter,
    max_to_keep: int | None,
) -> None:
    """Commits a step directory atomically, and then deletes the oldest steps.

    Args:
      directory: The parent of the step directories, which must exist.
      step: A step that does not exist yet.
      state: The arrays to save as `STEP/state`.
      write_model: Writes further files to the uncommitted step directory that it is given.
      max_to_keep: The number of steps to retain; None retains all.
    """
    with _open_manager(directory, max_to_keep, write_model) as manager:
        manager.save(step, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state)), force=True)


@preserve_root_logger()
def restore_state(directory: Path, step: int) -> dict[str, np.ndarray]:
    """Returns the arrays in `STEP/state`."""
    with _open_manager(directory) as manager:
        return manager.restore(step, args=ocp.args.Composite(state=ocp.args.PyTreeRestore())).state


@preserve_root_logger()
def delete_step(directory: Path, step: int) -> None:
    """Moves a step directory into the trash subdirectory."""
    with _open_manager(directory) as manager:
        manager.delete(step)
