"""Reads any labeled tensorflow-datasets (TFDS) data set of images or feature vectors."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, check_limits, make_issues, normalize_votes
from rankmatch_jax.data.decoding.input_spec import ImageSpec, VectorSpec
from rankmatch_jax.data.readers.tfds_sets import TfdsDirectory
from rankmatch_jax.tasks import CLASSIFICATION, DISTRIBUTION, MULTILABEL, REGRESSION, TASKS, Task
from rankmatch_jax.utils.errors import UserError, format_names, make_unknown_name_error

# The role of a split by its name. A split of unlabeled records is part of the training set.
_ROLE_BY_SPLIT = {
    **dict.fromkeys(("train", "unlabeled", "unlabelled"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}

log = logging.getLogger(__name__)


def _get_class_names(feature: Any) -> Sequence[str]:
    """Returns the classes of a `ClassLabel` or of a `Sequence` of them; else nothing."""
    return feature.names if getattr(feature, "num_classes", None) else ()


def _is_numeric(feature: Any) -> bool:
    """Returns whether `feature` is a class, a list of classes, a number or a fixed-size vector."""
    import tensorflow_datasets as tfds

    if _get_class_names(feature):
        return len(feature.shape) <= 1
    return (
        isinstance(feature, tfds.features.Tensor)
        and np.dtype(feature.np_dtype).kind in "biuf"
        and len(feature.shape) <= 1
        and None not in feature.shape
    )


def _match_features(records: TfdsDirectory, prefixes: Any) -> list[str]:
    """Returns the features under `prefixes`: a name or, like a supervised key, a tree of names."""
    return [
        name
        for prefix in jax.tree.leaves(prefixes)
        for name in records.features
        if f"{name}/".startswith(f"{prefix}/")
    ]


def _select_targets(records: TfdsDirectory, config: DataConfig) -> list[str]:
    """Returns the features of `data.targets`, else the supervised key, else the only class."""
    options = [name for name, feature in records.features.items() if _is_numeric(feature)]
    for prefix in config.targets:
        if not _match_features(records, prefix):
            raise make_unknown_name_error("feature in data.targets", prefix, options)
    names = _match_features(records, config.targets or (records.info.supervised_keys or ())[1:2])
    if not names:
        classes = [name for name in options if _get_class_names(records.features[name])]
        candidates = ["label"] if "label" in options else classes or options
        names = candidates if len(candidates) == 1 else []
    if not names or not set(names) <= set(options):
        raise UserError(
            f"The targets of {records.info.name} are {format_names(names) or 'ambiguous'}. Expected"
            f" data.targets to name classes or numbers: {format_names(options) or 'it has none'}."
        )
    return list(dict.fromkeys(names))


def _select_inputs(records: TfdsDirectory, config: DataConfig, targets: Sequence[str]) -> list[str]:
    """Returns one image feature or, if there is none, the numeric features of the input vector."""
    if config.image_column:
        if config.image_column not in records.image_names:
            raise make_unknown_name_error(
                "data.image_column", config.image_column, records.image_names
            )
        return [config.image_column]
    names = _match_features(records, (records.info.supervised_keys or ["image"])[0])
    if records.image_names:
        names = [name for name in names if name in records.image_names] or records.image_names
        if len(names) > 1:
            raise UserError(f"Expected data.image_column to be one of {format_names(names)}.")
        return names
    options = [name for name, x in records.features.items() if _is_numeric(x)]
    vectors = [name for name in options if records.features[name].shape and name not in targets]
    names = [name for name in names or vectors or options if name not in targets]
    if not names or not all(_is_numeric(records.features[name]) for name in names):
        raise UserError(
            f"{records.info.name} has the features {format_names(list(records.features))}."
            " Expected an image, or numbers and classes as its inputs."
        )
    return names


def _list_column_names(features: Mapping[str, Any]) -> list[str]:
    names: list[str] = []
    for name, feature in features.items():
        prefix = f"{name}=" if len(features) > 1 else ""
        if classes := _get_class_names(feature):
            # ImageNet's English names repeat, and column names must not.
            is_unique = len(set(classes)) == len(classes)
            names += [prefix + (x if is_unique else f"{x}_{i}") for i, x in enumerate(classes)]
        else:
            names += [f"{name}_{i}" for i in range(feature.shape[0])] if feature.shape else [name]
    return names


def _encode_column(feature: Any, values: Sequence[Any]) -> np.ndarray:
    """Returns `[records, columns]` numbers. Classes are one-hot, and NaN for TFDS's label -1."""
    if not (classes := _get_class_names(feature)):
        return np.array([np.ravel(feature.decode_example_np(value)) for value in values], float)
    matrix = np.zeros((len(values), len(classes)))
    for row, value in zip(matrix, values, strict=True):
        if np.any(value < 0):
            row[:] = np.nan
        else:
            row[value] = 1
    # A split without any tag has withheld labels, rather than only negatives.
    return matrix if matrix.any() else np.full_like(matrix, np.nan)


def _infer_task(features: Mapping[str, Any], targets: np.ndarray) -> Task:
    first, *others = features.values()
    if not others and _get_class_names(first) and not first.shape:
        return CLASSIFICATION
    if all(_get_class_names(x) or x.np_dtype == np.bool_ for x in features.values()):
        return MULTILABEL
    rows = targets[~np.isnan(targets).any(-1)]
    if targets.shape[1] == 1 or (rows < 0).any():
        return REGRESSION
    if np.allclose(rows.sum(-1), 1, atol=1e-3):
        return DISTRIBUTION
    if (rows % 1).any():
        return REGRESSION
    raise UserError(
        f"The integer targets {format_names(list(features))} could be votes, tags or measurements."
        " Expected data.task to be distribution, multilabel or regression."
    )


def _assign_splits(records: TfdsDirectory) -> dict[str, str]:
    """Returns the role of each split to read; "" for all if none is named "train"."""
    splits = [name for name, split in records.info.splits.items() if split.num_examples]
    if "train" not in splits:
        return dict.fromkeys(splits, "")
    if ignored := [name for name in splits if name not in _ROLE_BY_SPLIT]:
        log.info("The splits %s are not read.", format_names(ignored))
    return {name: _ROLE_BY_SPLIT[name] for name in splits if name in _ROLE_BY_SPLIT}


def _ensure_test_split(split_map: Mapping[str, str]) -> dict[str, str]:
    """Without a test split, tests on the validation split, or lets a test set be drawn."""
    if "test" in split_map.values():
        return dict(split_map)
    if "validation" in split_map.values():
        log.info("No test split has labels, so the validation split is the test set.")
        return {name: "test" if role == "validation" else role for name, role in split_map.items()}
    return dict.fromkeys(split_map, "")


def _convert_targets(
    task: Task, targets: np.ndarray, names: Sequence[str], ids: Sequence[str]
) -> dict[str, Any]:
    """Validates `targets` for `task`, and returns the `Dataset` fields that describe them."""
    fields = {"task": task, "targets": targets, "target_names": names}
    if task is CLASSIFICATION and len(names) == 1:  # Numbers that name classes.
        classes = np.unique(targets[~np.isnan(targets)])
        check_limits(0, len(classes))
        targets = np.where(np.isnan(targets), np.nan, targets == classes)
        fields |= {"targets": targets, "target_names": [f"{x:.15g}" for x in classes]}
    is_invalid = np.isinf(targets)
    if task.is_categorical:
        is_invalid = (targets != 0) & (targets != 1) & ~np.isnan(targets)
    if task is CLASSIFICATION:
        is_invalid |= np.abs(targets.sum(-1, keepdims=True) - 1) > 0
    issues = make_issues(ids, is_invalid.any(-1), f"a target is invalid for data.task={task.name}")
    if task is DISTRIBUTION:
        fields["targets"], fields["vote_counts"], issues = normalize_votes(targets, ids)
    return fields | {"issues": issues}


def read_tfds(config: DataConfig) -> Dataset:
    """Reads the prepared TFDS data set in `data.dir`, with its splits.

    Labels and feature vectors are held in memory. Images stay in their shards.

    Args:
      config: `targets`, `image_column` and `task` override what the data set's features imply.

    Returns:
      The data set, whose ids are `split/index`.
    """
    if config.dir is None:
        raise UserError("data.name=tfds needs data.dir, the directory of a prepared data set.")
    records = TfdsDirectory(Path(config.dir))
    target_features = {name: records.features[name] for name in _select_targets(records, config)}
    target_names = _list_column_names(target_features)
    input_names = _select_inputs(records, config, list(target_features))
    check_limits(0, len(target_names))

    def read_matrix(split: str, names: Sequence[str]) -> np.ndarray:
        columns = records.read_columns(split, names)
        return np.hstack([_encode_column(records.features[x], columns[x]) for x in names])

    split_map = _assign_splits(records)
    targets_by_split = {split: read_matrix(split, list(target_features)) for split in split_map}
    for split in split_map.keys() & {"unlabeled", "unlabelled"}:
        targets_by_split[split][:] = np.nan
    split_map = _ensure_test_split(
        {
            split: role
            for split, role in split_map.items()
            if role in ("train", "") or not np.isnan(targets_by_split[split]).all()
        }
    )
    if not split_map:
        raise UserError(f"{config.dir} has no records; expected a prepared data set.")
    ids = [
        f"{split}/{index}" for split in split_map for index in range(len(targets_by_split[split]))
    ]
    splits = [role for split, role in split_map.items() for _ in targets_by_split[split]]
    targets = np.concatenate([targets_by_split.pop(split) for split in split_map])
    task = TASKS[config.task] if config.task else _infer_task(target_features, targets)
    inputs: Any
    if records.image_names:
        inputs = [
            image for split in split_map for image in records.list_images(split, input_names[0])
        ]
    else:
        inputs = np.concatenate([read_matrix(split, input_names) for split in split_map])
    return Dataset(
        ids=ids,
        inputs=inputs,
        input_spec=ImageSpec() if records.image_names else VectorSpec(feature_dim=inputs.shape[1]),
        splits=splits,
        **_convert_targets(task, targets, target_names, ids),
    )
