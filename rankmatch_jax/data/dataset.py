"""The result of every reader: ids, inputs, targets and any declared splits."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rankmatch_jax.data.decoding.input_spec import (
    METADATA_INPUT,
    InputSpec,
    MultiInputSpec,
    get_part_values,
)
from rankmatch_jax.data.decoding.sources import ImageSource, Modality
from rankmatch_jax.tasks import Task
from rankmatch_jax.utils.errors import DataIssue, UserError

MAX_ROWS = 2_000_000
MAX_TARGETS = 1_000
MIN_LABELS = 5
_ROW_FIELDS = (
    *("ids", "inputs", "targets", "splits", "groups", "split_keys", "directory_groups"),
    *("vote_counts", "subsets", "repeat_indices", "locations"),
)


class FeatureColumn(NamedTuple):
    """A table column that the model reads.

    Attributes:
      name: the column's header.
      categories: the values of a categorical column, which is one-hot encoded.
      optional: whether a training row had no value.
    """

    name: str
    categories: tuple[str, ...] = ()
    optional: bool = False

    @property
    def names(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories] or [self.name]


class MetadataColumn(NamedTuple):
    """A column that the model does not read. Samples beyond its length have no value.

    Attributes:
      name: the column's header.
      values: each sample's normalized cell, "" where it is missing.
      paths: if the column names files, each sample's resolved path or "".
    """

    name: str
    values: Sequence[str]
    paths: Sequence[str] = ()

    def select(self, indices: Iterable[int]) -> "MetadataColumn":
        """Returns the column for the samples at `indices`."""
        indices = list(indices)
        values, paths = (
            [cells[i] if i < len(cells) else "" for i in indices] if cells else []
            for cells in (self.values, self.paths)
        )
        return MetadataColumn(name=self.name, values=values, paths=paths)


class GroupRule(NamedTuple):
    """A source of groups besides the group column. A run stores its rules in `groups.json`.

    Attributes:
      kind: "column" groups equal values; "file" joins a row and the file that it names; "pattern"
        and "user_pattern" group paths by a detected regular expression or by `data.group_pattern`.
      value: the column's name or the regular expression.
      description: the text for the dataset summary.
    """

    kind: Literal["column", "file", "pattern", "user_pattern"]
    value: str
    description: str


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A dataset with one row per sample.

    Attributes:
      ids: unique names.
      inputs: `[rows, feature_dim]` feature vectors, or one `ImageSource` per image or volume; for
        a `MultiInputSpec`, a tuple per row with a value or None for each part.
      targets: `[rows, targets]`, NaN where unknown.
      target_names: one per column of `targets`.
      task: defines the meaning of `targets`.
      input_spec: the type of `inputs` with any declared decoding options; not yet fitted.
      splits: "train", "validation", "test" or "" per row, if the publisher or user declares them.
      groups: rows with an equal non-empty value are never in different splits.
      split_keys: the keys hashed for the split, instead of `ids` that are only row numbers.
      directory_groups: an unlabeled row is excluded if a held-out row has its non-empty value.
      vote_counts: the number of votes or ratings behind each row's targets; NaN where unknown.
      subsets: a name per row; regression metrics are also reported for each subset.
      repeat_indices: for a protocol with several training sets, the index of each row's set, or -1.
      locations: each row's location in its source file, for messages.
      features: the columns that the feature vectors, or the metadata input, are built from.
      ratings: the value of each class, if the classes are a rating scale.
      table_schema: the `TableSchema` of the source table, if there is one.
      issues: the reader's errors, which are raised together with those of unreadable files.
      excluded: rows and files that are not samples, with the reason.
      metadata: the table's other columns, which are candidates for groups.
      group_rules: the rules that have been applied to `groups`.
    """

    ids: Sequence[str]
    inputs: Any
    targets: np.ndarray
    target_names: Sequence[str]
    task: Task
    input_spec: InputSpec
    splits: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    split_keys: Sequence[str] | None = None
    directory_groups: Sequence[str] | None = None
    vote_counts: np.ndarray | None = None
    subsets: np.ndarray | None = None
    repeat_indices: np.ndarray | None = None
    locations: Sequence[str] | None = None
    features: Sequence[FeatureColumn] = ()
    ratings: Sequence[float] = ()
    table_schema: Any = None
    issues: Sequence[DataIssue] = ()
    excluded: Sequence[DataIssue] = ()
    metadata: Sequence[MetadataColumn] = ()
    group_rules: tuple[GroupRule, ...] = ()

    @property
    def modality(self) -> Modality:
        return self.input_spec.modality

    @property
    def row_locations(self) -> Sequence[str]:
        """How messages refer to each row."""
        return self.locations or self.ids

    @property
    def has_label(self) -> np.ndarray:
        return ~np.isnan(self.targets).all(-1)

    @property
    def feature_names(self) -> list[str]:
        """The name of each element of a feature vector; empty if there are no `features`."""
        return [name for feature in self.features for name in feature.names]

    @property
    def feature_vectors(self) -> np.ndarray:
        """`[rows, feature_dim]`: the inputs if they are vectors, or else the metadata input."""
        return np.asarray(get_part_values(self.inputs, self.input_spec, METADATA_INPUT))

    def list_sources(self) -> list[list[ImageSource]]:
        """Returns the images or volumes that each row has."""
        if not isinstance(self.input_spec, MultiInputSpec):
            return [[source] for source in self.inputs]
        count = len(self.input_spec.spatial_parts)
        return [[source for source in row[:count] if source is not None] for row in self.inputs]

    def _get_row_fields(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in _ROW_FIELDS if getattr(self, name) is not None
        }

    def select_rows(self, indices: np.ndarray) -> "Dataset":
        """Returns the dataset of the rows at `indices`."""
        columns: dict[str, Any] = {
            name: column[indices]
            if isinstance(column, np.ndarray)
            else [column[i] for i in indices]
            for name, column in self._get_row_fields().items()
        }
        metadata = [column.select(indices) for column in self.metadata]
        return dataclasses.replace(self, metadata=metadata, **columns)

    def append_unlabeled(self, ids: Sequence[str], inputs: Any) -> "Dataset":
        """Returns the dataset with one more unlabeled row for each of `ids` and `inputs`."""
        new_rows = {"ids": ids, "inputs": inputs, "locations": ids, "split_keys": ids}
        columns = self._get_row_fields()
        for name, column in columns.items():
            is_source_list = name == "inputs" and self.input_spec.is_spatial
            if is_source_list or not isinstance(column, np.ndarray):
                columns[name] = [*column, *new_rows.get(name, [""] * len(ids))]
            else:
                fill_value = {"f": np.nan, "U": ""}.get(column.dtype.kind, -1)
                padding = np.full((len(ids), *column.shape[1:]), fill_value)
                columns[name] = np.concatenate([column, new_rows.get(name, padding)])
        return dataclasses.replace(self, **columns)


def check_limits(row_count: int, target_count: int) -> None:
    """Raises `UserError` if a count exceeds `MAX_ROWS` or `MAX_TARGETS`."""
    for count, limit, unit in (
        (row_count, MAX_ROWS, "rows"),
        (target_count, MAX_TARGETS, "labels"),
    ):
        if count > limit:
            raise UserError(f"The data has more than {limit:,} {unit}, which is the limit.")


def make_issues(locations: Sequence[str], mask: ArrayLike, message: str) -> list[DataIssue]:
    """Returns an issue with `message` at each of `locations` where `mask` is true.

    Args:
      locations: The location of each row, for messages.
      mask: `[rows]` booleans.
      message: The cause that the issues have in common.
    """
    return [DataIssue(message, locations[index]) for index in np.flatnonzero(mask).tolist()]


def normalize_votes(
    votes: np.ndarray, locations: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, list[DataIssue]]:
    """Converts vote counts, fractions or percentages to label distributions.

    Args:
      votes: `[rows, classes]`, all NaN in an unlabeled row.
      locations: of the rows, for messages.

    Returns:
      The `[rows, classes]` distributions; the `[rows]` vote counts, which are NaN unless all votes
      are integers; and an issue for each invalid row.
    """
    if votes.shape[1] < 2:
        raise UserError(f"A distribution needs at least two labels; the data has {votes.shape[1]}.")
    is_missing, totals = np.isnan(votes), votes.sum(-1)
    is_incomplete = is_missing.any(-1) & ~is_missing.all(-1)
    issues = make_issues(locations, is_incomplete, "only some votes are filled in")
    issues += make_issues(locations, np.isinf(votes).any(-1), "a vote is infinite")
    issues += make_issues(locations, (votes < 0).any(-1), "a vote is negative")
    issues += make_issues(locations, (votes == 0).all(-1), "all votes are zero")
    with np.errstate(invalid="ignore"):
        distributions = votes / np.where(totals > 0, totals, 1)[:, None]
    are_counts = (is_missing | (votes == np.round(votes))).all()
    return distributions, totals if are_counts else np.full(len(votes), np.nan), issues
