"""Reads named inputs from a table: several file columns, or file columns and metadata."""

import collections
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.decoding.input_spec import METADATA_INPUT, MultiInputSpec, VectorSpec
from rankmatch_jax.data.tables import path_patterns
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.input_columns import RawInputs, read_feature, read_file_inputs
from rankmatch_jax.data.tables.table import Column, Table, normalize_name
from rankmatch_jax.utils.errors import DataIssue, UserError, format_names

log = logging.getLogger(__name__)


def list_input_names(column_names: Sequence[str]) -> list[str]:
    """Names each file column's input: by its header, by its pattern's text, or by its position."""
    names = [*map(path_patterns.get_pattern_name, column_names)]
    if len({*names, "", METADATA_INPUT}) < len(names) + 2:
        return [f"image_{number}" for number in range(1, len(names) + 1)]
    return names


def read_metadata(table: Table, features: Sequence[FeatureColumn]) -> RawInputs:
    """Reads the vectors of `features`, with NaN for blanks and for categories that they lack."""
    blocks = []
    issues: dict[int, DataIssue] = {}
    for feature in features:
        if feature.categories:
            cells = table[feature.name].non_missing_cells
            codes = {category: index for index, category in enumerate(feature.categories)}
            indices = np.array([codes.get(normalize_name(cell), -1) for cell in cells], int)
            lookup = np.vstack([np.eye(len(codes)), np.full(len(codes), np.nan)])
            blocks.append(lookup[indices])
            if unseen := sorted({cells[index] for index in np.flatnonzero(indices < 0)} - {""}):
                message = "'%s' has categories not seen in training, which count as missing: %s."
                log.warning(message, feature.name, format_names(unseen, 3))
        else:
            values, row_issues = read_feature(table, feature._replace(optional=True))
            blocks.append(values)
            issues.update(row_issues)
    ids = [*map(str, table.positions)]
    return RawInputs("vector", ids, np.hstack(blocks), sample_keys=ids, issues=issues)


def _read_optional_files(table: Table, column: Column, resolver: FileResolver) -> RawInputs:
    """Reads a file column in which a blank, or a pattern that matches no file, is absent."""
    inputs = read_file_inputs(table, column, resolver)
    values, issues = list(inputs.values), dict(inputs.issues)
    is_pattern = bool(path_patterns.list_placeholders(column.name))
    for index, cell in enumerate(column.non_missing_cells):
        if not cell or (
            is_pattern
            and not any(
                path_patterns.matches_path_pattern(column.name, file)
                for file in resolver.find_matches(cell)
            )
        ):
            values[index] = None
            issues.pop(index, None)
    return inputs._replace(values=values, issues=issues)


def _make_unique_ids(names: Sequence[Sequence[str]], sample_keys: Sequence[object]) -> list[str]:
    """Names each sample by its first file, or by all its files if another sample has that too."""
    names_by_key = dict(zip(sample_keys, names, strict=True))
    first_counts = collections.Counter("".join(row[:1]) for row in names_by_key.values())
    counts, id_by_key = collections.Counter[str](), {}
    for key, row in names_by_key.items():
        name = row[0] if row and first_counts[row[0]] == 1 else "+".join(row)
        counts[name] += 1
        id_by_key[key] = f"{name}#{counts[name]}" if name and counts[name] > 1 else name
    return [id_by_key[key] for key in sample_keys]


def combine_inputs(
    parts: Mapping[str, RawInputs], locations: Sequence[str], sample_keys: Sequence[object]
) -> RawInputs:
    """Combines inputs of equal length to one tuple per row.

    Args:
      parts: The images or volumes by name, None where absent, and then any `METADATA_INPUT`.
      locations: Each row's location, for messages.
      sample_keys: For each row, a value that the rows of one sample share.

    Returns:
      Inputs with a `MultiInputSpec`. A row without any image has an issue.
    """
    images = {name: part for name, part in parts.items() if name != METADATA_INPUT}
    modalities = {
        part.modality for part in images.values() if any(v is not None for v in part.values)
    }
    if len(modalities) > 1 or "vector" in modalities:
        raise UserError(
            f"The inputs {format_names(images)} hold {' and '.join(sorted(modalities))} data;"
            f" expected all images or all volumes, and vectors only as '{METADATA_INPUT}'."
        )
    modality = modalities.pop() if modalities else "image"
    specs = [(name, part._replace(modality=modality).input_spec) for name, part in images.items()]
    if METADATA_INPUT in parts:
        feature_dim = parts[METADATA_INPUT].values.shape[1]
        specs.append((METADATA_INPUT, VectorSpec(feature_dim=feature_dim)))
    issues = {i: issue for part in reversed([*parts.values()]) for i, issue in part.issues.items()}
    names = []
    for index, location in enumerate(locations):
        present = [part.ids[index] for part in images.values() if part.values[index] is not None]
        names.append([*dict.fromkeys(present)])
        if not present:
            issues[index] = DataIssue(f"a row has no {modality}", location)
    return RawInputs(
        modality=modality,
        ids=_make_unique_ids(names, sample_keys),
        values=list(zip(*(part.values for part in parts.values()), strict=True)),
        sample_keys=sample_keys,
        issues=dict(sorted(issues.items())),
        multi_spec=MultiInputSpec(specs=tuple(specs)),
    )


def read_named_inputs(
    table: Table,
    column_names: Sequence[str],
    features: Sequence[FeatureColumn],
    resolver: FileResolver,
) -> RawInputs:
    """Reads each row's files and metadata. Rows that agree in all of them are one sample.

    Args:
      table: The table.
      column_names: Its file columns or path patterns.
      features: Its metadata columns.
      resolver: Finds the files that cells name.

    Returns:
      The result of `read_file_inputs` for one column and no metadata; else of `combine_inputs`.
    """
    columns = [table[name] for name in column_names]
    if len(columns) == 1 and not features:
        return read_file_inputs(table, columns[0], resolver)
    read_files = read_file_inputs if len(columns) == 1 else _read_optional_files
    images = [read_files(table, column, resolver) for column in columns]
    parts = dict(zip(list_input_names(column_names), images, strict=True))
    key_columns = [
        [None if value is None else key for value, key in zip(p.values, p.sample_keys, strict=True)]
        for p in images
    ]
    if features:
        parts[METADATA_INPUT] = read_metadata(table, features)
        key_columns.append([vector.tobytes() for vector in parts[METADATA_INPUT].values])
    locations = [*map(table.format_location, range(len(table)))]
    inputs = combine_inputs(parts, locations, list(zip(*key_columns, strict=True)))
    for index, row in enumerate(inputs.values):
        # The search by name finds `front/1.png` for `side/1.png` if there is no directory `side`.
        files = {p.ids[index]: f for p, f in zip(images, row, strict=False) if isinstance(f, Path)}
        if len({*files.values()}) < len({*map(os.path.dirname, files)}):
            detail = f"{locations[index]} ({format_names(files)})"
            inputs.issues.setdefault(index, DataIssue("two names match the same file", detail))
    if len(columns) > 1:  # A pattern's row without files is reported by the path that it lacks.
        for index in inputs.issues:
            inputs.ids[index] = inputs.ids[index] or columns[0].non_missing_cells[index]
    return inputs
