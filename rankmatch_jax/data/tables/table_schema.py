"""`TableSchema`, the stored record of how a table is read."""

import dataclasses
from typing import Literal

from rankmatch_jax.data.dataset import FeatureColumn
from rankmatch_jax.data.tables import path_patterns
from rankmatch_jax.data.tables.layout import ParseOptions
from rankmatch_jax.data.tables.table import ENCODING_HINT

Role = Literal["image", "id", "split", "group", "rater", "status"]
TargetFormat = Literal["measurements", "votes", "choices", "ratings", "ticks", "tags"]

NOT_A_TARGET = "not a target"

_ROLE_DESCRIPTIONS = {"image": "input file", "status": "status of each answer"}
_FORMAT_DESCRIPTIONS = {
    "measurements": "regression",
    "votes": "votes for a class",
    "choices": "each cell is a vote",
    "ratings": "mean of the ratings",
    "ticks": "an independent label",
    "tags": "independent labels in each cell",
}


@dataclasses.dataclass(frozen=True)
class TableSchema:
    """The roles of a table's columns. A run stores it, to read the table identically later.

    Attributes:
      column_by_role: The column name of each role that at most one column can have.
      targets: The names of the target columns.
      form: What the target columns hold: a regression target each ("measurements"), the votes for
        one class each ("votes"), class names ("choices"), numbers to average ("ratings"), one
        independent label each ("ticks"), or the joined names of such labels ("tags").
      labels: The classes in order, if `data.labels` sets them.
      features: The feature columns, which are the metadata input if there are files.
      ignored: The reason why each remaining column is not read.
      missing: Additional missing-value tokens.
      missing_exempt: The columns in which positive codes of `missing` are ordinary values.
      pivot_columns: For a long table, the column of target names and the column of values.
      encoding: The encoding of a text file that is not valid UTF-8.
      layout_version: See `ParseOptions`.
      extra_file_columns: The file columns or path patterns after the one with the role "image".
      is_classification: Whether each sample's target is its class with the most votes.
    """

    column_by_role: dict[Role, str]
    targets: tuple[str, ...] = ()
    form: TargetFormat = "measurements"
    labels: tuple[str, ...] = ()
    features: tuple[FeatureColumn, ...] = ()
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    missing: tuple[str, ...] = ()
    missing_exempt: tuple[str, ...] = ()
    pivot_columns: tuple[str, ...] = ()
    encoding: str | None = None
    layout_version: int = 1
    extra_file_columns: tuple[str, ...] = ()
    is_classification: bool = False

    @property
    def file_columns(self) -> tuple[str, ...]:
        """The column or path pattern of each image or volume input."""
        first = self.column_by_role.get("image")
        return () if first is None else (first, *self.extra_file_columns)

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The file columns and the feature columns."""
        return *self.file_columns, *(feature.name for feature in self.features)

    @property
    def parse_options(self) -> ParseOptions:
        return ParseOptions(encoding=self.encoding, layout_version=self.layout_version)

    def matches_image_pattern(self, path: str) -> bool:
        """Returns whether `path` matches `data.image_pattern`; True if there is no pattern."""
        return path_patterns.matches_path_pattern(self.column_by_role.get("image", ""), path)

    def group_columns_by_role(self) -> dict[str, list[str]]:
        """Returns the column names by the description of their role, for the data summary."""
        groups = {_ROLE_DESCRIPTIONS.get(r, r): [name] for r, name in self.column_by_role.items()}
        groups[_ROLE_DESCRIPTIONS["image"]] = list(self.file_columns)
        form = (
            "one class for each row" if self.is_classification else _FORMAT_DESCRIPTIONS[self.form]
        )
        groups[f"target ({form})"] = list(self.targets)
        groups["target names and values"] = list(self.pivot_columns)
        groups["feature"] = [f.name for f in self.features if not f.categories]
        groups["feature (categorical)"] = [f.name for f in self.features if f.categories]
        for name, reason in self.ignored.items():
            groups.setdefault(f"ignored ({reason})", []).append(name)
        groups[f"text encoding ({ENCODING_HINT})"] = [self.encoding] if self.encoding else []
        return {description: names for description, names in groups.items() if names}
