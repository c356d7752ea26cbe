"""Rules that derive each sample's group from a column or a path, and their application."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, GroupRule, MetadataColumn
from rankmatch_jax.data.duplicates import label_connected_components
from rankmatch_jax.data.tables.table import format_cell_number, normalize_name
from rankmatch_jax.utils.errors import UserError, format_names


def list_relative_paths(dataset: Dataset, root: str | Path | None) -> list[str]:
    """Returns POSIX paths relative to `root` or the common directory; "" for a non-file input."""
    if not dataset.input_spec.is_spatial:
        return [""] * len(dataset.ids)
    first_sources = (next(iter(sources), None) for sources in dataset.list_sources())
    paths = [os.path.abspath(x) if isinstance(x, Path) else "" for x in first_sources]
    directories = {os.path.dirname(path) for path in paths if path}
    if not directories:
        return paths
    root = os.path.commonpath([*directories]) if root is None else root
    prefixes = {
        directory: f"{Path(os.path.relpath(directory, root)).as_posix()}/".removeprefix("./")
        for directory in directories
    }
    return [name and prefixes[directory] + name for directory, name in map(os.path.split, paths)]


def get_search_root(source: DataConfig) -> str | Path | None:
    """Returns `data.dir`, or else the directory of `data.file`."""
    return source.dir or (Path(source.file).parent if source.file else None)


def match_paths(pattern: str, paths: Sequence[str]) -> list[str]:
    """Returns for each path the first matched capture group, else the whole match, else ""."""
    matches = map(re.compile(pattern).search, paths)
    return [normalize_name(next(filter(None, m.groups()), m[0])) if m else "" for m in matches]


def _match_user_pattern(dataset: Dataset, source: DataConfig, pattern: str) -> list[str]:
    """Matches paths relative to `data.dir` or the table, or base names: whichever match most."""
    paths = list_relative_paths(dataset, get_search_root(source))
    variants = [paths, [path.rpartition("/")[2] for path in paths]]
    if source.dir and source.file:
        variants.append(list_relative_paths(dataset, Path(source.file).parent))
    try:
        keys = min((match_paths(pattern, v) for v in variants), key=lambda keys: keys.count(""))
    except re.error as error:
        raise UserError(
            f"data.group_pattern is '{pattern}'; expected a regular expression ({error})."
        ) from error
    if not any(key and path for key, path in zip(keys, paths, strict=True)):
        raise UserError(
            f"data.group_pattern is '{pattern}'; expected a match in the input files' paths:"
            f" {format_names(filter(None, paths), 3) or 'the inputs are not files'}."
        )
    return keys


def list_columns(dataset: Dataset, is_selected: Callable[[str], bool]) -> list[MetadataColumn]:
    """Returns the metadata, categorical features, and integer features with a selected name."""
    row_count, offset = len(dataset.ids), 0
    columns = [column.select(range(row_count)) for column in dataset.metadata]
    vectors = dataset.feature_vectors if dataset.features else np.empty(0)
    for feature in dataset.features:
        block = vectors[:, offset : offset + len(feature.names)]
        offset += len(feature.names)
        if feature.categories:
            indices = np.where((block == 1).any(1), block.argmax(1), -1).tolist()
            categories = (*feature.categories, "")
            columns.append(MetadataColumn(feature.name, [categories[i] for i in indices]))
        elif is_selected(feature.name) and not np.nan_to_num(block % 1).any():
            unique, inverse = np.unique(block[:, 0], return_inverse=True)
            texts = list(map(format_cell_number, unique.tolist()))
            columns.append(MetadataColumn(feature.name, [texts[i] for i in inverse.tolist()]))
    return columns


def merge_groups(
    key_columns: Sequence[Sequence[str]], pairs: Sequence[tuple[int, int]] = ()
) -> list[str]:
    """Returns a group name per row, for the components that equal keys or `pairs` connect.

    The name is the smallest key of the first column that has one, so row order has no effect. It
    is "" for a component with no key.
    """
    group_ids = label_connected_components(*key_columns, pairs=pairs).tolist()
    names: dict[int, tuple[int, str]] = {}
    for priority, keys in enumerate(key_columns):
        for group_id, key in zip(group_ids, keys, strict=True):
            if key and (group_id not in names or (priority, key) < names[group_id]):
                names[group_id] = (priority, key)
    return [names[group_id][1] if group_id in names else "" for group_id in group_ids]


def find_file_links(dataset: Dataset, column: MetadataColumn) -> list[tuple[int, int]]:
    """Returns the index pairs of a row and another sample whose file it names in `column`."""
    if not column.paths:
        return []
    indices = {
        os.path.realpath(source): index
        for index, sources in enumerate(dataset.list_sources())
        for source in sources
        if isinstance(source, Path)
    }
    return [(i, indices[path]) for i, path in enumerate(column.paths) if indices.get(path, i) != i]


def apply_group_rules(dataset: Dataset, rules: Sequence[GroupRule], source: DataConfig) -> Dataset:
    """Merges the groups that `rules` define into a dataset's groups.

    Args:
      dataset: the samples, with any groups from the reader.
      rules: in order of priority for the groups' names.
      source: gives the root directory of the paths that patterns match.

    Returns:
      `dataset` with the merged `groups`, and with `rules` as `group_rules`.

    Raises:
      UserError: a rule's column is absent, or `data.group_pattern` is invalid or matches no file.
    """
    if not rules:
        return dataset
    key_columns = [dataset.groups or [""] * len(dataset.ids)]
    pairs: list[tuple[int, int]] = []
    names = {normalize_name(rule.value) for rule in rules}
    columns = {
        normalize_name(c.name): c
        for c in list_columns(dataset, lambda name: normalize_name(name) in names)
    }
    paths = list_relative_paths(dataset, get_search_root(source))
    for rule in rules:
        if rule.kind == "user_pattern":
            key_columns.append(_match_user_pattern(dataset, source, rule.value))
        elif rule.kind == "pattern":
            key_columns.append(match_paths(rule.value, paths))
        elif (column := columns.get(normalize_name(rule.value))) is None:
            raise UserError(
                f"The group column is '{rule.value}'; expected a column of text or integers:"
                f" {format_names(c.name for c in columns.values()) or '(no columns)'}."
            )
        elif rule.kind == "column":
            key_columns.append(column.values)
        else:
            links = find_file_links(dataset, column)
            linked_indices = {index for index, _ in links}
            key_columns.append(
                [v if i in linked_indices else "" for i, v in enumerate(column.values)]
            )
            pairs += links
    return dataclasses.replace(
        dataset, groups=merge_groups(key_columns, pairs), group_rules=tuple(rules)
    )
