"""The registry of readers, each of which converts a publisher's file layout to a `Dataset`."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from rankmatch_jax.data import classes
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.readers import (
    ages,
    custom,
    demo,
    emotions,
    features,
    pde,
    tfds_labeled,
    tfds_sets,
)
from rankmatch_jax.data.window_setting import apply_window_setting
from rankmatch_jax.tasks import CLASSIFICATION, DISTRIBUTION
from rankmatch_jax.utils.errors import UserError, format_names

_LIST_KEYS = ("targets", "raters", "labels", "ignore", "missing", "feature_columns")
_COLUMN_KEYS = ("image_column", "split_column", "group_column", "rater_column")
_FORMAT_KEYS = ("encoding", "image_pattern", "group_pattern")


class Reader(NamedTuple):
    """A read function, and the fields of `DataConfig` that it uses besides `SHARED_KEYS`."""

    read: Callable[[DataConfig], Dataset]
    keys: tuple[str, ...] = ("dir",)


READERS = {
    "demo": Reader(demo.read_demo, ()),
    "raf": Reader(emotions.read_raf),
    "emotion6": Reader(emotions.read_emotion6),
    "flickr": Reader(emotions.read_flickr_or_twitter),
    "twitter": Reader(emotions.read_flickr_or_twitter),
    "ferplus": Reader(emotions.read_ferplus),
    "cifar10h": Reader(tfds_sets.read_cifar10h),
    "tfds": Reader(tfds_labeled.read_tfds, ("dir", "targets", "image_column")),
    "pde": Reader(pde.read_pde, ("dir", "variant")),
    "utkface": Reader(ages.read_utkface),
    "agedb": Reader(ages.read_agedb),
    "ixi": Reader(ages.read_ixi),
    "features": Reader(features.read_features, ("file", "targets", "labels")),
    "custom": Reader(
        custom.read_custom, ("file", "dir", *_LIST_KEYS, *_COLUMN_KEYS, *_FORMAT_KEYS)
    ),
}
SHARED_KEYS = ("name", "task", "unlabeled_tfds", "unlabeled_split", "window")


def finalize_dataset(dataset: Dataset, config: DataConfig) -> Dataset:
    """Applies `data.window`, applies `data.task` and appends `data.unlabeled_tfds`."""
    dataset = apply_window_setting(dataset, config.window)
    if (
        config.task == CLASSIFICATION.name
        and dataset.task == DISTRIBUTION
        and dataset.has_label.any()
    ):
        dataset = classes.convert_to_classification(dataset)
    if config.task == DISTRIBUTION.name and dataset.task == CLASSIFICATION:
        dataset = dataclasses.replace(dataset, task=DISTRIBUTION)
    if config.task not in (None, dataset.task.name) and not dataset.issues:
        raise UserError(f"data.task is '{config.task}'; this data set needs '{dataset.task.name}'.")
    if config.unlabeled_tfds is None:
        return dataset
    if not isinstance(dataset.input_spec, ImageSpec):
        kind = format_names(filter(None, dataset.input_spec.parts)) or f"{dataset.modality}s"
        raise UserError(f"data.unlabeled_tfds adds single images, but the inputs are {kind}.")
    ids, images = tfds_sets.read_unlabeled_split(config.unlabeled_tfds, config.unlabeled_split)
    return dataset.append_unlabeled(ids, images)
