"""A run's checkpoints: `checkpoints/STEP/` holds a model and, until the run ends, the train state.

Both consist of host arrays, so a run can resume on any number of devices.
"""

import contextlib
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from rankmatch_jax.models.base import Model
from rankmatch_jax.storage.objects import ObjectStore
from rankmatch_jax.training.recorder import Checkpoint
from rankmatch_jax.utils import files
from rankmatch_jax.utils.errors import UserError


class CheckpointStore(ObjectStore):
    """Saves and restores checkpoints. Listing steps and loading models do not import Orbax."""

    @property
    def directory(self) -> Path:
        return self.run_directory / "checkpoints"

    def get_path(self, step: int) -> Path:
        return self.directory / str(step)

    def list_steps(self) -> list[int]:
        """Returns the committed steps in ascending order."""
        return sorted(int(path.name) for path in self.directory.glob("*") if path.name.isdecimal())

    def load_model(self, step: int) -> Model:
        return self.load_object(self.get_path(step) / "model")

    def save(self, checkpoint: Checkpoint, max_to_keep: int | None = None) -> None:
        """Saves `checkpoint` atomically, in place of those at the same or a later step.

        If it has a train state, only the latest `max_to_keep` checkpoints remain.
        """
        path = self.get_path(checkpoint.step)
        arrays = {name: np.asarray(array) for name, array in (checkpoint.state or {}).items()}
        # Orbax uses each name as a directory name, and rejects arrays without elements.
        state = {name.replace("/", "|"): array for name, array in arrays.items() if array.size}
        empty = {name: (x.shape, x.dtype.name) for name, x in arrays.items() if not x.size}

        def write_model(step_directory: Path) -> None:
            metadata = {"state": files.compute_checksum(state), "empty_state": empty}
            self.save_object(step_directory / "model", checkpoint.model, **metadata)

        self.delete_steps(step for step in self.list_steps() if step >= checkpoint.step)
        if not state:
            with files.write_atomically(path) as temporary_path:
                write_model(temporary_path)
            return
        from rankmatch_jax.storage import orbax_manager

        try:
            with files.wrap_write_errors(path):
                self.directory.mkdir(parents=True, exist_ok=True)
                orbax_manager.save_step(
                    self.directory, checkpoint.step, state, write_model, max_to_keep
                )
        except ValueError as error:  # TensorStore reports disk errors as ValueError.
            cause = "No space left on device" if "No space" in str(error) else str(error)[:200]
            raise UserError(f"Could not write {path}: {cause}.") from error
        finally:
            self.clean_up()

    def restore_state(self, step: int) -> Mapping[str, np.ndarray] | None:
        """Returns the train state at `step` if it has one, or raises `CorruptFileError`."""
        path = self.get_path(step) / "state"
        if not path.exists():
            return None
        from rankmatch_jax.storage import orbax_manager

        try:
            state = orbax_manager.restore_state(self.directory, step)
        except Exception as error:  # Orbax and TensorStore raise many exception types.
            raise files.CorruptFileError(f"{path} is corrupt.") from error
        metadata = files.read_json(path.with_name("model.json"))
        if files.compute_checksum(state) != metadata["state"]:
            raise files.CorruptFileError(f"{path} is corrupt: its checksum does not match.")
        empty = {name: np.empty(*spec) for name, spec in metadata.get("empty_state", {}).items()}
        return {name.replace("|", "/"): array for name, array in state.items()} | empty

    def delete_steps(self, steps: Iterable[int]) -> None:
        for step in steps:
            from rankmatch_jax.storage import orbax_manager

            orbax_manager.delete_step(self.directory, step)
            self.clean_up()

    def list_temporary_paths(self) -> list[Path]:
        """Returns the directories of incomplete saves and deletions."""
        return [*self.directory.glob(".*"), *self.directory.glob("*.orbax-checkpoint-tmp*")]

    def clean_up(self, max_to_keep: int | None = None) -> None:
        """Removes temporary directories; with `max_to_keep`, also train states and older steps."""
        for path in self.list_temporary_paths():
            shutil.rmtree(path, ignore_errors=True)
        if max_to_keep is not None:
            self.delete_steps(self.list_steps()[:-max_to_keep])
            for step in self.list_steps():
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(self.get_path(step) / "state")
