"""Reads the inputs of a `MultiInputSpec` from a mapping, a table or a directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.decoding.input_spec import METADATA_INPUT, InputSpec, MultiInputSpec
from rankmatch_jax.data.decoding.sources import Modality
from rankmatch_jax.data.readers import raw_inputs
from rankmatch_jax.data.tables import input_inference, named_columns, path_patterns
from rankmatch_jax.data.tables.file_resolver import FileResolver, infer_modality
from rankmatch_jax.data.tables.input_columns import RawInputs
from rankmatch_jax.data.tables.table import Table
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.utils.errors import UserError, format_names


def convert_metadata(source: Any) -> Table:
    """Converts a data frame, a series, a mapping of columns, or an array of rows to a table."""
    import pandas as pd

    frame = pd.DataFrame(source).infer_objects().reset_index(drop=True)
    if isinstance(frame.columns, pd.RangeIndex):
        frame = frame.add_prefix("feature_")
    return raw_inputs.convert_to_table(frame)


def _read_optional_images(name: str, source: Any, modality: Modality | None) -> RawInputs:
    """Reads files or arrays, of which None, NaN and "" are absent. Infers a None `modality`."""
    if raw_inputs.is_path(source) or not hasattr(source, "__len__"):
        raise UserError(
            f"The input '{name}' is {source!r}; expected one file or array for each row."
        )
    items = list(source)
    indices = [
        index
        for index, item in enumerate(items)
        if (str(item) if raw_inputs.is_path(item) else np.ndim(item))
    ]
    present = [items[index] for index in indices]
    modality = modality or (raw_inputs.infer_input_modality(present) if present else "image")
    inputs = raw_inputs.read_inputs(present, modality)
    ids, values = [*map(str, range(len(items)))], [None] * len(items)
    for index, file_name, value in zip(indices, inputs.ids, inputs.values, strict=True):
        ids[index], values[index] = file_name if isinstance(value, Path) else ids[index], value
    return RawInputs(modality, ids, values, sample_keys=ids, issues={})


def read_mapping(
    source: Mapping[str, Any], features: Sequence[FeatureColumn], modality: Modality | None = None
) -> RawInputs:
    """Reads named inputs in memory.

    Args:
      source: Files or arrays by input name, and under `METADATA_INPUT` any metadata.
      features: The columns of the metadata.
      modality: Of the files or arrays; by default inferred.

    Returns:
      One tuple per row, with the metadata last.
    """
    parts = {
        name: _read_optional_images(name, value, modality)
        for name, value in source.items()
        if name != METADATA_INPUT
    }
    if not parts or not all(isinstance(name, str) and name for name in parts):
        raise UserError(
            f"inputs has the keys {list(source)}; expected the names of image or volume inputs."
        )
    if features:
        table = convert_metadata(source[METADATA_INPUT])
        parts[METADATA_INPUT] = named_columns.read_metadata(table, features)
    row_counts = {name: len(part.ids) for name, part in parts.items()}
    if len(set(row_counts.values())) > 1:
        raise UserError(f"The inputs have the row counts {row_counts}; expected equal counts.")
    indices = range(max(row_counts.values()))
    return named_columns.combine_inputs(parts, [f"row {index}" for index in indices], indices)


def infer_metadata_features(*sources: Any) -> tuple[FeatureColumn, ...]:
    """Returns the encoding of the columns that the metadata `sources` have together."""
    import pandas as pd

    table = convert_metadata(pd.concat(map(pd.DataFrame, sources), ignore_index=True))
    return tuple(map(input_inference.make_metadata_feature, table.columns))


def locate_file_columns(
    table: Table, input_spec: InputSpec, schema: TableSchema | None, directories: Sequence[Path]
) -> tuple[tuple[str, ...], FileResolver]:
    """Returns the table's column or pattern for each spatial part, and the resolver of its files.

    Args:
      table: The table.
      input_spec: Of the model.
      schema: Of the model's training table. Without one, columns are named as the parts are.
      directories: The directories to search after the table's.
    """
    names = schema.file_columns if schema else tuple(input_spec.spatial_parts)
    if len(input_spec.spatial_parts) == 1:
        if names and names[0]:
            schema = schema or TableSchema(column_by_role={"image": names[0]})
        name, resolver = raw_inputs.locate_files(table, schema, directories)
        return (name,), resolver
    cells = [cell for name in names for cell in table[name].unique_values[:100]]
    resolvers = [FileResolver(table.directory, directory) for directory in [None, *directories]]
    return names, raw_inputs.select_resolver(resolvers, cells)


def _read_directory(directory: Path, patterns: Sequence[str], modality: Modality) -> RawInputs:
    files = [file.as_posix() for file in raw_inputs.list_input_files(directory, modality)]
    rows = path_patterns.group_files(patterns, files)
    if not rows:
        raise UserError(f"No file in {directory} matches {format_names(patterns)}.")
    columns = zip(named_columns.list_input_names(patterns), zip(*rows, strict=True), strict=True)
    first_files = [Path(next(filter(None, row))) for row in rows]
    ids = [file.relative_to(directory).as_posix() for file in first_files]
    return read_mapping(dict(columns), (), modality)._replace(ids=ids)


def read_model_inputs(
    source: Any,
    input_spec: InputSpec,
    features: Sequence[FeatureColumn] = (),
    schema: TableSchema | None = None,
    directories: Sequence[Path] = (),
) -> RawInputs:
    """Reads the inputs for a trained model.

    Args:
      source: As for `raw_inputs.read_inputs`. For named inputs, a table, a data frame, a mapping
        as for `read_mapping`, or a directory if path patterns give all inputs.
      input_spec: Of the model.
      features: The columns that the model reads as features or metadata.
      schema: The schema of its training table.
      directories: Additional directories to search for the files that a table names.

    Returns:
      One input per row or sample, in the order of `source`.
    """
    if not isinstance(input_spec, MultiInputSpec):
        return raw_inputs.read_inputs(source, input_spec.modality, features, schema, directories)
    if isinstance(source, Mapping):
        if source.keys() != input_spec.parts.keys():
            raise UserError(f"inputs has the keys {list(source)}; expected {[*input_spec.parts]}.")
        ordered = {name: source[name] for name in input_spec.parts}
        return read_mapping(ordered, features, input_spec.modality)._replace(multi_spec=input_spec)
    path = Path(source) if raw_inputs.is_path(source) else None
    if path and not path.exists():
        raise UserError(f"The file or directory {path} does not exist.")
    names = schema.file_columns if schema else tuple(input_spec.spatial_parts)
    if path and path.is_dir() and not features and path_patterns.can_group_files(names):
        return _read_directory(path, names, input_spec.modality)._replace(multi_spec=input_spec)
    feature_names = [feature.name for feature in features]
    is_table_file = path and path.is_file() and not infer_modality(path.name)
    if not is_table_file and not raw_inputs.is_data_frame(source):
        raise UserError(
            f"This model reads several inputs, but got {path or f'a {type(source).__name__}'};"
            f" expected a table with {format_names([*names, *feature_names], 30)}, in which a cell"
            f" may be blank, or in Python a dict with the keys {[*input_spec.parts]}."
        )
    table = raw_inputs.load_input_table(source, feature_names, schema)
    names, resolver = locate_file_columns(table, input_spec, schema, directories)
    inputs = named_columns.read_named_inputs(table, names, features, resolver)
    return inputs._replace(multi_spec=input_spec)
