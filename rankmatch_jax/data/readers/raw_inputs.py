"""Reads inputs without targets from a directory, a file, a table, a list or an array."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.decoding.input_spec import INPUT_SPECS
from rankmatch_jax.data.decoding.sources import Modality
from rankmatch_jax.data.readers import matrices
from rankmatch_jax.data.tables import file_resolver, input_columns, input_inference, layout, loaders
from rankmatch_jax.data.tables.file_resolver import SUFFIXES, FileResolver, infer_modality
from rankmatch_jax.data.tables.input_columns import RawInputs
from rankmatch_jax.data.tables.table import Table
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.utils.errors import DataIssue, UserError

_MODALITY_BY_RANK: dict[int, Modality] = {1: "vector", 2: "image", 3: "image", 4: "volume"}


@dataclasses.dataclass(frozen=True)
class _RelativePaths(Sequence[Path]):
    """The paths `directory / name`, created on access, since a `Path` is larger than its name."""

    directory: Path
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.directory / name for name in self.names[index]]
        return self.directory / self.names[index]


def is_data_frame(value: Any) -> bool:
    """Returns whether `value` is a data frame, without importing pandas."""
    return hasattr(value, "columns") and hasattr(value, "index")


def is_path(value: Any) -> bool:
    """Returns whether `value` is a string or a path object."""
    return isinstance(value, str | os.PathLike)


def contains_images(value: Any) -> bool:
    """Returns whether `value` is a path, or a sequence of paths, images or volumes."""
    if isinstance(value, Mapping):
        return any(map(contains_images, value.values()))
    if isinstance(value, list | tuple) or hasattr(value, "tolist"):
        first_item = next(iter(value), 0)
        return is_path(first_item) or np.ndim(first_item) > 1
    return is_path(value)


def convert_to_table(
    source: Any, required_names: Sequence[str] = (), schema: TableSchema | None = None
) -> Table:
    """Loads a table.

    Args:
      source: A data frame or a file path.
      required_names: Column names that the table has, which select a workbook's sheet.
      schema: The schema of the training table, which supplies the parse options.

    Returns:
      The table.
    """
    if is_data_frame(source):
        return loaders.convert_data_frame(source)
    path, options = Path(source), schema.parse_options if schema else layout.DEFAULT_OPTIONS
    return loaders.load_table(path, required_names, options, FileResolver(path.parent, path.parent))


def load_input_table(
    source: Any, required_names: Sequence[str], schema: TableSchema | None
) -> Table:
    """Calls `convert_to_table`, and applies the missing-value tokens of `schema`.

    Args:
      source: A table's path, or a data frame.
      required_names: The columns that select a workbook's sheet.
      schema: The schema of the training table, if there was one.
    """
    table = convert_to_table(source, required_names, schema)
    if schema is None:
        return table
    return table.add_missing_tokens(schema.missing).restore_positive_codes(schema.missing_exempt)


def _list_input_file_names(directory: Path, modality: Modality | None) -> list[str]:
    all_files = file_resolver.list_files(directory)
    modalities = [modality] if modality else list(SUFFIXES)
    files = max(([f for f in all_files if infer_modality(f) == m] for m in modalities), key=len)
    if not files:
        suffixes = ", ".join(SUFFIXES[modalities[0]])
        raise UserError(f"{directory} has no {modalities[0]} files; expected any of {suffixes}.")
    return files


def list_input_files(directory: Path, modality: Modality | None) -> list[Path]:
    """Lists the files of `modality` below `directory`; for None, of the most common modality."""
    return [*map(Path, _list_input_file_names(directory, modality))]


def infer_input_modality(inputs: Any) -> Modality:
    """Returns the modality of a directory, a list of files or an array."""
    items = list_input_files(Path(inputs), None) if is_path(inputs) else inputs
    first_item: Any = next(iter(items), None)
    if is_path(first_item):
        return infer_modality(str(first_item)) or "image"
    if np.ndim(first_item) not in _MODALITY_BY_RANK:
        raise UserError(
            f"inputs has shape {np.shape(inputs)}; expected vectors, images or volumes."
        )
    return _MODALITY_BY_RANK[np.ndim(first_item)]


def select_resolver(resolvers: Sequence[FileResolver], cells: Sequence[str]) -> FileResolver:
    """Returns the first of `resolvers` that resolves the most `cells`."""
    counts = []
    for resolver in resolvers:
        counts.append(sum(bool(resolver.resolve_file(cell)) for cell in cells))
        if counts[-1] == len(cells):
            break
    return resolvers[counts.index(max(counts))]


def locate_files(
    table: Table, schema: TableSchema | None, directories: Sequence[Path]
) -> tuple[str, FileResolver]:
    """Finds a table's file column and the directory of its files.

    Args:
      table: The table.
      schema: The schema of the training table, whose file column takes precedence.
      directories: The directories to search after the table's.

    Returns:
      The column name, and the resolver of the first directory with the most matches.
    """
    name = schema.column_by_role.get("image", "image") if schema else "image"
    candidates = []
    for directory in [None, *directories]:
        resolver = FileResolver(table.directory, directory)
        column = table.find_column(name) or input_inference.find_file_column(
            table.columns, resolver
        )
        if column is not None:
            is_resolved = [bool(resolver.resolve_file(cell)) for cell in column.unique_values[:200]]
            candidates.append((sum(is_resolved), column.name, resolver))
            if all(is_resolved):
                break
    if not candidates:
        raise UserError(
            f"No column of {table.name} names files. Set --config.data.dir to their directory."
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _read_array_inputs(source: Any, modality: Modality) -> RawInputs:
    values: Any
    if INPUT_SPECS[modality]().is_spatial:
        values = [Path(item) if is_path(item) else np.asarray(item) for item in source]
        ids = [v.as_posix() if isinstance(v, Path) else str(i) for i, v in enumerate(values)]
        return RawInputs(modality, ids, values, sample_keys=range(len(ids)), issues={})
    try:
        values = np.atleast_2d(np.asarray(source, np.float64))
    except (TypeError, ValueError) as error:
        raise UserError(f"Feature vectors must be numeric: {error}.") from error
    indices = np.flatnonzero(np.isinf(values).reshape(len(values), -1).any(-1)).tolist()
    issues = {index: DataIssue("a feature is infinite", f"row {index}") for index in indices}
    ids = [*map(str, range(len(values)))]
    return RawInputs(modality, ids, values, sample_keys=range(len(ids)), issues=issues)


def _list_file_inputs(path: Path, modality: Modality, schema: TableSchema | None) -> RawInputs:
    if not path.is_dir():
        return RawInputs(modality, [path.name], [path], sample_keys=range(1), issues={})
    files = _list_input_file_names(path, modality)
    if schema:
        files = [f for f in files if schema.matches_image_pattern(f.removeprefix("./"))] or files
    prefix = os.path.join(path, "")
    ids = [file.removeprefix(prefix) for file in files]
    return RawInputs(modality, ids, _RelativePaths(path, ids), range(len(ids)), issues={})


def read_inputs(
    source: Any,
    modality: Modality,
    features: Sequence[FeatureColumn] = (),
    schema: TableSchema | None = None,
    directories: Sequence[Path] = (),
) -> RawInputs:
    """Reads the inputs for a model.

    Args:
      source: A directory, a file, a data frame, a list or an array.
      modality: The modality of the model's inputs.
      features: The columns that the model reads, if it was trained on a table of features.
      schema: The schema of its training table.
      directories: Additional directories to search for the files that a table names.

    Returns:
      One input per row or file, in the order of `source`.
    """
    is_spatial = INPUT_SPECS[modality]().is_spatial
    if is_path(source):
        path = Path(source)
        if not path.exists():
            raise UserError(f"The file or directory {path} does not exist.")
        is_table = not path.is_dir() and not infer_modality(path.name)
        if is_spatial and not is_table:
            return _list_file_inputs(path, modality, schema)
        if not is_spatial and path.suffix.lower() in matrices.SUFFIXES:
            (vectors,) = matrices.read_matrices(path, matrices.FEATURE_KEYS)
            return _read_array_inputs(vectors, modality)
        if not is_spatial and not (is_table and features):
            alternative = "a table with its columns, or " if features else ""
            raise UserError(
                f"This model reads feature vectors, but the input is {path}; expected"
                f" {alternative}a .mat, .npz or .npy file."
            )
    elif not (is_data_frame(source) and (features or is_spatial)):
        return _read_array_inputs(source, modality)
    table = load_input_table(source, [feature.name for feature in features], schema)
    if is_spatial:
        name, resolver = locate_files(table, schema, directories)
        return input_columns.read_file_inputs(table, table[name], resolver)
    feature_columns = {table[feature.name] for feature in features}
    other_columns = [column for column in table.columns if column not in feature_columns]
    id_column = input_inference.find_id_column(other_columns)
    return input_columns.read_vector_inputs(table, features, id_column, table.positions)
