"""Builds the tables of `audit` (label errors) and `suggest` (active learning)."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rankmatch_jax.config import builders, loading, schema
from rankmatch_jax.config.components import DatasetInfo
from rankmatch_jax.data.config import DataConfig, SplitConfig
from rankmatch_jax.data.dataset import Dataset, FeatureColumn
from rankmatch_jax.data.decoding.input_spec import INPUT_SPECS, InputSpec
from rankmatch_jax.data.groups.detection import detect_group_rules
from rankmatch_jax.data.groups.group_rules import apply_group_rules
from rankmatch_jax.data.readers import custom, raw_inputs
from rankmatch_jax.data.samples import Inputs, Samples, get_part_values
from rankmatch_jax.data.splits import assign_splits, compute_split_hashes, hash_to_unit_interval
from rankmatch_jax.data.tables.file_resolver import infer_modality
from rankmatch_jax.data.tables.table import normalize_name
from rankmatch_jax.data.validation import ValidatedDataset, validate_dataset
from rankmatch_jax.diagnostics import active_learning, label_errors
from rankmatch_jax.experiments import data_loading
from rankmatch_jax.experiments.data_changes import DataChanges, find_data_changes
from rankmatch_jax.experiments.stored_probe import build_stored_probe
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.tasks import DISTRIBUTION, MULTILABEL, REGRESSION, TASKS, Task
from rankmatch_jax.utils.errors import UserError

MAX_SUGGESTION_COUNT = 2000
MIN_LABELS_TO_SPLIT = 5
TableRows = list[list[Any]]

log = logging.getLogger(__name__)


class TargetSchema(NamedTuple):
    """What a person is asked to label.

    Attributes:
      task: The task, or None if only the labels will determine it.
      names: The targets or classes; empty if the classes are not known yet.
      columns: The target columns of a label table: `names`, or one column of class names.
      is_ordered: Whether the run was given its classes in order, by `data.labels`.
    """

    task: Task | None
    names: Sequence[str]
    columns: Sequence[str]
    is_ordered: bool = False


def _get_target_schema(dataset: Dataset, is_ordered: bool = False) -> TargetSchema:
    columns, table_schema = dataset.target_names, dataset.table_schema
    if table_schema and len(table_schema.targets) == 1 and not dataset.task.is_regression:
        columns = table_schema.targets
    return TargetSchema(
        task=dataset.task, names=dataset.target_names, columns=columns, is_ordered=is_ordered
    )


def _declare_target_schema(config: DataConfig) -> TargetSchema:
    """Returns the schema that the `data` keys describe, for inputs that have no table yet."""
    columns = config.targets or ("label",)
    default_task = DISTRIBUTION if config.labels else REGRESSION if len(columns) == 1 else None
    task = TASKS[config.task] if config.task else default_task
    are_names = task is REGRESSION or len(columns) > 1
    names = config.labels or (columns if are_names else ())
    return TargetSchema(task=task, names=names, columns=columns)


@dataclasses.dataclass(frozen=True)
class LabelingContext:
    """A data set in its current state, with the probe that scores its rows.

    Attributes:
      validated: The data set.
      splits: `[rows]`, the split of each row.
      input_spec: How the inputs are decoded.
      target_schema: What a person is asked to label.
      probe: The unfitted probe.
      test_fraction: The fraction of new labels that training will assign to the test set.
      changes: How the data differs from the run's, if there is a run.
      probe_messages: How the probe differs from the run's, if there is a run.
    """

    validated: ValidatedDataset
    splits: np.ndarray
    input_spec: InputSpec
    target_schema: TargetSchema
    probe: GaussianProcessProbe
    test_fraction: float
    changes: DataChanges | None = None
    probe_messages: Sequence[str] = ()

    @property
    def training_indices(self) -> np.ndarray:
        return np.flatnonzero(np.isin(self.splits, ("labeled", "unlabeled")))

    @property
    def samples(self) -> Samples:
        return self.validated.make_samples(
            self.training_indices, np.flatnonzero(self.splits == "labeled"), self.input_spec
        )

    def get_inputs(self, indices: np.ndarray) -> Inputs:
        return self.validated.make_inputs(self.input_spec)[indices]


def create_context_from_run(
    run: RunDirectory, path_overrides: Mapping[str, Any] | None = None, data: Dataset | None = None
) -> LabelingContext:
    """Reloads a run's data. New and newly labeled rows get the split that a new run would assign.

    Args:
      run: The run.
      path_overrides: The new paths of data that has moved, by config key.
      data: The data set that was passed to `train`, if any.

    Returns:
      The current data, with the run's probe settings and encoder.
    """
    validated, stored = data_loading.reload_dataset(
        run, path_overrides, data, require_test_rows=False
    )
    dataset, splits = validated.dataset, stored.splits.copy()
    config = schema.build_dataclass(SplitConfig, "data", run.config, selection="random")
    if not config.split_file:
        current = assign_splits(dataset, validated.duplicate_ids, config, run.config["seed"]).splits
        is_reassigned = splits == "unused"
        if config.num_labeled is None and config.labeled_fraction >= 1:
            is_reassigned |= (splits == "unlabeled") & dataset.has_label
        holdout_groups = stored.group_ids[stored.get_indices("test", "validation")]
        is_reassigned &= ~np.isin(stored.group_ids, holdout_groups)
        splits = np.where(is_reassigned, current, splits)
    splits[(splits != "unused") & ~dataset.has_label] = "unlabeled"
    is_test_set_fixed = (
        "test" in (dataset.splits or ())
        or config.folds
        or config.split_file
        or dataset.has_label.all()
    )
    probe, probe_messages = build_stored_probe(run, DatasetInfo(dataset.task, dataset.modality))
    is_ordered = bool(run.manifest.table_schema and run.manifest.table_schema.labels)
    return LabelingContext(
        validated=validated,
        splits=splits,
        input_spec=run.manifest.input_spec,
        target_schema=_get_target_schema(dataset, is_ordered),
        probe=probe,
        test_fraction=0 if is_test_set_fixed else config.test_fraction,
        changes=find_data_changes(run, validated, stored.splits, splits),
        probe_messages=probe_messages,
    )


def log_differences(context: LabelingContext) -> None:
    """Warns if the data or the probe is not that of the run."""
    if context.changes:
        log.warning(
            "%s The output comes from a new probe on the current data, and does not describe the"
            " run's model or metrics.",
            context.changes.message,
        )
    for message in context.probe_messages:
        log.warning("%s", message)


def create_context_from_inputs(path: Path, settings: Mapping[str, Any]) -> LabelingContext:
    """Reads a directory of images or volumes, or a table whose targets may all be blank."""
    settings = loading.parse_settings(settings)
    data_config = schema.build_dataclass(DataConfig, "data", settings)
    split_config = schema.build_dataclass(SplitConfig, "data", settings)
    if path.is_dir():
        files, names = raw_inputs.list_input_files(path, None), data_config.targets or ("label",)
        dataset = Dataset(
            ids=[*map(str, files)],
            inputs=files,
            targets=np.full((len(files), len(names)), np.nan),
            target_names=names,
            task=REGRESSION,
            input_spec=INPUT_SPECS[infer_modality(files[0].name) or "image"](),
        )
        dataset = apply_group_rules(dataset, detect_group_rules(dataset, data_config), data_config)
        target_schema = _declare_target_schema(data_config)
    else:
        dataset = custom.read_custom(dataclasses.replace(data_config, file=str(path)))
        target_schema = _get_target_schema(dataset)
    validated = validate_dataset(dataset, min_label_count=0)
    dataset, seed = validated.dataset, schema.get_value(settings, "seed")
    splits = np.where(dataset.has_label, "labeled", "unlabeled")
    if dataset.has_label.sum() >= MIN_LABELS_TO_SPLIT:
        splits = assign_splits(dataset, validated.duplicate_ids, split_config, seed).splits
    dataset_info = DatasetInfo(dataset.task, dataset.modality)
    input_spec = validated.fit_input_spec(np.arange(len(splits)))
    return LabelingContext(
        validated=validated,
        splits=splits,
        input_spec=input_spec.replace_resize(settings.get("model.resize", "stretch")),
        target_schema=target_schema,
        probe=builders.build_diagnostic_probe(settings, dataset_info),
        test_fraction=split_config.test_fraction,
    )


def _replace_nans(values: np.ndarray) -> list[Any]:
    """Returns `values` as nested lists, with None for NaN."""
    return np.where(np.isnan(values), np.array(None), values).tolist()


class AuditResult(NamedTuple):
    """The labeled rows by descending label-error score.

    Attributes:
      indices: `[rows]`, into the data set.
      scores: `[rows]`, the label-error scores.
      predictions: `[rows, targets]`, from a probe that was not fitted on the row or its group.
    """

    indices: np.ndarray
    scores: np.ndarray
    predictions: np.ndarray


def audit_labels(context: LabelingContext) -> AuditResult:
    """Scores all labels. The probe is not fitted on test rows."""
    dataset, splits = context.validated.dataset, context.splits
    model = context.probe.fit(context.samples)
    predictions = np.full(dataset.targets.shape, np.nan)
    predictions[splits == "labeled"] = model.out_of_fold_predictions
    holdout = np.flatnonzero(np.isin(splits, ("test", "validation")))
    if len(holdout):
        predictions[holdout] = predict_dataset(model, context.get_inputs(holdout))
    indices = np.flatnonzero(~np.isnan(predictions).all(-1))
    vote_counts = (
        np.full(len(splits), np.nan) if dataset.vote_counts is None else dataset.vote_counts
    )
    scores = label_errors.compute_label_error_scores(
        dataset.task, dataset.targets[indices], predictions[indices], vote_counts[indices]
    )
    order = np.argsort(-scores, kind="stable")
    indices = indices[order]
    return AuditResult(indices=indices, scores=scores[order], predictions=predictions[indices])


def build_audit_table(context: LabelingContext, with_class_names: bool = False) -> TableRows:
    """Lists all labels by descending label-error score.

    Args:
      context: The data and the probe.
      with_class_names: Whether a categorical task gets the columns `given` and `expected`, which
        name the classes.

    Returns:
      The header, then a row per label: id, score, split, the given and the expected targets.
    """
    dataset, (indices, scores, predictions) = context.validated.dataset, audit_labels(context)
    names, targets = dataset.target_names, dataset.targets[indices]
    columns: dict[str, list[Any]] = {
        "id": [dataset.ids[index] for index in indices],
        "doubt": scores.tolist(),
        "role": context.splits[indices].tolist(),
    }
    if with_class_names and dataset.task.is_categorical:
        masks = {"given": targets == 1, "expected": dataset.task.compute_decisions(predictions)}
        for column_name, mask in masks.items():
            columns[column_name] = [";".join(itertools.compress(names, row)) for row in mask]
    for suffix, values in (("given", targets), ("expected", predictions)):
        column_names = [f"{name}_{suffix}" for name in names]
        columns |= zip(column_names, _replace_nans(values.T), strict=True)
    return _convert_to_rows(columns)


def _convert_to_rows(columns: Mapping[str, Sequence[Any]]) -> TableRows:
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _name_images(dataset: Dataset, part_name: str, table_directory: Path) -> list[str | None]:
    """Returns each row's path relative to `table_directory`, or its id if the image has no file."""
    sources = get_part_values(dataset.inputs, dataset.input_spec, part_name)
    return [
        os.path.relpath(source, table_directory)
        if isinstance(source, Path)
        else (None if source is None else sample_id)
        for sample_id, source in zip(dataset.ids, sources, strict=True)
    ]


def get_row_names(dataset: Dataset, table_directory: Path) -> Sequence[str]:
    """Returns the id that each row gets from a table of `build_sample_columns`."""
    parts = dataset.input_spec.spatial_parts
    columns = [_name_images(dataset, name, table_directory) for name in parts]
    return [next(filter(None, names), "") for names in zip(*columns, dataset.ids, strict=True)]


def select_rows_to_label(context: LabelingContext, count: int, table_directory: Path) -> np.ndarray:
    """Selects unlabeled rows: future training rows by active learning, future test rows at random.

    Args:
      context: The data and the probe.
      count: The maximum number of rows. A fraction `context.test_fraction` of them are test rows.
      table_directory: The directory of the label table, whose relative paths decide the split.

    Returns:
      Row indices, with the training rows first. No two rows are duplicates.
    """
    if not 0 < count <= MAX_SUGGESTION_COUNT:
        raise UserError(f"count={count} is invalid: expected 1 to {MAX_SUGGESTION_COUNT:,}.")
    dataset, duplicate_ids = context.validated.dataset, context.validated.duplicate_ids
    has_labeled_duplicate = np.isin(duplicate_ids, duplicate_ids[context.splits == "labeled"])
    candidates = np.flatnonzero((context.splits == "unlabeled") & ~has_labeled_duplicate)
    candidates = np.sort(candidates[np.unique(duplicate_ids[candidates], return_index=True)[1]])
    if not len(candidates):
        raise UserError(
            "Every sample has a label. Add images to data.dir, or rows with blank targets"
            " (NA for data.task=multilabel, where a blank is a negative)."
        )
    keys = dataset.split_keys or get_row_names(dataset, table_directory)
    hashes = compute_split_hashes(keys, dataset.groups or [""] * len(keys))
    is_test = hashes[candidates] < context.test_fraction
    test, candidates = candidates[is_test], candidates[~is_test]
    test_count = max(round(context.test_fraction * count), count - len(candidates))
    test = test[np.argsort(hash_to_unit_interval(keys, "suggested")[test])][:test_count]
    training = context.training_indices
    selected = active_learning.select_samples(
        context.probe, context.samples, np.searchsorted(training, candidates), count - len(test)
    )
    return np.concatenate([training[selected], test])


def _format_feature_columns(
    vectors: np.ndarray, features: Sequence[FeatureColumn]
) -> dict[str, list[Any]]:
    """Converts feature vectors back to table columns, with one-hot blocks as category names."""
    if not features:
        return {f"feature_{index}": cells for index, cells in enumerate(_replace_nans(vectors.T))}
    columns = {}
    for feature in features:
        block, vectors = np.split(vectors, [len(feature.names)], axis=1)
        if feature.categories:
            columns[feature.name] = [
                next(itertools.compress(feature.categories, row == 1), None) for row in block
            ]
        else:
            columns[feature.name] = _replace_nans(block[:, 0])
    return columns


class SampleColumns(NamedTuple):
    """The columns of a label table other than its targets. Each field has cells by column name.

    Attributes:
      ids: The id column, for feature vectors.
      images: The paths of each image or volume input; None where it is absent.
      features: The feature or metadata columns.
      groups: The group column, if a row has a group.
    """

    ids: dict[str, list[Any]]
    images: dict[str, list[Any]]
    features: dict[str, list[Any]]
    groups: dict[str, list[Any]]


def make_unique_name(name: str, other_names: Collection[str]) -> str:
    """Appends underscores to a column's name until it differs from `other_names`."""
    normalized_names = set(map(normalize_name, other_names))
    while normalize_name(name) in normalized_names:
        name += "_"
    return name


def build_sample_columns(
    context: LabelingContext, indices: np.ndarray, table_directory: Path
) -> SampleColumns:
    """Returns the cells of the rows at `indices`, with paths relative to `table_directory`.

    Args:
      context: The dataset and its target schema.
      indices: The dataset rows, `[rows]`.
      table_directory: The directory that paths are relative to.
    """
    dataset = context.validated.dataset.select_rows(indices)
    spec, target_schema = dataset.input_spec, context.target_schema
    target_names = {*target_schema.names, *target_schema.columns}
    columns = SampleColumns(ids={}, images={}, features={}, groups={})
    if not spec.is_spatial:
        columns.ids[make_unique_name("id", target_names)] = list(dataset.ids)
    for name, part in spec.parts.items():
        if part.is_spatial:
            column_name = make_unique_name(name or "image", target_names)
            columns.images[column_name] = _name_images(dataset, name, table_directory)
        else:
            vectors = get_part_values(dataset.inputs, spec, name)
            columns.features.update(_format_feature_columns(vectors, dataset.features))
    if dataset.groups and any(dataset.groups):
        column_by_role = dataset.table_schema.column_by_role if dataset.table_schema else {}
        name = make_unique_name(column_by_role.get("group", "group"), target_names)
        columns.groups[name] = list(dataset.groups)
    return columns


def build_suggestion_table(columns: SampleColumns, target_schema: TargetSchema) -> TableRows:
    """Builds a table with blank targets, which the `custom` reader accepts once they are filled."""
    inputs = columns.ids | columns.images | columns.features
    # In a multi-label table a blank can be a negative, so an unfilled row is marked as missing.
    blank = "NA" if target_schema.task is MULTILABEL else None
    blanks = [blank] * len(next(iter(inputs.values())))
    return _convert_to_rows(inputs | dict.fromkeys(target_schema.columns, blanks) | columns.groups)
