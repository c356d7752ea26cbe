"""Reads the records of tensorflow-datasets (TFDS) directories on demand, and CIFAR-10H."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset, check_limits
from rankmatch_jax.data.decoding.sources import ImageSource, LazyRecord
from rankmatch_jax.data.readers.emotions import build_vote_dataset
from rankmatch_jax.data.readers.publisher_files import require_file
from rankmatch_jax.utils.errors import UserError, format_names, make_unknown_name_error

_CIFAR10_ANIMALS = ("bird", "cat", "deer", "dog", "frog", "horse")
CIFAR10_CLASSES = ("airplane", "automobile", *_CIFAR10_ANIMALS, "ship", "truck")


class _TfRecordSource:
    """A random-access source of TFRecord shards, which TFDS reads only through TensorFlow."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._spans: list[tuple[Path, int, int]] = []
        for path in paths:
            # A record is its length, a checksum of four bytes, its content and another checksum.
            with path.open("rb") as file:
                while len(header := file.read(12)) == 12:
                    (length,) = struct.unpack("<Q4x", header)
                    self._spans.append((path, file.tell(), length))
                    file.seek(length + 4, 1)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> bytes:
        path, start, length = self._spans[index]
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)


class TfdsDirectory:
    """A prepared TFDS data set. Nothing is downloaded, and only requested records are read.

    Attributes:
      info: Its `tfds.core.DatasetInfo`.
      features: Its feature connectors by name; nested names are joined with "/".
      image_names: The names of the features that are one image of integers. TFDS stores the bytes
        of a float image, such as a depth map, as the four channels of a PNG file.
    """

    def __init__(self, directory: Path) -> None:
        import tensorflow_datasets as tfds

        info_files = sorted(directory.glob("**/dataset_info.json"))
        if len(info_files) != 1:
            names = [str(file.parent.relative_to(directory)) for file in info_files]
            raise UserError(
                f"{directory} contains {len(info_files)} tensorflow-datasets data sets; expected a"
                " directory with exactly one dataset_info.json."
                + (f" Choose one of its subdirectories {format_names(names)}." if names else "")
            )

        def convert_to_dict(feature: Any) -> Any:
            if not isinstance(feature, tfds.features.FeaturesDict):
                return feature
            # The stored order is that of a protobuf map, which differs between processes.
            return {name: convert_to_dict(feature[name]) for name in sorted(feature.keys())}

        self._builder = tfds.builder_from_directory(info_files[0].parent)
        self._sources: dict[str, Any] = {}
        self.info = self._builder.info
        self.features = traverse_util.flatten_dict(convert_to_dict(self.info.features), sep="/")
        self.image_names = [
            name
            for name, x in self.features.items()
            if isinstance(x, tfds.features.Image) and np.issubdtype(x.np_dtype, np.integer)
        ]

    def _open_split(self, split: str) -> Any:
        """Returns the random-access source of the serialized records of `split`."""
        import tensorflow_datasets as tfds

        if split in self._sources:
            return self._sources[split]
        if split not in self.info.splits:
            raise make_unknown_name_error("split", split, self.info.splits)
        record_count = self.info.splits[split].num_examples
        check_limits(record_count, 0)
        shards = [Path(path) for path in self.info.splits[split].filepaths]
        if missing_shards := [shard for shard in shards if not shard.exists()]:
            raise UserError(f"The shard {missing_shards[0]} of the split '{split}' is missing.")
        source: Any
        if any(".tfrecord" in shard.name for shard in shards):
            source = _TfRecordSource(shards)
        else:  # `tfds.data_source` makes this call, after it has looked up a builder by name.
            raw_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
            source = self._builder.as_data_source(split, deserialize_method=raw_bytes)
        if len(source) != record_count:
            raise UserError(
                f"The split '{split}' of {self._builder.data_dir} has {len(source)} records;"
                f" expected the {record_count} that dataset_info.json declares."
            )
        return self._sources.setdefault(split, source)

    def _make_parser(self, names: Sequence[str]) -> Callable[[bytes], Mapping[str, Any]]:
        import tensorflow_datasets as tfds

        specs = {name: self.features[name].get_serialized_info() for name in names}
        return tfds.core.example_parser.ExampleParserNp(specs).parse_example

    def read_columns(self, split: str, names: Sequence[str]) -> dict[str, list[Any]]:
        """Streams `split` once, and returns the undecoded values of the features `names`."""
        import grain  # It imports Orbax and protobuf, which would delay every command.

        records = grain.MapDataset.source(self._open_split(split)).map(self._make_parser(names))
        columns: dict[str, list[Any]] = {name: [] for name in names}
        try:
            for record in records.to_iter_dataset(grain.ReadOptions(2, prefetch_buffer_size=32)):
                for name in names:
                    columns[name].append(record[name])
        except Exception as error:  # Each file format and protobuf has its own exception type.
            raise UserError(
                f"Record {len(columns[names[0]])} of the split '{split}' of"
                f" {self._builder.data_dir} is unreadable: {error}"
            ) from error
        return columns

    def list_images(self, split: str, name: str | None = None) -> list[ImageSource]:
        """Returns a lazy image per record, from the feature `name`, "image" or the first image."""
        if not self.image_names:
            raise UserError(f"{self._builder.data_dir} has no image feature.")
        key = name or ("image" if "image" in self.image_names else self.image_names[0])
        source, parse = self._open_split(split), self._make_parser([key])

        def read_image(index: int) -> bytes:
            return parse(source[index])[key]

        return [LazyRecord(functools.partial(read_image, index)) for index in range(len(source))]


def read_unlabeled_split(directory: str, split: str) -> tuple[list[str], list[ImageSource]]:
    """Returns the ids and images of a TFDS split, without reading its labels."""
    records = TfdsDirectory(Path(directory))
    images = records.list_images(split)
    return [f"{records.info.name}/{split}/{index}" for index in range(len(images))], images


def read_cifar10h(config: DataConfig) -> Dataset:
    """Reads CIFAR-10H's vote counts, with test images in CIFAR-10's binary or TFDS format."""
    counts = np.load(require_file(config, "cifar10h-counts.npy"))
    image_file = require_file(config, "test_batch.bin", "dataset_info.json")
    images: dict[str, ImageSource]
    if image_file.suffix == ".bin":
        planes = np.fromfile(image_file, np.uint8).reshape(-1, 3073)[:, 1:].reshape(-1, 3, 32, 32)
        images = {f"test_{i:05d}": image for i, image in enumerate(np.moveaxis(planes, 1, -1))}
    else:  # Its records are shuffled, and their ids give the original order.
        records = TfdsDirectory(image_file.parent)
        names = map(bytes.decode, records.read_columns("test", ["id"])["id"])
        images = dict(zip(names, records.list_images("test"), strict=True))
    ids = [f"test_{index:05d}" for index in range(len(counts))]
    if set(ids) != images.keys():
        raise UserError(f"{image_file} lacks the expected {len(ids)} test images that have votes.")
    return build_vote_dataset(ids, [images[name] for name in ids], counts, CIFAR10_CLASSES)
