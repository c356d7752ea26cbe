"""Selects the reader of a run directory by its format version."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rankmatch_jax.storage.checkpoints import CheckpointStore
from rankmatch_jax.storage.manifest import FORMAT_VERSION, Manifest
from rankmatch_jax.storage.migrations import format_2
from rankmatch_jax.storage.migrations.format_1 import Format1Reader
from rankmatch_jax.storage.run_reader import RunReader
from rankmatch_jax.utils import files
from rankmatch_jax.utils.errors import UserError

# Files and directories that only earlier formats have.
OBSOLETE_FILE_NAMES = ("blend.json", "fixed.safetensors", "teacher")


class MigratingStore(CheckpointStore):
    """A checkpoint store that also reads objects and train states of format 2."""

    def _get_spec(self, content: dict[str, Any]) -> Any:
        return format_2.migrate_object(content)["spec"]

    def restore_state(self, step: int) -> Mapping[str, np.ndarray] | None:
        state = super().restore_state(step)
        return state and format_2.migrate_state(state)


class Format2Reader(RunReader):
    """Reads a run of format 2. Each stored object has its own version, so they may be mixed."""

    def read_manifest(self) -> Manifest:
        return Manifest.from_json(format_2.migrate_manifest(self.content))

    def upgrade_directory(self) -> None:
        """Rewrites one JSON file at a time, the manifest last, so it is safe to interrupt."""
        for path in self.checkpoints.directory.glob("[0-9]*/model.json"):
            # A corrupt checkpoint stays as it is, and training replaces it.
            with contextlib.suppress(files.CorruptFileError, KeyError, TypeError):
                files.write_json(path, format_2.migrate_object(files.read_json(path)))
        self.write_manifest(self.read_manifest())


_READERS = {1: Format1Reader, 2: Format2Reader, FORMAT_VERSION: RunReader}


def create_reader(checkpoints: CheckpointStore) -> RunReader:
    """Returns the reader of the run that owns `checkpoints`. A new run has the current format."""
    path = checkpoints.run_directory / "model.json"
    content: Any = files.read_json(path) if path.is_file() else {"format_version": FORMAT_VERSION}
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise files.CorruptFileError(f"{path} is corrupt: format_version is {version!r}.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path.parent} was written by a newer rankmatch-jax: format_version is {version},"
            f" expected at most {FORMAT_VERSION}. Upgrade the package to read it."
        )
    return _READERS[version](checkpoints, content)
