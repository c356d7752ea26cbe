"""Each reader on a miniature of its publisher's layout, and on real label files."""

import io
import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

from rankmatch_jax import UserError
from rankmatch_jax.data import readers
from rankmatch_jax.data.config import DataConfig, SplitConfig
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.readers import pde, publisher_files
from rankmatch_jax.data.splits import assign_splits
from rankmatch_jax.data.validation import validate_dataset
from tests.helpers import require_real_data, save_image

decode_image = ImageSpec().decode


def read_dataset(name, directory=None, **settings):
    config = DataConfig(name, directory and str(directory), **settings)
    return readers.finalize_dataset(readers.READERS[name].read(config), config)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\r\n".join(lines) + "\r\n")


def get_mean_intensity(dataset, row):
    return round(decode_image(dataset.inputs[row], 8).mean())


@pytest.mark.parametrize("name", publisher_files.DOWNLOAD_HINTS)
def test_reader_without_files_raises_with_download_hint(tmp_path, name):
    with pytest.raises(UserError) as error:
        read_dataset(name, tmp_path)
    assert publisher_files.DOWNLOAD_HINTS[name] in str(error.value) and str(tmp_path) in str(
        error.value
    )


@pytest.mark.parametrize("is_zipped", [False, True])
def test_read_raf_from_directory_or_zip_gives_images_and_splits(tmp_path, is_zipped):
    root = tmp_path / "RAF-ML"
    write_lines(
        root / "EmoLabel/distribution.txt", [f"000{i}.jpg 0.5 0 0 0.5 0 0 " for i in range(6)]
    )
    write_lines(
        root / "EmoLabel/partition_label.txt", [f"000{i}.jpg {int(i == 4)}" for i in range(6)]
    )
    for index in range(6):
        save_image(root / f"Image/aligned/000{index}_aligned.jpg", index)
    expected = decode_image(root / "Image/aligned/0003_aligned.jpg", 8)
    if is_zipped:
        shutil.make_archive(root / "Image/aligned", "zip", root / "Image", "aligned")
        shutil.rmtree(root / "Image/aligned")
    dataset = read_dataset("raf", tmp_path)
    assert (dataset.ids[3], dataset.splits.index("test"), dataset.targets[0, 3]) == (
        "0003.jpg",
        4,
        0.5,
    )
    np.testing.assert_array_equal(decode_image(dataset.inputs[3], 8), expected)


def test_read_emotion6_skips_valence_and_arousal(tmp_path):
    header = "[image_filename]\t[valence]\t[arousal]\t[prob. anger]"
    write_lines(
        tmp_path / "ground_truth.txt", [header, "disgust/1.jpg\t2.5\t4\t0\t0\t0\t1\t0\t0\t0"]
    )
    file = save_image(tmp_path / "images/disgust/1.jpg", 0)
    dataset = read_dataset("emotion6", tmp_path)
    assert (dataset.inputs, dataset.target_names[dataset.targets[0].argmax()]) == ([file], "joy")


@pytest.mark.parametrize("name", ["flickr", "twitter"])
def test_read_flickr_or_twitter_from_mat_or_text_gives_same_votes(tmp_path, name):
    votes = np.arange(48).reshape(6, 8)
    for index in range(6):
        file = save_image(tmp_path / f"images/{index + 1}.jpg", index, 64)
    file.write_bytes(file.read_bytes()[:-300])
    with h5py.File(tmp_path / f"{name}ldl_config.mat", "w") as mat:
        mat["vote"] = votes.T
    from_mat = read_dataset(name, tmp_path)
    lines = [f"{index}.jpg {' '.join(map(str, row))}" for index, row in enumerate(votes, 1)]
    write_lines(tmp_path / "ground_truth.txt", ["images-name Amusement Awe", *lines])
    for dataset in (from_mat, read_dataset(name, tmp_path)):
        assert len(validate_dataset(dataset).digests) == 6 and dataset.ids[0] == "1.jpg"
        np.testing.assert_allclose(dataset.targets, votes / votes.sum(1, keepdims=True))


def test_read_ferplus_from_png_or_csv_keeps_voted_rows(tmp_path):
    header = (
        "Usage,Image name,neutral,happiness,surprise,sadness,anger,disgust,fear,contempt,unknown,NF"
    )
    rows = ["Training,,0,0,0,0,0,0,0,0,0,10", "Training,b.png,0,0,0,0,0,0,0,0,9,1"]
    rows += ["PublicTest,c.png,6,2,0,0,0,0,0,0,2,0", "PrivateTest,d.png,0,1,0,0,0,0,0,0,0,0"]
    write_lines(tmp_path / "fer2013new.csv", [header, *rows])
    write_lines(tmp_path / "FER2013Train/label.csv", ["fer0000000.png"])
    with pytest.raises(UserError, match="ships only the votes"):
        read_dataset("ferplus", tmp_path)
    save_image(tmp_path / "FER2013Train/a.png", 0)
    assert read_dataset("ferplus", tmp_path).inputs[0] == tmp_path / "FER2013Valid/c.png"
    pixels = [f"0,{f'{10 * row} ' * 2304},Training" for row in range(4)]
    write_lines(tmp_path / "fer2013.csv", ["emotion,pixels,Usage", *pixels])
    dataset = read_dataset("ferplus", tmp_path)
    assert (dataset.ids, dataset.splits, get_mean_intensity(dataset, 0)) == (
        ["c.png", "d.png"],
        ["validation", "test"],
        20,
    )
    assert dataset.targets[0, :2].tolist() == [0.75, 0.25]


def test_read_ferplus_with_real_votes_has_no_issues(tmp_path):
    shutil.copy(require_real_data("formats/fer2013new.csv"), tmp_path)
    save_image(tmp_path / "FER2013Train/a.png", 0)
    dataset = read_dataset("ferplus", tmp_path)
    assert 35_600 < len(dataset.ids) < 35_887 and not dataset.issues


def write_tfds_split(directory, split, order, suffix="array_record"):
    """Writes a tensorflow-datasets directory in which image `i` has the intensity `10 i`."""
    features = tfds.features.FeaturesDict(
        {"id": tfds.features.Text(), "image": tfds.features.Image()}
    )
    records = []
    for index in order:
        png = io.BytesIO()
        Image.new("RGB", (32, 32), (10 * index,) * 3).save(png, "PNG")
        png.seek(0)
        records.append(features.serialize_example({"id": f"{split}_{index:05d}", "image": png}))
    directory.mkdir(parents=True)
    shard = directory / f"cifar10-{split}.{suffix}-00000-of-00001"
    if suffix == "tfrecord":
        shard.write_bytes(b"".join(struct.pack("<Q4x", len(r)) + r + bytes(4) for r in records))
    else:
        writer = ArrayRecordWriter(str(shard), "group_size:1")
        for record in records:
            writer.write(record)
        writer.close()
    splits = [tfds.core.SplitInfo(split, [len(records)], 0)]
    tfds.folder_dataset.write_metadata(
        data_dir=directory, features=features, split_infos=splits, check_data=False
    )


def test_read_cifar10h_with_shuffled_records_joins_by_id(tmp_path):
    np.save(tmp_path / "cifar10h-counts.npy", np.eye(3, 10, dtype=int))
    write_tfds_split(tmp_path / "cifar10/3.0.2", "test", [2, 0, 1])
    dataset = read_dataset("cifar10h", tmp_path)
    assert [get_mean_intensity(dataset, row) for row in range(3)] == [0, 10, 20]


def test_read_cifar10h_with_binary_file_decodes_channels(tmp_path):
    shutil.copy(require_real_data("formats/cifar10h-counts.npy"), tmp_path)
    records = np.zeros((10_000, 3073), np.uint8)
    records[7, 1:1025] = 255
    records.tofile(tmp_path / "test_batch.bin")
    dataset = read_dataset("cifar10h", tmp_path)
    assert dataset.inputs[7][5, 9].tolist() == [255, 0, 0]
    assert dataset.target_names[dataset.targets[0].argmax()] == "cat"


@pytest.mark.parametrize("suffix", ["array_record", "tfrecord"])
def test_unlabeled_tfds_appends_unlabeled_images(tmp_path, suffix):
    write_tfds_split(tmp_path / "unlabeled/1.0.0", "train", [3, 1], suffix)
    save_image(tmp_path / "UTKFace/25_0_0_2017.jpg.chip.jpg", 0)
    dataset = read_dataset("utkface", tmp_path, unlabeled_tfds=str(tmp_path / "unlabeled"))
    assert dataset.has_label.tolist() == [True, False, False]
    assert (
        dataset.targets[0, 0],
        get_mean_intensity(dataset, 1),
        get_mean_intensity(dataset, 2),
    ) == (25, 30, 10)


def test_read_real_face_datasets_gives_published_sizes():
    raf, utkface = (
        read_dataset("raf", require_real_data("raf_ml")),
        read_dataset("utkface", require_real_data("utkface")),
    )
    assert (raf.targets.shape, raf.issues) == ((4908, 6), [])
    assert (len(utkface.ids), utkface.targets.min(), utkface.targets.max()) == (23_708, 1, 116)


def test_read_features_from_each_format_gives_same_arrays(tmp_path):
    x, d = np.arange(12.0).reshape(6, 2), np.full((6, 4), 0.25)
    scipy.io.savemat(tmp_path / "a.mat", {"features": x, "label_distribution": d})
    np.savez(tmp_path / "a.npz", features=x, labels=d)
    with h5py.File(tmp_path / "b.mat", "w") as file:
        file["features"], file["labels"] = x.T, d.T
    with h5py.File(tmp_path / "sparse.mat", "w") as file:
        columns, group = scipy.sparse.csc_array(x), file.create_group("features")
        group["data"], group["ir"], group["jc"] = columns.data, columns.indices, columns.indptr
        group.attrs["MATLAB_sparse"], file["labels"] = 6, d.T
    for name in ("a.mat", "a.npz", "b.mat", "sparse.mat"):
        dataset = read_dataset("features", file=str(tmp_path / name))
        np.testing.assert_array_equal(
            np.hstack([dataset.inputs, dataset.targets]), np.hstack([x, d])
        )


def test_read_features_with_pickled_array_raises(tmp_path):
    np.savez(tmp_path / "a.npz", features=np.array([Path()]), labels=np.ones(1))
    with pytest.raises(UserError, match="not a .mat or .npz file of numbers"):
        read_dataset("features", file=str(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("name", "message"), [("FG-Net", "not votes"), ("jura", "has no 'labels'")]
)
def test_read_features_without_distributions_raises(name, message):
    with pytest.raises(UserError, match=message):
        validate_dataset(
            read_dataset("features", file=str(require_real_data(f"features/{name}.mat")))
        )


def test_solve_pde_matches_analytic_solutions():
    x = pde.GRID
    np.testing.assert_allclose(pde.solve_pde(0 * x), 5 * x * (1 - x), atol=1e-12)
    # For b = x, the flux `e^x u'` is `c - 10 x`.
    c = 10 * (np.e - 2) / (np.e - 1)
    exact = c * (1 - np.exp(-x)) - 10 * (1 - (1 + x) * np.exp(-x))
    np.testing.assert_allclose(pde.solve_pde(x), exact, atol=2e-4)


def test_generate_rows_mean_variant_matches_published_statistics():
    def compute_statistics(x, y):
        excess = y[:, 0] - 5 * x[:, -1] * (1 - x[:, -1])
        sizes = np.sqrt(np.mean(x[:, :120].reshape(-1, 4, 30) ** 2, axis=(0, 2)))
        return [y.mean(), excess.mean(), excess.std(), *sizes]

    real = read_dataset("pde", require_real_data("pde"))
    generated = compute_statistics(*pde.generate_rows("mean", 1000, 0))
    np.testing.assert_allclose(generated, compute_statistics(real.inputs, real.targets), rtol=0.15)
    splits = assign_splits(
        real, np.arange(len(real.ids)), SplitConfig(num_labeled=200), seed=3
    ).splits
    assert set(np.flatnonzero(np.isin(splits, ["labeled", "unlabeled"]))) == set(range(3000, 4000))


def test_generate_rows_path_variant_depends_on_coefficient():
    x, y = pde.generate_rows("path", 50, 0)
    assert x.shape == (500, 31)
    assert np.abs(y[:, 0] - 5 * x[:, -1] * (1 - x[:, -1])).mean() > 0.3
