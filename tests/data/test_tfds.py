"""Tests `data.name=tfds` on generated tensorflow-datasets directories."""

import collections
import io
import struct
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image
from tensorflow_datasets.image_classification import cifar

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.readers.tfds_labeled import read_tfds
from rankmatch_jax.data.readers.tfds_sets import CIFAR10_CLASSES
from rankmatch_jax.utils.errors import UserError

CLASSES = ["cat", "dog", "fox"]


def encode_image(intensity):
    png = io.BytesIO()
    Image.new("RGB", (8, 8), (intensity,) * 3).save(png, "PNG")
    return io.BytesIO(png.getvalue())


def write_dataset(directory, features, records_by_split, suffix="array_record", **metadata):
    """Writes each split as two shards."""
    features, split_infos = tfds.features.FeaturesDict(features), []
    directory = directory / "pets/1.0.0"
    directory.mkdir(parents=True)
    for split, records in records_by_split.items():
        serialized = [features.serialize_example(record) for record in records]
        shards = serialized[:1], serialized[1:]
        for index, shard in enumerate(shards):
            path = directory / f"pets-{split}.{suffix}-{index:05d}-of-00002"
            if suffix == "tfrecord":
                path.write_bytes(
                    b"".join(struct.pack("<Q4x", len(r)) + r + bytes(4) for r in shard)
                )
                continue
            writer = ArrayRecordWriter(str(path), "group_size:1")
            for record in shard:
                writer.write(record)
            writer.close()
        split_infos.append(tfds.core.SplitInfo(split, list(map(len, shards)), 0))
    tfds.folder_dataset.write_metadata(
        data_dir=directory, features=features, split_infos=split_infos, check_data=False, **metadata
    )


def write_images(directory, feature, labels_by_split, suffix="array_record"):
    """Writes images whose intensity is 10 times their index in the split."""
    records = {
        split: [{"image": encode_image(10 * i), "label": x} for i, x in enumerate(labels)]
        for split, labels in labels_by_split.items()
    }
    write_dataset(directory, {"image": tfds.features.Image(), "label": feature}, records, suffix)


def read_directory(directory, **fields):
    return read_tfds(DataConfig(name="tfds", dir=str(directory), **fields))


@pytest.mark.parametrize("suffix", ["array_record", "tfrecord"])
def test_read_tfds_with_class_labels_aligns_images_targets_and_splits(tmp_path, suffix):
    labels = {"train": [2, 0, -1], "validation": [1, 1], "test": [0, 2], "unlabelled": [0, 0]}
    write_images(tmp_path, tfds.features.ClassLabel(names=CLASSES), labels, suffix)
    dataset = read_directory(tmp_path)
    assert (dataset.task.name, dataset.target_names) == ("classification", CLASSES)
    assert len(dataset.ids) == 9 and not dataset.issues
    rows = zip(dataset.ids, dataset.inputs, dataset.targets, dataset.splits, strict=True)
    for name, image, target, role in rows:
        split, index = name.split("/")
        label = -1 if split == "unlabelled" else labels[split][int(index)]
        assert role == split.replace("unlabelled", "train")
        assert Image.open(io.BytesIO(image.read())).getpixel((0, 0))[0] == 10 * int(index)
        np.testing.assert_array_equal(target, np.eye(3)[label] if label >= 0 else np.nan)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"train": [0, 1], "validation": [0, 1, 2], "test": [-1, -1]}, {"train": 2, "test": 3}),
        ({"train": [0, 1], "extra": [0, 1]}, {"": 2}),
        ({"test": [0, 1]}, {"": 2}),
    ],
)
def test_read_tfds_without_labeled_train_and_test_splits_reassigns_roles(
    tmp_path, labels, expected
):
    write_images(tmp_path, tfds.features.ClassLabel(names=CLASSES), labels)
    assert collections.Counter(read_directory(tmp_path).splits) == expected


TAGS = tfds.features.Sequence(tfds.features.ClassLabel(names=CLASSES))
FLOATS, INTEGERS = (tfds.features.Tensor(shape=(2,), dtype=x) for x in (np.float32, np.int64))
FLAGS = {"bald": np.bool_, "young": np.bool_}


@pytest.mark.parametrize(
    ("feature", "labels", "fields", "expected_task", "expected_targets"),
    [
        (TAGS, [[0, 2], []], {}, "multilabel", [[1, 0, 1], [0, 0, 0]]),
        (
            FLAGS,
            [{"bald": True, "young": False}] * 2,
            {"targets": ("label",)},
            "multilabel",
            [[1, 0]] * 2,
        ),
        (np.float32, [1.5, -2], {}, "regression", [[1.5], [-2]]),
        (np.int64, [7, 3], {"task": "classification"}, "classification", [[0, 1], [1, 0]]),
        (FLOATS, [[0.25, 0.75], [1, 0]], {}, "distribution", [[0.25, 0.75], [1, 0]]),
        (
            INTEGERS,
            [[1, 3], [2, 0]],
            {"task": "distribution"},
            "distribution",
            [[0.25, 0.75], [1, 0]],
        ),
    ],
)
def test_read_tfds_for_each_label_type_gives_task_and_targets(
    tmp_path, feature, labels, fields, expected_task, expected_targets
):
    write_images(tmp_path, feature, {"train": labels})
    dataset = read_directory(tmp_path, **fields)
    assert (dataset.task.name, dataset.targets.tolist()) == (expected_task, expected_targets)
    assert len(dataset.target_names) == len(expected_targets[0]) and not dataset.issues


def test_read_tfds_with_supervised_keys_and_no_image_reads_vectors(tmp_path):
    encoded = tfds.features.Tensor(shape=(2,), dtype=np.float64, encoding="zlib")
    features = {"x": {"a": encoded, "b": np.int32}, "y": np.float32, "row": np.int32}
    records = [{"x": {"a": [i, 0.5], "b": 7}, "y": 2 * i, "row": i} for i in range(2)]
    write_dataset(tmp_path, features, {"train": records}, supervised_keys=("x", "y"))
    dataset = read_directory(tmp_path)
    assert dataset.inputs.tolist() == [[0, 0.5, 7], [1, 0.5, 7]]
    assert dataset.targets.tolist() == [[0], [2]]


@pytest.mark.parametrize(
    ("metadata", "fields", "expected_inputs"),
    [
        ({"supervised_keys": ({"length": "a", "kind": "b"}, "y")}, {}, [[0, 0, 1, 5]] * 2),
        ({}, {"targets": ("y",)}, [[5, 0, 0, 1, 9]] * 2),
    ],
)
def test_read_tfds_with_scalar_columns_reads_vectors(tmp_path, metadata, fields, expected_inputs):
    """The layouts of penguins, whose supervised key is a dictionary, and higgs, which has none."""
    features = dict.fromkeys("acy", np.float32) | {"b": tfds.features.ClassLabel(names=CLASSES)}
    records = [{"a": 5, "b": 2, "c": 9, "y": y} for y in (1, 2)]
    write_dataset(tmp_path, features, {"train": records}, **metadata)
    dataset = read_directory(tmp_path, **fields)
    assert (dataset.inputs.tolist(), dataset.targets.tolist()) == (expected_inputs, [[1], [2]])


def test_read_tfds_with_float_image_does_not_read_it_as_colors(tmp_path):
    features = {"image": tfds.features.Image(shape=(8, 8, 1), dtype=np.float32), "label": np.int64}
    write_dataset(tmp_path, features, {"train": []})
    with pytest.raises(UserError, match="Expected an image"):
        read_directory(tmp_path)


def test_read_tfds_on_output_of_cifar10_builder_returns_its_records(tmp_path, monkeypatch):
    """Runs TFDS's own builder on files in the publisher's binary format."""
    source_directory, rng = tmp_path / "cifar-10-batches-bin", np.random.default_rng(0)
    source_directory.mkdir()
    (source_directory / "batches.meta.txt").write_text("\n".join(CIFAR10_CLASSES))
    expected = {}
    for name in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        rows = np.c_[rng.integers(0, 10, 3), rng.integers(0, 256, (3, 3072))].astype(np.uint8)
        rows.tofile(source_directory / f"{name}.bin")
        split = "test" if name == "test_batch" else "train"
        expected |= {row[1:].tobytes(): (split, CIFAR10_CLASSES[row[0]]) for row in rows}

    # The builder uses TensorFlow to open files and to encode PNG, and downloads the archive.
    monkeypatch.setattr(cifar, "tf", mock.Mock(**{"io.gfile.GFile": open}))
    monkeypatch.setattr(
        "tensorflow_datasets.core.features.image_feature._ImageEncoder._encode_image",
        lambda self, pixels: self._encode_pil_image(Image.fromarray(pixels)),
    )
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: tmp_path)
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    builder = cifar.Cifar10(data_dir=tmp_path / "prepared", file_format="array_record")
    builder.download_and_prepare()

    dataset, actual = read_directory(tmp_path / "prepared"), {}
    for image, target, split in zip(dataset.inputs, dataset.targets, dataset.splits, strict=True):
        planes = np.moveaxis(np.asarray(Image.open(io.BytesIO(image.read()))), -1, 0)
        actual[planes.tobytes()] = split, dataset.target_names[target.argmax()]
    assert actual == expected and dataset.task.name == "classification"


def test_read_tfds_with_invalid_settings_or_files_raises(tmp_path):
    write_images(tmp_path, INTEGERS, {"train": [[1, 3], [2, 0]]}, "tfrecord")
    for fields, message in [
        ({}, "Expected data.task to be"),
        ({"targets": ("labels",)}, "label"),
        ({"targets": ("image",)}, "Expected data.targets to name classes or numbers"),
        ({"image_column": "label"}, "data.image_column"),
    ]:
        with pytest.raises(UserError, match=message):
            read_directory(tmp_path, **fields)
    assert len(read_directory(tmp_path, task="multilabel").issues) == 2
    shard = next(tmp_path.glob("**/*00001-of-00002"))
    shard.write_bytes(shard.read_bytes()[:20])
    with pytest.raises(UserError, match="Record 1 of the split 'train'"):
        read_directory(tmp_path)
    shard.unlink()
    with pytest.raises(UserError, match="is missing"):
        read_directory(tmp_path)
