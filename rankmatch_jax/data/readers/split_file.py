"""Applies the splits in `data.split_file`: a user's table or an earlier run's `splits.csv`."""

import dataclasses
import os
from pathlib import Path

from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.splits import SPLIT_NAMES
from rankmatch_jax.data.tables import column_inference, dataset_builder, layout, loaders
from rankmatch_jax.utils.errors import DataIssue, UserError, raise_issues


def _get_stem(name: str) -> str:
    return os.path.basename(name.replace("\\", "/")).partition(".")[0].casefold()


def apply_split_file(dataset: Dataset, path: Path) -> Dataset:
    """Returns `dataset` with the file's splits. A labeled sample that it omits is unused."""
    options = layout.ParseOptions(encoding=dataset.table_schema and dataset.table_schema.encoding)
    table = loaders.load_table(path, options=options)
    split_columns = [column for column in table.columns if column_inference.is_split_column(column)]
    if len(split_columns) != 1 or len(table.columns) < 2:
        raise UserError(
            f"data.split_file is '{path}'; expected a table with a column of ids and one column"
            " of train, validation or test."
        )
    (split_column,) = split_columns
    file_splits, issues = dataset_builder.read_splits(table, split_column)
    is_from_run = {"labeled"} <= set(split_column.unique_values) <= set(SPLIT_NAMES)
    if is_from_run:
        file_splits = split_column.non_missing_cells
    index_by_id = {name: index for index, name in enumerate(dataset.ids)}
    index_by_stem = {_get_stem(name): index for name, index in index_by_id.items()}
    if len(index_by_stem) < len(index_by_id):
        index_by_stem = {}
    indices_by_column = [
        [index_by_id.get(cell, index_by_stem.get(_get_stem(cell))) for cell in column.cells]
        for column in table.columns
        if column is not split_column
    ]
    sample_indices = min(indices_by_column, key=lambda indices: indices.count(None))
    splits = ["unused" if has_label or is_from_run else "" for has_label in dataset.has_label]
    for row_index, (index, split) in enumerate(zip(sample_indices, file_splits, strict=True)):
        location = table.format_location(row_index)
        if index is None:
            issues.append(DataIssue("the split file names a sample that the data lacks", location))
        elif splits[index] not in ("unused", "", split):
            issues.append(DataIssue("the split file assigns a sample to two splits", location))
        else:
            splits[index] = split or "unlabeled"
    raise_issues(issues)
    unused_ids = [dataset.ids[index] for index, split in enumerate(splits) if split == "unused"]
    excluded = [*dataset.excluded, *(DataIssue(f"{path.name} omits it", n) for n in unused_ids)]
    return dataclasses.replace(dataset, splits=splits, repeat_indices=None, excluded=excluded)
