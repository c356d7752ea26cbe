"""The keys under `data`: the data source, the table schema and the splits."""

import dataclasses
from typing import Literal

from rankmatch_jax.utils.field_types import Fraction, NonNegativeInt, PathString


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The data source and its interpretation. Runs with equal values load the same dataset."""

    name: str = "custom"
    dir: PathString | None = None
    file: PathString | None = None
    variant: Literal["mean", "path"] = "mean"
    unlabeled_tfds: PathString | None = None
    unlabeled_split: str = "train"
    task: Literal["distribution", "regression", "classification", "multilabel"] | None = None
    targets: tuple[str, ...] = ()
    encoding: str | None = None
    window: str | None = None
    image_column: str | None = None
    image_pattern: str | None = None
    feature_columns: tuple[str, ...] = ()
    split_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    rater_column: str | None = None
    raters: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class SplitConfig:
    """The test and validation sets, and the label budget."""

    test_fraction: Fraction = 0.2
    split_file: PathString | None = None
    labeled_fraction: Fraction = 1.0
    num_labeled: int | None = None
    selection: Literal["random", "suggested"] = "random"
    validation_fraction: Fraction = 0.0
    development: bool = False
    folds: NonNegativeInt = 0
    fold: NonNegativeInt = 0
