"""Finds the columns that hold a table's inputs: file names, ids and features."""

import collections
import os
import re
from collections.abc import Iterable, Sequence

import numpy as np

from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.tables import column_inference, path_patterns
from rankmatch_jax.data.tables.ambiguity import MAX_INTERPRETATIONS, make_ambiguity_error
from rankmatch_jax.data.tables.file_resolver import FileResolver, infer_modality, normalize_path
from rankmatch_jax.data.tables.table import Column, Table, get_names, normalize_name
from rankmatch_jax.utils.errors import UserError

FILE_SAMPLE_SIZE = 64
MAX_CATEGORIES = 200
MAX_PATH_LENGTH = 2000


def _are_valid_paths(cells: Sequence[str]) -> bool:
    return all(len(cell) <= MAX_PATH_LENGTH and "\0" not in cell for cell in cells)


def _score_file_column_name(name: str) -> int:
    if normalize_name(name) == "image":
        return 3
    if column_inference.contains_word(name, column_inference.FILE_WORDS):
        return 2
    return int(column_inference.contains_word(name, {"id"}))


def score_file_column(column: Column, resolver: FileResolver) -> tuple[int, int]:
    """Scores how likely a column is to name input files.

    Returns:
      The score, and how many of a sample of the cells resolve to a file. The score is 0 for other
      columns, and increases with file suffixes in the cells and with a name such as `image`.
    """
    name_score = _score_file_column_name(column.name)
    if not column.parse_errors:  # Only integer ids can be file stems.
        has_evidence = name_score or resolver.search_directory is not None
        if not has_evidence or np.nan_to_num(column.numbers % 1).any():
            return 0, 0
    cells = column.unique_values[:: len(column.unique_values) // FILE_SAMPLE_SIZE + 1]
    if not _are_valid_paths(cells):
        return 0, 0
    match_count = sum(bool(infer_modality(resolver.resolve_file(cell) or "")) for cell in cells)
    if 2 * sum(bool(infer_modality(normalize_path(cell))) for cell in cells) > len(cells):
        return name_score + (10 if match_count else 5), match_count
    if 2 * match_count > len(cells) or (name_score == 3 and column.parse_errors):
        return name_score + 1, match_count
    return 0, 0


def find_file_column(columns: Iterable[Column], resolver: FileResolver) -> Column | None:
    """Returns the column that names input files. Raises an ambiguity error if several do."""
    scores = {column: score_file_column(column, resolver) for column in columns}
    best_score, best_match_count = max(scores.values(), default=(0, 0))
    candidates = [
        column
        for column, (score, match_count) in scores.items()
        if score == best_score > 0 and 2 * match_count >= best_match_count
    ]
    matches = [
        [*map(resolver.find_matches, column.non_missing_cells[:FILE_SAMPLE_SIZE])]
        for column in candidates
    ]
    if any(files != matches[0] for files in matches):
        raise make_ambiguity_error(
            "Cannot infer data.image_column: several columns name files.",
            [
                (
                    "each row is one sample with all of them",
                    {"image_column": get_names(candidates)},
                ),
                *((f"'{c.name}' names the inputs", {"image_column": c.name}) for c in candidates),
            ],
        )
    return next(iter(candidates), None)


def check_unique_files(column: Column, resolver: FileResolver) -> None:
    """Raises an error that offers path patterns if most cells match several files."""
    cells = column.unique_values[:FILE_SAMPLE_SIZE]
    if not _are_valid_paths(cells):
        return
    matches = {cell: files for cell in cells if len(files := resolver.find_matches(cell)) > 1}
    if 2 * len(matches) <= len(cells):
        return
    placeholder = "{" + column.name.replace("\\", "\\\\") + "}"
    pattern_counts = collections.Counter[str]()
    for cell, files in matches.items():
        whole_word = re.compile(rf"(?<![^\W_]){re.escape(cell)}(?![^\W_])", re.I)
        paths = (os.path.relpath(file, resolver.root_directory) for file in files)
        pattern_counts.update(whole_word.sub(placeholder, path) for path in paths)
    options = [
        (f"the input is {pattern}", {"image_pattern": pattern})
        for pattern, count in pattern_counts.most_common(MAX_INTERPRETATIONS)
        if 2 * count > len(matches) and path_patterns.list_placeholders(pattern)
    ]
    if len(options) > 1:
        patterns = [settings["image_pattern"] for _, settings in options]
        options.append(("each sample has all of them", {"image_pattern": ",".join(patterns)}))
    if options:
        raise make_ambiguity_error(
            f"Cells of '{column.name}', such as {next(iter(matches))}, match several files.",
            options,
        )


def _is_unique_id_column(column: Column) -> bool:
    row_count = len(column.content)
    return column_inference.is_id_name(column.name) and len(column.unique_values) == row_count


def find_id_column(columns: Sequence[Column]) -> Column | None:
    """Returns the column `id`, or else the first that is named like an id and has no duplicate."""
    exact_matches = (column for column in columns if normalize_name(column.name) == "id")
    return next(exact_matches, next(filter(_is_unique_id_column, columns), None))


def _list_categories(column: Column) -> tuple[str, ...]:
    """Returns the sorted, normalized values of a text column, and () for a numeric one."""
    return () if column.is_numeric else tuple(sorted({*map(normalize_name, column.unique_values)}))


def find_non_feature_reason(column: Column) -> str | None:
    """Returns why a column cannot be a feature, or None."""
    if column.is_empty:
        return "empty"
    if _is_unique_id_column(column):
        return "an id"
    max_category_count = min(max(len(column.content) // 2, 2), MAX_CATEGORIES)
    return "free text" if len(_list_categories(column)) > max_category_count else None


def make_feature_column(column: Column) -> FeatureColumn:
    """Returns the encoding of a numeric or categorical column."""
    has_gaps = (
        np.isnan(column.numbers).any() if column.is_numeric else "" in column.non_missing_cells
    )
    return FeatureColumn(column.name, categories=_list_categories(column), optional=bool(has_gaps))


def make_metadata_feature(column: Column) -> FeatureColumn:
    """Returns the encoding of a column of `data.feature_columns`, whose cells may be blank."""
    category_count = len(_list_categories(column))
    if column.is_empty or category_count > MAX_CATEGORIES:
        raise UserError(
            f"The feature column '{column.name}' has {category_count} distinct values; expected"
            f" numbers, or 1 to {MAX_CATEGORIES} categories."
        )
    return make_feature_column(column)._replace(optional=True)


def split_file_columns(table: Table, setting: str, is_pattern: bool) -> list[str]:
    """Returns the names in `data.image_column` or `data.image_pattern`, which commas separate.

    Args:
      table: A column of it whose name contains a comma is not split.
      setting: The value of the key.
      is_pattern: Whether the key is `data.image_pattern`.
    """
    if (
        not is_pattern
        and not path_patterns.list_placeholders(setting)
        and table.find_column(setting)
    ):
        return [setting]
    names = [name.strip() for name in re.split(r",(?![^{]*\})", setting)]
    return (
        [setting] if is_pattern and not all(map(path_patterns.list_placeholders, names)) else names
    )


def select_feature_columns(columns: Iterable[Column]) -> tuple[FeatureColumn, ...]:
    """Returns the encodings of the columns that are not empty, ids or free text."""
    return tuple(make_feature_column(c) for c in columns if not find_non_feature_reason(c))
