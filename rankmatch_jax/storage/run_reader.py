"""The operations on a run directory that depend on its format, for the current format."""

from typing import Any

import numpy as np

from rankmatch_jax.config.loading import flatten_config
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.models.base import Model
from rankmatch_jax.storage.checkpoints import CheckpointStore
from rankmatch_jax.storage.manifest import Manifest
from rankmatch_jax.utils import files


class RunReader:
    """Reads a run of the current format. `migrations` has a subclass for each earlier one.

    Args:
      checkpoints: The run's checkpoint store.
      content: The content of the run's `model.json`.
    """

    # Whether the config, splits and manifest must be written again before the run resumes.
    needs_reinitialization = False

    def __init__(self, checkpoints: CheckpointStore, content: dict[str, Any]) -> None:
        self.checkpoints, self.content = checkpoints, content
        self.path = checkpoints.run_directory

    def read_config(self) -> dict[str, Any]:
        return flatten_config(files.read_json(self.path / "config.json"))

    def read_manifest(self) -> Manifest:
        return Manifest.from_json(self.content)

    def write_manifest(self, manifest: Manifest) -> None:
        files.write_json(self.path / "model.json", manifest.to_json())

    def load_model(self, step: int) -> Model:
        return self.checkpoints.load_model(step)

    def get_table_schema(self, data_config: DataConfig) -> TableSchema | None:
        return self.read_manifest().table_schema

    def get_data_digest(self, validated: ValidatedDataset, splits: np.ndarray, digest: str) -> str:
        """Returns the hash of the data in the run's format, given its current-format `digest`.

        Args:
          validated: The dataset as it is now.
          splits: The stored split of each row, `[rows]`.
          digest: The hash of both in the current format.
        """
        return digest

    def upgrade_directory(self) -> None:
        """Converts the run's files to the current format. The caller must hold the run's lock."""
