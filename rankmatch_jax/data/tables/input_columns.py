"""Reads each row's input from a table: a file path or a feature vector."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.decoding.input_spec import INPUT_SPECS, InputSpec, MultiInputSpec
from rankmatch_jax.data.decoding.sources import Modality
from rankmatch_jax.data.tables.file_resolver import FileResolver, infer_modality, normalize_path
from rankmatch_jax.data.tables.pivot import select_items
from rankmatch_jax.data.tables.table import Column, RowIssue, Table, normalize_name
from rankmatch_jax.utils.errors import DataIssue


class RawInputs(NamedTuple):
    """The inputs of all rows, before decoding.

    Attributes:
      modality: The type of the inputs.
      ids: Each row's id.
      values: Feature vectors, `[rows, features]`, or a path or an array per row.
      sample_keys: For each row, a value that the rows of one sample share.
      issues: The error of each invalid row, by row index.
      multi_spec: For named inputs, their spec. Each of `values` is then a tuple.
    """

    modality: Modality
    ids: list[str]
    values: Any
    sample_keys: Sequence[object]
    issues: dict[int, DataIssue]
    multi_spec: MultiInputSpec | None = None

    @property
    def input_spec(self) -> InputSpec:
        return self.multi_spec or INPUT_SPECS[self.modality]()

    def select_rows(self, indices: Sequence[int]) -> "RawInputs":
        """Returns the inputs of the rows at `indices`."""
        return self._replace(
            ids=select_items(self.ids, indices),
            values=select_items(self.values, indices),
            sample_keys=select_items(self.sample_keys, indices),
            issues={new: self.issues[old] for new, old in enumerate(indices) if old in self.issues},
        )


def read_file_inputs(table: Table, column: Column, resolver: FileResolver) -> RawInputs:
    """Resolves each cell of `column` to a file. Rows that name one file are one sample.

    Args:
      table: Provides the row locations for messages.
      column: The column of file names.
      resolver: Finds the files that a name matches.
    """
    matches = {cell: resolver.find_matches(cell) for cell in column.unique_values}
    real_paths = {c: os.path.realpath(files[0]) for c, files in matches.items() if len(files) == 1}
    paths = {c: Path(files[0] if files else normalize_path(c)) for c, files in matches.items()}
    cells, issues = column.non_missing_cells, {}
    for index, cell in enumerate(cells):
        if not cell:
            issues[index] = DataIssue("the file name is empty", table.format_location(index))
        elif cell not in real_paths:
            message = "several files match a name" if matches[cell] else "a file is missing"
            issues[index] = DataIssue(message, f"{table.format_location(index)} ({cell})")
    volume_count = sum(infer_modality(path.name) == "volume" for path in paths.values())
    return RawInputs(
        modality="volume" if 2 * volume_count > len(paths) else "image",
        ids=[cell.replace("\\", "/") for cell in column.cells],
        values=[paths.get(cell, Path()) for cell in cells],
        sample_keys=[real_paths.get(cell, cell or index) for index, cell in enumerate(cells)],
        issues=issues,
    )


def read_feature(table: Table, feature: FeatureColumn) -> tuple[np.ndarray, list[RowIssue]]:
    """Returns a feature's numbers or one-hot encoding, `[rows, len(feature.names)]`, and errors."""
    column, subject = table[feature.name], f"the feature '{feature.name}'"
    if feature.categories:
        index_by_category = {category: index for index, category in enumerate(feature.categories)}
        codes = {c: index_by_category.get(normalize_name(c), -1) for c in column.unique_values}
        numbers = np.array([codes.get(cell, np.nan) for cell in column.non_missing_cells])
        values = numbers[:, None] == np.arange(len(feature.categories))
        issues = table.make_issues(numbers == -1, f"{subject} has a category not seen in training")
    else:
        numbers, values = column.numbers, column.numbers[:, None]
        issues = table.make_issues(np.isinf(numbers), f"{subject} is infinite")
        issues += table.find_parse_errors(column) + table.find_mixed_percentages(column)
    if not feature.optional:
        issues = table.make_issues(np.isnan(numbers), f"{subject} is missing") + issues
    return values, issues


def read_vector_inputs(
    table: Table,
    features: Sequence[FeatureColumn],
    id_column: Column | None,
    row_numbers: Sequence[int],
) -> RawInputs:
    """Reads a feature vector from each row.

    Args:
      table: The table.
      features: The columns to encode, in order.
      id_column: The column of ids, if there is one.
      row_numbers: Each row's id where `id_column` gives none.

    Returns:
      Inputs whose values are `[rows, encoded features]`, NaN where a number is missing.
    """
    blocks, issues = zip(*(read_feature(table, feature) for feature in features), strict=True)
    ids = [*map(str, row_numbers)]
    if id_column is not None:
        ids = [cell or f"row_{number}" for cell, number in zip(id_column.cells, ids, strict=True)]
    return RawInputs(
        modality="vector",
        ids=ids,
        values=np.hstack(blocks, dtype=np.float64),
        sample_keys=ids,
        issues=dict(issue for feature_issues in issues for issue in feature_issues),
    )


def hash_feature_rows(vectors: np.ndarray, features: Sequence[FeatureColumn]) -> list[str]:
    """Hashes each row of `vectors`, independently of column order and of added categories."""
    names = [normalize_name(name) for feature in features for name in feature.names]
    order = np.argsort(names)
    name_hashes = np.array([hashlib.sha256(names[index].encode()).digest()[:8] for index in order])
    mantissas, exponents = np.frexp(np.nan_to_num(vectors[:, order], nan=np.inf))
    rounded = np.ldexp(np.round(mantissas, 12), exponents)  # Spreadsheets keep 15 digits.
    return [
        hashlib.sha256(name_hashes[row != 0].tobytes() + row[row != 0].tobytes()).hexdigest()[:24]
        for row in rounded
    ]
