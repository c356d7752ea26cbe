"""Builds a `Dataset` from arrays, data frames, and lists or directories of files."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data import classes
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, FeatureColumn
from rankmatch_jax.data.decoding.input_spec import METADATA_INPUT
from rankmatch_jax.data.readers import named_inputs
from rankmatch_jax.data.readers.custom import attach_metadata
from rankmatch_jax.data.readers.raw_inputs import (
    convert_to_table,
    infer_input_modality,
    is_data_frame,
    is_path,
    read_inputs,
)
from rankmatch_jax.data.tables import (
    dataset_builder,
    input_columns,
    input_inference,
    loaders,
    named_columns,
)
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.input_columns import RawInputs
from rankmatch_jax.data.tables.table import Column, Table, get_names
from rankmatch_jax.data.tables.table_schema import Role, TableSchema
from rankmatch_jax.data.tables.target_inference import infer_target_format
from rankmatch_jax.tasks import TASKS
from rankmatch_jax.utils.errors import UserError, make_unknown_name_error, raise_issues


def _select_input_columns(
    table: Table, image_column: str | Sequence[str] | None, feature_columns: Sequence[str]
) -> tuple[Sequence[str], tuple[FeatureColumn, ...]]:
    """Returns a table's file columns and features, which are inferred unless they are given."""
    if isinstance(image_column, str):
        image_column = input_inference.split_file_columns(table, image_column, is_pattern=False)
    elif image_column is None:
        column = input_inference.find_file_column(table.columns, FileResolver(table.directory))
        image_column = [column.name] if column else []
    columns = [table[name] for name in feature_columns]
    if image_column:
        return image_column, tuple(map(input_inference.make_metadata_feature, columns))
    id_column = input_inference.find_id_column(table.columns)
    features = tuple(map(input_inference.make_feature_column, columns))
    features = features or input_inference.select_feature_columns(
        c for c in table.columns if c is not id_column
    )
    if not features:
        raise UserError(f"{table.name} has no file column and no feature column.")
    return (), features


def _read_table_inputs(
    table: Table, file_columns: Sequence[str], features: Sequence[FeatureColumn]
) -> RawInputs:
    """Returns a table's files with any metadata, or its feature vectors if it has no files."""
    if file_columns:
        resolver = FileResolver(table.directory)
        return named_columns.read_named_inputs(table, file_columns, features, resolver)
    id_column = input_inference.find_id_column(table.columns)
    return input_columns.read_vector_inputs(table, features, id_column, range(len(table)))


def _read_mapping_inputs(
    inputs: Mapping[str, Any], unlabeled: Any
) -> tuple[RawInputs, Sequence[FeatureColumn]]:
    """Returns named inputs and their metadata columns, with the categories of both arguments."""
    features: Sequence[FeatureColumn] = ()
    if METADATA_INPUT in inputs:
        mappings = [m for m in (inputs, unlabeled) if isinstance(m, Mapping)]
        sources = [m[METADATA_INPUT] for m in mappings if METADATA_INPUT in m]
        features = named_inputs.infer_metadata_features(*sources)
    return named_inputs.read_mapping(inputs, features), features


def _is_tag_list(row: Any) -> bool:
    is_text_list = isinstance(row, list | tuple) and all(isinstance(tag, str) for tag in row)
    return is_text_list or isinstance(row, set | frozenset)


def make_target_columns(
    targets: Any, names: Sequence[str] | None, is_multilabel: bool = False
) -> list[Column]:
    """Converts an array, a series or a data frame to columns, renamed to `names` if given.

    With `is_multilabel`, a row may be a set or a list of tags, and None or NaN means unknown.

    Args:
      targets: `[rows]` or `[rows, targets]` values.
      names: One name for each column, or None.
      is_multilabel: Whether `data.task` is `multilabel`.
    """
    import pandas as pd

    if is_multilabel and not is_data_frame(targets) and any(map(_is_tag_list, targets)):
        targets = pd.Series(
            [json.dumps([*map(str, row)]) if _is_tag_list(row) else row for row in targets]
        )
    if is_data_frame(targets) or isinstance(targets, pd.Series):
        frame = pd.DataFrame(targets)
    else:
        array = np.asarray(targets)
        frame = pd.DataFrame(array.reshape(len(array), -1)).infer_objects()
    if names is not None and len(names) != frame.shape[1]:
        raise UserError(f"There are {len(names)} target names; expected {frame.shape[1]}.")
    if names is None and isinstance(frame.columns, pd.RangeIndex):
        names = [f"target_{index}" for index in range(frame.shape[1])]
    frame = frame if names is None else frame.set_axis(list(names), axis=1)
    if is_multilabel:  # An empty cell could be read as a negative.
        frame = frame.astype(object).where(frame.notna(), "n/a")
    return list(loaders.convert_data_frame(frame.reset_index(drop=True)).columns)


def build_dataset_from_columns(
    name: str,
    inputs: RawInputs,
    target_columns: Sequence[Column],
    config: DataConfig,
    column_by_role: Mapping[Role, Column],
) -> Dataset:
    """Builds a data set with one sample per input.

    Args:
      name: The name of the data in messages.
      inputs: The inputs.
      target_columns: The targets, with one row per input.
      config: Supplies `task` and `labels`.
      column_by_role: The split and group columns, if there are any.

    Returns:
      The data set, without a table schema.
    """
    indices, columns = range(len(inputs.ids)), [*target_columns, *column_by_role.values()]
    for column in columns:
        if len(column.content) != len(indices):
            raise UserError(
                f"'{column.name}' has {len(column.content)} rows; expected one row for each of"
                f" {len(indices)} inputs."
            )
    if config.task not in (None, *TASKS):
        raise make_unknown_name_error("data.task", str(config.task), TASKS)
    if config.task is None and len(target_columns) == 1 and target_columns[0].is_numeric:
        config = dataclasses.replace(config, task="regression")
    # Arrays encode a missing value as NaN, so sentinel detection is disabled.
    config = dataclasses.replace(config, missing=("nan",))
    schema = TableSchema(
        column_by_role={role: column.name for role, column in column_by_role.items()},
        targets=tuple(get_names(target_columns)),
        form=infer_target_format(target_columns, config),
        labels=config.labels,
        is_classification=config.task == "classification",
    )
    table = Table(name, Path(), columns, line_numbers=indices, positions=indices)
    inputs = inputs._replace(sample_keys=indices)
    dataset = dataset_builder.build_dataset(table, schema, FileResolver(Path()), inputs)
    dataset = dataclasses.replace(dataset, table_schema=None)
    return classes.infer_classification(dataset, config.task)


def _append_unlabeled(dataset: Dataset, source: Any, first_id: int) -> Dataset:
    """Appends the new inputs of `source`. If ids collide, numbers them from `first_id`."""
    inputs = named_inputs.read_model_inputs(source, dataset.input_spec, dataset.features)
    raise_issues(list(inputs.issues.values()))
    paths = {value for value in dataset.inputs if isinstance(value, Path)}
    indices = [i for i, v in enumerate(inputs.values) if not (isinstance(v, Path) and v in paths)]
    ids = [inputs.ids[index] for index in indices]
    if set(ids) & set(dataset.ids):
        ids = [str(first_id + index) for index in indices]
    return dataset.append_unlabeled(ids, [inputs.values[index] for index in indices])


def from_arrays(
    inputs: Any,
    targets: Any,
    *,
    unlabeled: Any = None,
    target_names: Sequence[str] | None = None,
    task: Any = None,
    splits: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
    image_column: str | Sequence[str] | None = None,
    feature_columns: Sequence[str] = (),
) -> Dataset:
    """Builds a data set from data in memory.

    Args:
      inputs: Feature vectors `[n, features]`, images `[n, height, width]` or
        `[n, height, width, channels]`, volumes `[n, x, y, z, 1]`, a list of files, a directory (its
        files in sorted order), or a data frame or table of features or of file names. A dict gives
        several inputs by name, each a list or array with None for an absent image, and under
        "metadata" a data frame or an array of numbers and categories.
      targets: Regression targets `[n]`, vote counts or label distributions `[n, classes]`, or class
        names, as an array, a series or a data frame. A row of NaN is unlabeled.
      unlabeled: Additional inputs without targets.
      target_names: One name per column of `targets`.
      task: "distribution", "regression", "classification" or "multilabel"; by default inferred
        from `targets`. Multi-label targets are `[n, labels]` of 0 and 1, or a list of tags per row.
      splits: "train", "validation", "test" or "" for each of the `n` rows.
      groups: A group name for each of the `n` rows. A group stays within one split.
      image_column: The file columns of a data frame or table; by default one is inferred.
      feature_columns: Its columns that the model reads beside the files, or as its only features.

    Returns:
      The data set. Its ids are file names, a data frame's index, or row numbers.
    """
    is_table = is_data_frame(inputs) or (is_path(inputs) and not os.path.isdir(inputs))
    table = convert_to_table(inputs) if is_table else None
    features: Sequence[FeatureColumn] = ()
    if table is not None:
        combined = table
        if is_data_frame(inputs) and is_data_frame(unlabeled):  # Categories come from both frames.
            import pandas as pd

            combined = convert_to_table(pd.concat([inputs, unlabeled], ignore_index=True))
        names = feature_columns.split(",") if isinstance(feature_columns, str) else feature_columns
        file_columns, features = _select_input_columns(combined, image_column, names)
        raw_inputs = _read_table_inputs(table, file_columns, features)
    elif image_column or len(feature_columns):
        raise UserError(
            "image_column and feature_columns name columns, but inputs is a"
            f" {type(inputs).__name__}; expected a data frame or a table."
        )
    elif isinstance(inputs, Mapping):
        raw_inputs, features = _read_mapping_inputs(inputs, unlabeled)
    else:
        raw_inputs = read_inputs(inputs, infer_input_modality(inputs))
    values_by_role: dict[Role, Sequence[str] | None] = {"split": splits, "group": groups}
    column_by_role = {
        role: make_target_columns(np.array(list(values), object), [f"<{role}>"])[0]
        for role, values in values_by_role.items()
        if values is not None
    }
    target_columns = make_target_columns(targets, target_names, task == "multilabel")
    dataset = build_dataset_from_columns(
        "the data", raw_inputs, target_columns, DataConfig(task=task), column_by_role
    )
    raise_issues(dataset.issues)
    dataset = dataclasses.replace(dataset, features=features)
    if table is not None:
        indices = [index for index in range(len(table)) if index not in raw_inputs.issues]
        dataset = attach_metadata(dataset, table, FileResolver(table.directory), indices)
    if unlabeled is not None and (isinstance(unlabeled, os.PathLike) or len(unlabeled)):
        dataset = _append_unlabeled(dataset, unlabeled, first_id=len(raw_inputs.ids))
    if len(set(dataset.ids)) < len(dataset.ids):
        return dataclasses.replace(dataset, ids=[*map(str, range(len(dataset.ids)))])
    return dataset
