"""Adds the files below `data.dir` that a table does not name, as unlabeled samples."""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.tables import path_patterns
from rankmatch_jax.data.tables.file_resolver import FileResolver, infer_modality
from rankmatch_jax.data.tables.table import Table
from rankmatch_jax.data.tables.table_schema import TableSchema
from rankmatch_jax.utils.errors import DataIssue

_BIDS_SUBJECT = re.compile(r"(?<![^\W_])sub-[^\W_]+")
MIN_GROUP_DIRECTORIES = 5


def _iterate_parents(path: str) -> Iterator[str]:
    """Yields the ancestors of an absolute path, innermost first, without the root."""
    while (path := os.path.dirname(path)) != os.path.dirname(path):
        yield path


def _find_directory_groups(files: Sequence[str], listed_groups: Sequence[str]) -> list[str]:
    """Infers each file's group from its path.

    Args:
      files: Absolute paths, of which the first `len(listed_groups)` are named in the table.
      listed_groups: The group, or else the id, of each file that the table names.

    Returns:
      For each file, its BIDS subject, or else the one group that its directory holds, or "".
    """
    listed_count = len(listed_groups)
    subjects = ["".join(_BIDS_SUBJECT.findall(file)[-1:]) for file in files]
    if all(subjects[:listed_count]) and len(set(subjects[:listed_count])) > 1:
        return subjects
    groups_by_directory = collections.defaultdict[str, set[str]](set)
    for file, group in zip(files, listed_groups, strict=False):
        for parent in _iterate_parents(file):
            groups_by_directory[parent].add(group)

    def find_group(file: str) -> str:
        groups = next(filter(None, map(groups_by_directory.get, _iterate_parents(file))), set())
        return next(iter(groups)) if len(groups) == 1 else ""

    groups = [*map(find_group, files)]
    has_enough_groups = len(set(groups[:listed_count])) >= MIN_GROUP_DIRECTORIES
    is_covered = sum(map(bool, groups[:listed_count])) > 0.8 * listed_count
    return groups if has_enough_groups and is_covered else [""] * len(files)


def _group_unlisted_files(
    files: Sequence[str], schema: TableSchema
) -> tuple[list[list[str | None]], str]:
    """Returns each new sample's file for each file column, and why other files are omitted."""
    message = "a file does not match data.image_pattern"
    if not schema.extra_file_columns:
        return [[file] for file in files if schema.matches_image_pattern(file)], message
    if path_patterns.can_group_files(schema.file_columns):
        return path_patterns.group_files(schema.file_columns, files), message
    return [], "a file is in no row, so its input is unknown (add a row without targets)"


def append_unlisted_files(dataset: Dataset, table: Table, resolver: FileResolver) -> Dataset:
    """Appends the files below `data.dir` that no row names, and sets `directory_groups`.

    Args:
      dataset: The samples built from `table`.
      table: Its directory is the base of the new ids.
      resolver: Lists the files.

    Returns:
      The extended data set. Files of other formats or patterns are listed in its `excluded`.
      New samples have blank metadata.
    """
    files = resolver.files if resolver.search_directory else []
    file_by_real_path = {os.path.realpath(file): file for file in reversed(files)}
    listed_sources = dataset.list_sources()
    for source in [*itertools.chain.from_iterable(listed_sources), table.directory / table.name]:
        file_by_real_path.pop(os.path.realpath(str(source)), None)
    files = sorted(file_by_real_path.values())
    rows, message = _group_unlisted_files(
        [file for file in files if infer_modality(file) == dataset.modality], dataset.table_schema
    )
    format_message = f"a file is not in a supported {dataset.modality} format, and is skipped"
    used_files, excluded = set(itertools.chain.from_iterable(rows)), list(dataset.excluded)
    for file in (file for file in files if file not in used_files):
        reason = message if infer_modality(file) == dataset.modality else format_message
        excluded.append(DataIssue(reason, os.path.relpath(file, table.directory)))
    first_files = [next(filter(None, row)) for row in rows]
    listed_files = [str(next(iter(sources), "")) for sources in listed_sources]
    groups = dataset.groups or ()
    directory_groups = _find_directory_groups(
        files=[*map(os.path.abspath, [*listed_files, *first_files])],
        listed_groups=[group or name for group, name in zip(groups, dataset.ids, strict=True)],
    )
    subjects = directory_groups[: len(groups)]
    if not any(groups) and all(subjects) and len(set(subjects)) < len(subjects):
        dataset = dataclasses.replace(dataset, groups=subjects)  # Several scans per subject.
    metadata = [np.full(len(dataset.feature_names), np.nan)] if dataset.features else []
    values = [(*(file and Path(file) for file in row), *metadata) for row in rows]
    dataset = dataset.append_unlabeled(
        [os.path.relpath(file, table.directory) for file in first_files],
        values if len(dataset.input_spec.parts) > 1 else [row[0] for row in values],
    )
    return dataclasses.replace(dataset, directory_groups=directory_groups, excluded=excluded)
