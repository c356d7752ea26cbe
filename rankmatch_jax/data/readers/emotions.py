"""Readers of the emotion data sets RAF-ML, Emotion6, Flickr-LDL, Twitter-LDL and FER+."""

import dataclasses
import functools
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, normalize_votes
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.decoding.sources import ImageSource, LazyRecord
from rankmatch_jax.data.readers.publisher_files import find_file, read_fields, require_file
from rankmatch_jax.data.tables import loaders
from rankmatch_jax.tasks import DISTRIBUTION
from rankmatch_jax.utils.errors import DataIssue, UserError, raise_issues

RAF_CLASSES = ("surprise", "fear", "disgust", "happiness", "sadness", "anger")
EMOTION6_CLASSES = ("anger", "disgust", "fear", "joy", "sadness", "surprise", "neutral")
_NEGATIVE_EMOTIONS = ("anger", "disgust", "fear")
MIKELS_CLASSES = ("amusement", "awe", "contentment", "excitement", *_NEGATIVE_EMOTIONS, "sadness")
FERPLUS_CLASSES = ("neutral", "happiness", "surprise", "sadness", *_NEGATIVE_EMOTIONS, "contempt")
_FERPLUS_SPLITS = {"Training": "train", "PublicTest": "validation", "PrivateTest": "test"}
_FERPLUS_DIRECTORIES = {
    "train": "FER2013Train",
    "validation": "FER2013Valid",
    "test": "FER2013Test",
}

log = logging.getLogger(__name__)


def build_vote_dataset(
    ids: Sequence[str],
    images: Sequence[ImageSource],
    votes: Any,
    class_names: Sequence[str],
    splits: Sequence[str] | None = None,
) -> Dataset:
    """Builds a label distribution data set of images.

    Args:
      ids: Each sample's id.
      images: Each sample's image.
      votes: Vote counts or fractions, `[samples, classes]`.
      class_names: One name per class.
      splits: Each sample's split, if the publisher defines them.

    Returns:
      The data set, with targets that sum to 1.
    """
    distributions, vote_counts, issues = normalize_votes(np.array(votes, float), ids)
    return Dataset(
        ids=ids,
        inputs=images,
        targets=distributions,
        target_names=class_names,
        task=DISTRIBUTION,
        input_spec=ImageSpec(),
        splits=splits,
        vote_counts=vote_counts,
        issues=issues,
    )


def _open_zip_members(path: Path, names: Sequence[str]) -> list[ImageSource]:
    archive = zipfile.ZipFile(path)
    members = {Path(member).name: member for member in archive.namelist()}
    return [LazyRecord(functools.partial(archive.read, members.get(name, name))) for name in names]


def read_raf(config: DataConfig) -> Dataset:
    """Reads RAF-ML's aligned faces, from a directory or a ZIP archive."""
    label_file = require_file(config, "EmoLabel/distribution.txt")
    votes = read_fields(label_file, len(RAF_CLASSES))
    path = require_file(config, "Image/aligned/*_aligned.jpg", "Image/aligned.zip")
    names = [f"{Path(name).stem}_aligned.jpg" for name in votes]
    is_archive = path.suffix == ".zip"
    images = _open_zip_members(path, names) if is_archive else [*map(path.with_name, names)]
    splits = None
    if (split_file := label_file.with_name("partition_label.txt")).exists():
        is_test = read_fields(split_file, 1)
        missing_ids = [name for name in votes if name not in is_test]
        raise_issues([DataIssue(f"{split_file.name} lacks an image", n) for n in missing_ids])
        splits = ["test" if is_test[name][0] else "train" for name in votes]
    return build_vote_dataset(list(votes), images, list(votes.values()), RAF_CLASSES, splits)


def read_emotion6(config: DataConfig) -> Dataset:
    """Reads Emotion6, without its first two values, valence and arousal."""
    label_file = require_file(config, "ground_truth.txt")
    rows = read_fields(label_file, 2 + len(EMOTION6_CLASSES), has_header=True)
    images = [label_file.parent / "images" / name for name in rows]
    return build_vote_dataset(list(rows), images, [r[2:] for r in rows.values()], EMOTION6_CLASSES)


def read_flickr_or_twitter(config: DataConfig) -> Dataset:
    """Reads Flickr-LDL or Twitter-LDL, which contain truncated JPEG files."""
    label_file = require_file(config, "ground_truth.txt", f"{config.name}ldl_config.mat")
    if label_file.suffix == ".txt":
        votes = read_fields(label_file, len(MIKELS_CLASSES), has_header=True)
    else:
        import h5py

        with h5py.File(label_file) as file:
            votes = {f"{n}.jpg": row for n, row in enumerate(file["vote"][()].T.tolist(), 1)}
    directory = require_file(config, "images")
    images = [directory / (name if Path(name).suffix else f"{name}.jpg") for name in votes]
    dataset = build_vote_dataset(list(votes), images, list(votes.values()), MIKELS_CLASSES)
    return dataclasses.replace(dataset, input_spec=ImageSpec(allow_truncated=True))


def _parse_gray_pixels(text: str) -> np.ndarray:
    return np.array(text.split(), np.uint8).reshape(48, 48)


def read_ferplus(config: DataConfig) -> Dataset:
    """Reads FER+'s votes, with images from `fer2013.csv` or from PNG directories."""
    table = loaders.load_table(require_file(config, "fer2013new.csv"), ("Usage", "Image name"))
    votes, issues = table.read_numbers(FERPLUS_CLASSES)
    raise_issues(issues)
    names = table["Image name"].cells
    indices = [index for index, name in enumerate(names) if name and votes[index].sum() > 0]
    log.info("Excluded %d rows with no name or no vote for an emotion.", len(names) - len(indices))
    ids = [names[index] for index in indices]
    splits = [_FERPLUS_SPLITS[table["Usage"].cells[index]] for index in indices]
    images: list[ImageSource]
    if (pixel_file := find_file(config, "fer2013.csv")) is not None:
        pixels = loaders.load_table(pixel_file, ("pixels",))["pixels"].cells
        if len(pixels) != len(names):
            raise UserError(f"{pixel_file} has {len(pixels)} rows; expected {len(names)}.")
        images = [LazyRecord(functools.partial(_parse_gray_pixels, pixels[i])) for i in indices]
    else:
        root = require_file(config, "FER2013Train", "fer2013.csv").parent
        images = [root / _FERPLUS_DIRECTORIES[s] / n for s, n in zip(splits, ids, strict=True)]
        if not any(root.glob("FER2013Train/*.png")):
            raise UserError(
                f"{root / 'FER2013Train'} has no images: FER+ ships only the votes. Download"
                f" fer2013.csv from Kaggle's FER2013 challenge into {root}."
            )
    return build_vote_dataset(ids, images, votes[indices], FERPLUS_CLASSES, splits)
