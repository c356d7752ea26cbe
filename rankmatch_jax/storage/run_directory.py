"""A run directory: its config, manifest, splits, results and models."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from rankmatch_jax.config import schema
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.models.base import Model
from rankmatch_jax.storage.lock import lock_run_directory
from rankmatch_jax.storage.manifest import Manifest
from rankmatch_jax.storage.migrations import readers
from rankmatch_jax.storage.run_reader import RunReader
from rankmatch_jax.training.recorder import Checkpoint
from rankmatch_jax.utils import files
from rankmatch_jax.utils.errors import UserError, format_names

# The files and directories that training and `report` write in a run directory.
RUN_FILE_PATTERNS = (
    ".lease*",
    ".lock",
    "calibration.json",
    "calibration.safetensors",
    "checkpoints",
    "config.json",
    "digests.csv",
    "encoder*.safetensors",
    "events.out.*",
    "groups.json",
    "metrics.jsonl",
    "model.json",
    "predictions.csv",
    "report",
    "report.html",
    "results.json",
    "splits.csv",
    "targets.csv",
    *readers.OBSOLETE_FILE_NAMES,
)

log = logging.getLogger(__name__)


class StoredRow(NamedTuple):
    """A sample of the run. The digests and the group id are empty if the run stores none."""

    id: str
    split: str
    input_digest: str = ""
    target_digest: str = ""
    group_id: str = ""
    image_digests: str = ""  # Joined by spaces; only a sample with named inputs has them.


def read_metrics_log(run_directory: Path) -> list[dict[str, float]]:
    """Returns the records of `metrics.jsonl`, up to the first truncated line."""
    path, records = run_directory / "metrics.jsonl", []
    if path.exists():
        with contextlib.suppress(ValueError):
            for line in path.read_bytes().split(b"\n")[:-1]:
                records.append(json.loads(line))
    return records


def _normalize_json(value: Any) -> Any:
    """Returns `value` as it is read back from a JSON file, with lists in place of tuples."""
    return json.loads(json.dumps(value))


class RunDirectory:
    """The files of one run, in any supported format. Reading never modifies them.

    Args:
      path: The directory, which need not exist yet.
      backbone: The module that was passed to `train` as `backbone`, if any.
    """

    def __init__(self, path: str | os.PathLike[str], backbone: nn.Module | None = None) -> None:
        self.path, self.backbone = Path(path).absolute(), backbone
        self.checkpoints = readers.MigratingStore(self.path, backbone)

    @property
    def _reader(self) -> RunReader:
        # Not cached: resuming changes the format.
        return readers.create_reader(self.checkpoints)

    @property
    def is_initialized(self) -> bool:
        return (self.path / "model.json").is_file() and (self.path / "config.json").is_file()

    @property
    def is_finished(self) -> bool:
        return (self.path / "results.json").is_file()

    @property
    def needs_reinitialization(self) -> bool:
        """Whether the config, splits and manifest must be written again before resuming."""
        return self._reader.needs_reinitialization

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The content of `config.json`, by dotted key."""
        if not (self.path / "config.json").is_file():
            raise UserError(f"{self.path} is not a run directory: it has no config.json.")
        return self._reader.read_config()

    @property
    def settings(self) -> dict[str, Any]:
        """`config` without the `own.*` keys, which describe user-provided objects."""
        return {key: value for key, value in self.config.items() if not key.startswith("own.")}

    @functools.cached_property
    def manifest(self) -> Manifest:
        if not self.is_initialized:
            raise UserError(
                f"{self.path} is not a run directory: it has no model.json and config.json."
            )
        try:
            return self._reader.read_manifest()
        except (KeyError, TypeError) as error:
            path = self.path / "model.json"
            raise files.CorruptFileError(f"{path} is corrupt: {error!r}.") from error

    @property
    def results(self) -> dict[str, Any]:
        return files.read_json(self.path / "results.json")

    @functools.cached_property
    def rows(self) -> list[StoredRow]:
        """The rows of `splits.csv`, joined with those of `digests.csv` if it exists."""
        splits_path, digests_path = self.path / "splits.csv", self.path / "digests.csv"
        rows = files.read_csv(splits_path)[1:]
        digests = files.read_csv(digests_path)[1:] if digests_path.exists() else [[]] * len(rows)
        if len(digests) != len(rows):
            raise files.CorruptFileError(
                f"{splits_path} or {digests_path.name} is corrupt: they have {len(rows)} and"
                f" {len(digests)} rows."
            )
        return [StoredRow(*row, *digest) for row, digest in zip(rows, digests, strict=True)]

    def write_manifest(self, manifest: Manifest) -> None:
        """Writes `model.json`, the last step of initializing the directory."""
        self._reader.write_manifest(manifest)

    def upgrade(self) -> None:
        """Converts an initialized run to the current format. The caller must hold its lock."""
        self._reader.upgrade_directory()

    def get_table_schema(self, data_config: DataConfig) -> TableSchema:
        """Returns the column roles with which the run read the table of `data_config`."""
        table_schema = self._reader.get_table_schema(data_config)
        if table_schema is None:
            raise files.CorruptFileError(f"{self.path}/model.json is corrupt: no table_schema.")
        return table_schema

    def matches_data(self, validated: ValidatedDataset, splits: np.ndarray, digest: str) -> bool:
        """Checks whether the data is what the run was trained on.

        Args:
          validated: The data, read again.
          splits: The split of each row in the run, `[rows]`.
          digest: The result of `hash_dataset` for both.

        Returns:
          True if the inputs, labels and splits are unchanged.
        """
        return self._reader.get_data_digest(validated, splits, digest) == self.manifest.data_digest

    def find_labeled_inputs(
        self, ids: Sequence[str], digests: Sequence[Sequence[str]]
    ) -> np.ndarray:
        """Returns a `[rows]` mask of the inputs that the run trained on with labels.

        A row matches by any of its `digests`, which are those of `list_content_digests`. If the run
        stores no digests, files are matched by id.
        """
        labeled = [row for row in self.rows if row.split == "labeled"]
        labeled_digests = {
            d for row in labeled for d in (row.image_digests or row.input_digest).split()
        }
        is_spatial = self.manifest.input_spec.is_spatial
        labeled_ids = {row.id for row in labeled if is_spatial and not row.input_digest}
        matches = [any(digest[:16] in labeled_digests for digest in row) for row in digests]
        return np.array([m or i in labeled_ids for i, m in zip(ids, matches, strict=True)], bool)

    def iterate_valid_checkpoints(self, with_state: bool = False) -> Iterator[Checkpoint]:
        """Yields checkpoints, latest first, and skips corrupt ones with a warning.

        Raises:
          CorruptFileError: If no valid checkpoint precedes a corrupt one.
        """
        first_error = None
        for step in reversed(self.checkpoints.list_steps()):
            try:
                model = self._reader.load_model(step)
                state = self.checkpoints.restore_state(step) if with_state else None
            except files.CorruptFileError as error:
                first_error = first_error or error
                continue
            if first_error:
                log.warning("%s Falling back to the checkpoint of step %d.", first_error, step)
            first_error = None
            yield Checkpoint(step=step, model=model, state=state)
        if first_error:
            raise first_error

    def load_model(self, step: int | None = None) -> Model:
        """Returns the model at `step`, or by default at the latest valid checkpoint."""
        _ = self.manifest  # Raises if the directory is not a run.
        steps = self.checkpoints.list_steps()
        if not steps:
            raise UserError(f"The run in {self.path} has no checkpoint yet.")
        if step is None:
            return next(self.iterate_valid_checkpoints()).model
        if step not in steps:
            raise UserError(
                f"step={step} has no checkpoint; the run has only {format_names(map(str, steps))}."
                " train.keep_checkpoints sets how many are retained."
            )
        return self._reader.load_model(step)

    def remove_training_state(self) -> None:
        """Completes the cleanup of a run that was killed just after it wrote `results.json`.

        Does nothing if the run is unfinished, locked by another process or read-only.
        """
        paths = [*self.path.glob("checkpoints/*/state"), *self.checkpoints.list_temporary_paths()]
        if not (paths and self.is_finished and self.is_initialized):
            return
        with contextlib.suppress(UserError, OSError), lock_run_directory(self.path):
            # Raises if the last checkpoint is corrupt: the run then resumes from an earlier state.
            self.load_model(max(self.checkpoints.list_steps(), default=0))
            self.checkpoints.clean_up(self.config.get("train.keep_checkpoints") or 1)

    def _has_foreign_files(self) -> bool:
        """Returns whether a path without a manifest holds anything but the start of a run."""
        # Listed first, since a process that is initializing the directory starts with its config.
        is_empty = not list(self.path.glob("[!.]*"))
        config_path = self.path / "config.json"
        keys = files.read_json(config_path) if config_path.exists() else ()
        return self.path.is_file() or not (is_empty or {"recipe", "seed", "data"} <= set(keys))

    def _list_config_differences(self, user_settings: Mapping[str, Any]) -> Iterator[str]:
        stored, requested = _normalize_json([self.manifest.user_settings, user_settings])
        sections = {key.partition(".")[0] for key in self.config}
        for key in sorted(stored.keys() | requested.keys()):
            default = _normalize_json(schema.KEYS[key].default) if key in schema.KEYS else None
            stored_value = stored.get(key, self.config.get(key, default))
            value = requested.get(key, default)
            is_equal = value in (stored_value, self.config.get(key, stored_value))
            if key.partition(".")[0] in sections and not is_equal:
                description = f"{value!r} here" if key in requested else "and not set here"
                yield f"{key}: {stored_value!r} there, {description}"

    def check_config_matches(
        self, user_settings: Mapping[str, Any], code_digests: Mapping[str, str]
    ) -> None:
        """Checks that the directory is empty or holds a run of these settings.

        Only keys that the user set, now or for the stored run, are compared. A changed default or
        a new key is therefore no difference.

        Args:
          user_settings: The values that the user or the config file set, by dotted key.
          code_digests: The result of `hash_code` for each user-provided class, by config key.

        Raises:
          UserError: If the directory holds other files or another run.
        """
        # Evaluated first, since another process may initialize the directory meanwhile.
        has_foreign_files = self._has_foreign_files()
        if not self.is_initialized:
            if has_foreign_files:
                raise UserError(
                    f"{self.path} is not empty, and not a run. Choose another --workdir."
                )
            return
        if differences := "\n  ".join(self._list_config_differences(user_settings)):
            raise UserError(
                f"{self.path} holds a run with another config:\n  {differences}\n"
                "Choose another --workdir, or repeat that run's command to resume it."
            )
        for key, digest in code_digests.items():
            stored_digest = self.manifest.code_digests.get(key, digest)
            is_same_python = stored_digest.split()[0] == digest.split()[0]
            if is_same_python and stored_digest != digest:
                raise UserError(
                    f"The code of your {key} has changed since the run in {self.path} began. Choose"
                    " another --workdir."
                )
