"""Reads and upgrades run directories of format 1."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.config import schema
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.tables import column_inference, loaders
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.layout import ParseOptions
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.models.base import Model
from rankmatch_jax.storage.checkpoints import CheckpointStore
from rankmatch_jax.storage.manifest import Manifest
from rankmatch_jax.storage.migrations import format_1_models
from rankmatch_jax.storage.run_reader import RunReader
from rankmatch_jax.tasks import TASKS
from rankmatch_jax.training.recorder import Checkpoint
from rankmatch_jax.utils import cache, files

# Keys that were added later, with the values that were constants in format 1.
_ADDED_KEYS = {
    "augment.labeled": "weak",
    "augment.color": True,
    "augment.geometry": True,
    "augment.cutout": True,
    "rankmatch.pseudo_labels": "fixed",
    "rankup.in_batch": False,
}
# Format 1 did not record the user's settings. Non-default values of these keys count as such.
_IDENTIFYING_KEYS = (
    "seed",
    "recipe",
    "data.name",
    "data.dir",
    "data.file",
    "data.targets",
    "data.variant",
    "data.labeled_fraction",
    "data.num_labeled",
    "data.validation_fraction",
    "data.folds",
    "data.fold",
    "data.development",
    "data.unlabeled_tfds",
    "data.unlabeled_split",
)


class _StagingStore(CheckpointStore):
    """Holds converted checkpoints until they are moved into the run's step directories."""

    @property
    def directory(self) -> Path:
        return self.run_directory / "checkpoints/.upgrade"


class Format1Reader(RunReader):
    """Reads a run of format 1, also one whose upgrade was interrupted."""

    needs_reinitialization = True

    def read_config(self) -> dict[str, Any]:
        config = super().read_config()
        sections = {key.partition(".")[0] for key in config}
        return {k: v for k, v in _ADDED_KEYS.items() if k.partition(".")[0] in sections} | config

    def read_manifest(self) -> Manifest:
        config, content = self.read_config(), self.content
        user_settings = {
            key: config[key]
            for key in _IDENTIFYING_KEYS
            if key in config and config[key] not in ([], schema.KEYS[key].default)
        }
        if config["method"] not in ("rankmatch", "clss"):
            user_settings["method"] = config["method"]
        allow_truncated = config["data.name"] in ("flickr", "twitter")
        return Manifest(
            task=TASKS[content["task"]],
            target_names=tuple(content["target_names"]),
            input_spec=format_1_models.build_input_spec(content, allow_truncated),
            features=tuple(FeatureColumn(name) for name in content["feature_names"]),
            data_digest=content["data"],
            user_settings=user_settings,
        )

    def _is_converted(self, step: int) -> bool:
        return (self.checkpoints.get_path(step) / "model.json").exists()

    def load_model(self, step: int) -> Model:
        if self._is_converted(step):
            return super().load_model(step)
        return format_1_models.load_model(self.path, step, self.checkpoints.backbone)

    def get_table_schema(self, data_config: DataConfig) -> TableSchema:
        """Infers the schema as format 1 did: from reserved column names and the run's targets."""
        manifest, path = self.read_manifest(), Path(str(data_config.file))
        resolver = FileResolver(path.parent, Path(data_config.dir) if data_config.dir else None)
        options = ParseOptions(layout_version=1)
        table = loaders.load_table(path, data_config.targets, options, resolver)
        names = [column.name for column in table.columns]
        column_by_role: Any = {
            role: column.name
            for role in ("image", "id", "split", "group")
            if (column := table.find_column(role))
        }
        for name in names:
            if column_inference.is_rater_name(name) and name not in manifest.feature_names:
                column_by_role["rater"] = name
        if all(map(table.find_column, manifest.target_names)):
            form: Any = "votes" if manifest.task.is_distribution else "measurements"
            return TableSchema(column_by_role, manifest.target_names, form, (), manifest.features)
        unassigned = [
            name
            for name in names
            if name not in ("", *column_by_role.values())
            and not column_inference.is_note_name(name)
        ]
        targets = data_config.targets or (
            ["label"] if table.find_column("label") else unassigned[:1]
        )
        return TableSchema(
            column_by_role, tuple(targets), "choices", manifest.target_names, manifest.features
        )

    def get_data_digest(self, validated: ValidatedDataset, splits: np.ndarray, digest: str) -> str:
        dataset, digests = validated.dataset, validated.digests
        input_spec = self.read_manifest().input_spec
        if input_spec.is_spatial:
            pixels = validated.make_inputs(input_spec).decode(self.content["model"]["image_size"])
            digests = [cache.hash_bytes(pixels[np.array(index)]) for index in range(len(pixels))]
        targets = dataset.targets[np.isin(splits, ("labeled", "validation", "test"))]
        return cache.hash_values(
            [*dataset.ids, *digests, *splits, cache.hash_bytes(targets), *dataset.target_names]
        )

    def _convert_checkpoint(self, step: int, staging: CheckpointStore) -> None:
        path = self.checkpoints.get_path(step)
        arrays = {} if self.content["solver"] else format_1_models.read_item(path / "training")
        state = {
            name.removeprefix("adam/"): array
            for name, array in arrays.items()
            if name.startswith(("adam/", "variables/"))
        }
        method_names = sorted(name for name in arrays if name.split("/")[0] == "method")
        state |= {f"method/{index}": arrays[name] for index, name in enumerate(method_names)}
        staging.save(Checkpoint(step=step, model=self.load_model(step), state=state))
        shutil.rmtree(path / "state", ignore_errors=True)
        # `model.json` marks the step as converted, so it moves last.
        for source in sorted(
            staging.get_path(step).iterdir(), key=lambda p: p.name == "model.json"
        ):
            source.replace(path / source.name)

    def write_manifest(self, manifest: Manifest) -> None:
        """Converts the checkpoints first and writes `manifest` last, so it is safe to interrupt.

        Checkpoints of a head on cached features are deleted: the probe that replaces such a head
        fits in seconds.
        """
        staging = _StagingStore(self.path, self.checkpoints.backbone)
        for step in self.checkpoints.list_steps():
            try:
                if self.content["model"]["cached"] and not self.content["solver"]:
                    self.checkpoints.delete_steps([step])
                elif not self._is_converted(step):
                    self._convert_checkpoint(step, staging)
            except files.CorruptFileError:
                self.checkpoints.delete_steps([step])
        for pattern in ("checkpoints/*/training", "checkpoints/*/model", "teacher"):
            for directory in list(self.path.glob(pattern)):
                shutil.rmtree(directory, ignore_errors=True)
        for name in ("fixed.safetensors", "encoder.safetensors", "blend.json"):
            (self.path / name).unlink(missing_ok=True)
        super().write_manifest(manifest)
