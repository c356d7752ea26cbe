"""Loads the dataset of a run, and matches the samples of a stored run to its rows."""

import collections
import dataclasses
from pathlib import Path

import numpy as np

from rankmatch_jax.config import loading, schema
from rankmatch_jax.config.components import USER_PROVIDED
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data import readers
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, GroupRule
from rankmatch_jax.data.duplicates import label_connected_components
from rankmatch_jax.data.groups.detection import detect_group_rules
from rankmatch_jax.data.groups.group_rules import apply_group_rules
from rankmatch_jax.data.readers import custom
from rankmatch_jax.data.readers.split_file import apply_split_file
from rankmatch_jax.data.splits import SplitAssignment
from rankmatch_jax.data.validation import ValidatedDataset, validate_dataset
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.utils import cache, files, plugins
from rankmatch_jax.utils.errors import UserError, format_names, look_up_option

RELOCATABLE_KEYS = ("data.dir", "data.file", "data.unlabeled_tfds")
GROUP_RULES_FILE = "groups.json"
SPLITS_WITH_TARGETS = ("labeled", "validation", "test")
_MAX_COMPARED_DUPLICATES = 50


def list_unused_data_keys(settings: Settings) -> list[str]:
    """Returns the `data` keys that are set, but that the selected reader does not read."""
    name = schema.get_value(settings, "data.name")
    if plugins.is_plugin(name):
        return []
    reader = readers.READERS.get(name)
    reader_fields = reader.keys if reader else ("group_column", "group_pattern")
    return [
        f"data.{field}"
        for field in schema.list_field_names(DataConfig)
        if f"data.{field}" in settings and field not in (*reader_fields, *readers.SHARED_KEYS)
    ]


def _read_dataset(settings: Settings, config: DataConfig, run: RunDirectory | None) -> Dataset:
    if config.name == USER_PROVIDED:
        raise UserError("This run was trained on arrays in memory: pass them again as data=...")
    if plugins.is_plugin(config.name):  # A function, or a dataclass with a `read` method.
        reader = plugins.load_plugin(config.name)
        if isinstance(reader, type):
            reader = schema.build_dataclass(
                reader, plugins.get_config_prefix(config.name), settings
            )
        dataset = getattr(reader, "read", reader)(config)
        if not isinstance(dataset, Dataset):
            raise UserError(
                f"data.name={config.name} returned a {type(dataset).__name__}, expected a dataset"
                " such as `from_arrays` returns."
            )
        return dataset
    if config.name == "custom" and run is not None:  # Added rows must not change the schema.
        table_schema = run.get_table_schema(config)
        if table_schema.form in ("choices", "tags"):
            table_schema = dataclasses.replace(table_schema, labels=run.manifest.target_names)
        return custom.read_custom(config, table_schema)
    return look_up_option("data.name", config.name, readers.READERS).read(config)


def load_group_rules(run: RunDirectory) -> tuple[GroupRule, ...]:
    """Returns the group rules that the run was split by; none if it has no `groups.json`."""
    path = run.path / GROUP_RULES_FILE
    rules = files.read_json(path)["rules"] if path.exists() else []
    return tuple(GroupRule(**rule) for rule in rules)


def load_dataset(
    settings: Settings, data: Dataset | None = None, run: RunDirectory | None = None
) -> ValidatedDataset:
    """Reads, groups and validates a dataset.

    Args:
      settings: Values by dotted key, from `loading.parse_settings`.
      data: A dataset that replaces the one named by `data.name`.
      run: A stored run of this dataset, whose table schema and group rules are then reused.

    Returns:
      The validated dataset.
    """
    config = schema.build_dataclass(DataConfig, "data", settings)
    dataset = _read_dataset(settings, config, run) if data is None else data
    if run is not None:
        dataset = apply_group_rules(dataset, load_group_rules(run), config)
    elif config.name not in readers.READERS:
        dataset = apply_group_rules(dataset, detect_group_rules(dataset, config), config)
    if run is not None and run.manifest.task.is_distribution and dataset.task.is_distribution:
        config = dataclasses.replace(config, task=run.manifest.task.name)  # type: ignore[arg-type]
    dataset = readers.finalize_dataset(dataset, config)
    if run is not None:  # The same files must be valid, and count as duplicates, as in training.
        version = run.manifest.input_spec.version
        input_spec = dataset.input_spec.map_parts(
            lambda _, part: dataclasses.replace(part, version=version)
        )
        dataset = dataclasses.replace(dataset, input_spec=input_spec)
    if settings.get("data.split_file"):
        dataset = apply_split_file(dataset, Path(settings["data.split_file"]))
    return validate_dataset(dataset)


def get_input_digests(validated: ValidatedDataset) -> list[str]:
    """Returns each row's input digest, truncated as in `digests.csv`."""
    return [digest[:16] for digest in validated.digests]


def hash_targets(targets: np.ndarray) -> str:
    """Returns the digest of one row's targets, `[targets]`, as in `digests.csv`."""
    return cache.hash_values(f"{value:.9g}" for value in targets)[:12]


def hash_dataset(validated: ValidatedDataset, splits: np.ndarray) -> str:
    """Returns a digest of the inputs, predefined splits and labels that a run reads."""
    dataset = validated.dataset
    columns = (
        dataset.ids,
        validated.digests,
        dataset.splits or (),
        dataset.groups or (),
        dataset.target_names,
    )
    arrays = (dataset.targets[np.isin(splits, SPLITS_WITH_TARGETS)], dataset.has_label)
    return cache.hash_values([*map(cache.hash_values, columns), *map(cache.hash_bytes, arrays)])


def write_splits(directory: Path, validated: ValidatedDataset, assignment: SplitAssignment) -> None:
    """Writes `splits.csv`, `digests.csv` and, if there are group rules, `groups.json`.

    Args:
      directory: The run directory.
      validated: The dataset.
      assignment: The split and the group of each row.
    """
    dataset, input_digests = validated.dataset, get_input_digests(validated)
    split_rows, digest_rows = [("id", "role")], [("input", "targets", "cluster", "images")]
    image_digests = [" ".join(d[:16] for d in row) for row in validated.list_content_digests()]
    for index, split in enumerate(assignment.splits.tolist()):
        if split != "unused":
            target_digest = "" if split == "unlabeled" else hash_targets(dataset.targets[index])
            split_rows.append((dataset.ids[index], split))
            digest_rows.append(
                (
                    input_digests[index],
                    target_digest,
                    assignment.group_ids[index],
                    image_digests[index],
                )
            )
    if dataset.group_rules:
        rules = [rule._asdict() for rule in dataset.group_rules]
        files.write_json(directory / GROUP_RULES_FILE, {"rules": rules})
    else:
        (directory / GROUP_RULES_FILE).unlink(missing_ok=True)
    column_count = 4 if validated.part_digests else 3  # A single input is its own image.
    files.write_csv(directory / "digests.csv", [row[:column_count] for row in digest_rows])
    files.write_csv(directory / "splits.csv", split_rows)


def _match_stored_rows(run: RunDirectory, validated: ValidatedDataset) -> list[int | None]:
    """Returns the dataset index of each stored row, matched by id or else by input digest."""
    dataset, input_digests = validated.dataset, get_input_digests(validated)
    index_by_id = {sample_id: index for index, sample_id in enumerate(dataset.ids)}
    matches = []
    for row in run.rows:
        index = index_by_id.get(row.id)
        is_same_input = index is not None and row.input_digest in ("", input_digests[index])
        matches.append(index if is_same_input else None)
    matched_indices, unmatched_by_digest = set(matches), collections.defaultdict(list)
    for index, digest in enumerate(input_digests):
        if index not in matched_indices:
            unmatched_by_digest[digest].append(index)
    for row_index, row in enumerate(run.rows):
        candidates = unmatched_by_digest.get(row.input_digest)
        if matches[row_index] is None and candidates:  # Prefer a duplicate with equal targets.
            digests = [*map(hash_targets, dataset.targets[candidates[:_MAX_COMPARED_DUPLICATES]])]
            best = digests.index(row.target_digest) if row.target_digest in digests else 0
            matches[row_index] = candidates.pop(best)
    return matches


def match_stored_splits(
    run: RunDirectory, validated: ValidatedDataset
) -> tuple[SplitAssignment, list[str]]:
    """Assigns the splits of a stored run to the current rows. New rows are `unused`.

    Returns:
      The assignment, and the ids of the run's test samples that are missing or have changed.
    """
    dataset = validated.dataset
    splits = np.full(len(dataset.ids), "unused", "U10")
    test_matches = []
    for row, index in zip(run.rows, _match_stored_rows(run, validated), strict=True):
        if index is not None:
            splits[index] = row.split
        if row.split == "test":
            test_matches.append((row, index))
    expected_digests = [row.target_digest for row, _ in test_matches]
    if not any(expected_digests) and (run.path / "targets.csv").exists():
        scored_targets = files.read_targets(run.path / "targets.csv")[1]
        expected_digests = [hash_targets(scored_targets[i]) for i in range(len(test_matches))]
    missing_test_ids = [
        row.id
        for (row, index), expected in zip(test_matches, expected_digests, strict=True)
        if index is None or expected not in ("", hash_targets(dataset.targets[index]))
    ]
    group_ids = label_connected_components(validated.duplicate_ids, dataset.groups)
    return SplitAssignment(splits=splits, group_ids=group_ids), missing_test_ids


def reload_dataset(
    run: RunDirectory,
    path_overrides: Settings | None = None,
    data: Dataset | None = None,
    require_test_rows: bool = True,
) -> tuple[ValidatedDataset, SplitAssignment]:
    """Loads the current state of a stored run's dataset.

    Args:
      run: The stored run.
      path_overrides: New values of `RELOCATABLE_KEYS`, if the data has moved.
      data: The dataset, if the run was trained on arrays in memory.
      require_test_rows: Whether a missing or changed test sample is an error.

    Returns:
      The dataset, and the split that each of its rows has in the run.
    """
    path_overrides = dict(path_overrides or {})
    if invalid_keys := path_overrides.keys() - set(RELOCATABLE_KEYS):
        raise UserError(
            f"For a stored run, {format_names(RELOCATABLE_KEYS)} can change, but not"
            f" {format_names(invalid_keys)}."
        )
    target_names = run.manifest.target_names
    sections = ("data", plugins.get_config_prefix(run.config["data.name"]))
    settings = {key: value for key, value in run.settings.items() if key.split(".")[0] in sections}
    settings = loading.parse_settings(settings | {"data.split_file": None} | path_overrides)
    validated = load_dataset(settings, data, run)
    assignment, missing_test_ids = match_stored_splits(run, validated)
    has_same_targets = tuple(validated.dataset.target_names) == target_names
    if not has_same_targets or (missing_test_ids and require_test_rows):
        raise UserError(
            f"The test inputs or labels have changed since the run in {run.path} was trained"
            f" ({format_names(missing_test_ids, 3)}), so its test set cannot be scored again."
            " `evaluate --input` scores the current table."
        )
    return validated, assignment
