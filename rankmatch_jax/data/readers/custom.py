"""Reads a user's table of images, volumes or features."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.data import classes
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, MetadataColumn
from rankmatch_jax.data.groups.detection import detect_group_rules
from rankmatch_jax.data.groups.group_rules import apply_group_rules
from rankmatch_jax.data.readers.unlisted_files import append_unlisted_files
from rankmatch_jax.data.tables import (
    dataset_builder,
    input_inference,
    label_studio,
    loaders,
    schema_inference,
)
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.layout import ParseOptions
from rankmatch_jax.data.tables.table import Column, Table, normalize_name
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.utils.errors import UserError


def _resolve_paths(column: Column, resolver: FileResolver) -> list[str]:
    """Returns each row's real path or "", or [] if `column` does not name files."""
    score, match_count = input_inference.score_file_column(column, resolver)
    # Numbers match file stems by coincidence, unless the header says that they are images.
    if not match_count or (not column.parse_errors and score <= 2):
        return []
    files = {cell: resolver.resolve_file(cell) for cell in column.unique_values}
    real_paths = {cell: os.path.realpath(file) for cell, file in files.items() if file}
    return [real_paths.get(cell, "") for cell in column.non_missing_cells]


def attach_metadata(
    dataset: Dataset, table: Table, resolver: FileResolver, indices: Sequence[int]
) -> Dataset:
    """Attaches the columns that the model does not read, for group detection.

    Args:
      dataset: The samples built from `table`.
      table: Its columns that differ between the rows of one sample are omitted.
      resolver: Resolves the columns that name files.
      indices: The index of each sample's first row in `table`.

    Returns:
      `dataset` with its `metadata` set.
    """
    schema = dataset.table_schema or TableSchema(column_by_role={})
    used_names = {*schema.targets, *schema.pivot_columns, *schema.file_columns}
    used_names |= set(dataset.target_names)
    used_names |= {feature.name for feature in dataset.features}
    used_names |= {n for role, n in schema.column_by_role.items() if role not in ("id", "group")}
    key_name = schema.column_by_role.get("image", schema.column_by_role.get("id"))
    sample_keys = (
        table[key_name].cells if key_name is not None and len(indices) < len(table) else ()
    )
    metadata = []
    for column in (column for column in table.columns if column.name not in used_names):
        cells = column.non_missing_cells
        if len(set(zip(sample_keys, cells, strict=False))) > len(set(sample_keys)):
            continue
        paths = _resolve_paths(column, resolver) if dataset.input_spec.is_spatial else []
        if paths or schema.ignored.get(column.name) != "data.ignore":
            normalized = {cell: normalize_name(cell) for cell in set(cells)}
            values = [normalized[cells[index]] for index in indices]
            paths = paths and [paths[index] for index in indices]
            metadata.append(MetadataColumn(name=column.name, values=values, paths=paths))
    return dataclasses.replace(dataset, metadata=metadata)


def _build_dataset(table: Table, schema: TableSchema, resolver: FileResolver) -> Dataset:
    dataset = dataset_builder.build_dataset(table, schema, resolver)
    index_by_location = {table.format_location(i): i for i in reversed(range(len(table)))}
    indices = [index_by_location[location] for location in dataset.row_locations]
    dataset = attach_metadata(dataset, table, resolver, indices)
    if dataset.input_spec.is_spatial:
        return append_unlisted_files(dataset, table, resolver)
    return dataset


def _assign_group_column(schema: TableSchema, name: str) -> TableSchema:
    other_roles = {role: n for role, n in schema.column_by_role.items() if n != name}
    return dataclasses.replace(
        schema,
        column_by_role=other_roles | {"group": name},
        features=tuple(feature for feature in schema.features if feature.name != name),
        ignored={n: reason for n, reason in schema.ignored.items() if n != name},
    )


def read_custom(config: DataConfig, schema: TableSchema | None = None) -> Dataset:
    """Reads `data.file` with a stored `schema`, or else infers one and detects hidden groups."""
    if config.file is None:
        raise UserError("data.file is not set; expected a table: --config.data.file=FILE.")
    path, directory = Path(config.file), Path(config.dir) if config.dir else None
    if directory is not None and not directory.is_dir():
        raise UserError(f"data.dir is '{directory}'; expected an existing directory.")
    resolver = FileResolver(path.parent, directory)
    if schema is not None:
        table = loaders.load_table(path, schema.targets, schema.parse_options, resolver)
        table = table.add_missing_tokens(schema.missing, schema.labels)
        return _build_dataset(table, schema, resolver)
    options = ParseOptions(encoding=config.encoding)
    table = loaders.load_table(path, (*config.targets, *config.raters), options, resolver)
    config = label_studio.apply_settings(config, table.settings)
    table = table.add_missing_tokens(config.missing, config.labels)
    schema = schema_inference.infer_table_schema(table, config, resolver)
    dataset = _build_dataset(table, schema, resolver)
    if dataset.issues:
        return dataset
    rules = detect_group_rules(dataset, config)
    feature_names = set(map(normalize_name, config.feature_columns))
    is_column = rules and rules[0].kind == "column"
    is_group_column = is_column and normalize_name(rules[0].value) not in feature_names
    if is_group_column and "group" not in schema.column_by_role:
        schema = _assign_group_column(schema, rules[0].value)
        if dataset.input_spec.is_spatial or schema.features:
            # The schema now records the first rule, as its group column.
            dataset, rules = _build_dataset(table, schema, resolver), rules[1:]
    return classes.infer_classification(apply_group_rules(dataset, rules, config), config.task)
