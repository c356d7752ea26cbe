"""The pipeline of `predict`: bounded queues, streamed outputs and the feature cache."""

import json
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pytest

from rankmatch_jax import UserError, get_config, load, predict, train
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.inference import output_files, prediction_table
from rankmatch_jax.models import batching, local_sharding
from rankmatch_jax.utils.prefetch import map_prefetched
from tests.helpers import SMALL_CNN, save_image, unpack_tiny_model, write_photo_table


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds `photos`, and `run` with an ensemble of a probe and a network."""
    path = tmp_path_factory.mktemp("streaming")
    settings = SMALL_CNN | {"data.file": write_photo_table(path), "train.steps": 1}
    settings |= {"model.teacher": unpack_tiny_model(path), "model.student_share": 0.5}
    train(get_config("custom", settings, method="supervised"), path / "run")
    return path


@pytest.fixture
def decoded_files(monkeypatch):
    """The file of each call of `ImageSpec.decode`."""
    files, decode = [], ImageSpec.decode

    def record_file(self, source, size):
        files.append(source)
        return decode(self, source, size)

    monkeypatch.setattr(ImageSpec, "decode", record_file)
    return files


def run_predict(directory, source, output, *flags):
    predict.main(
        [f"--workdir={directory / 'run'}", f"--input={source}", f"--output={output}", *flags]
    )


def test_map_prefetched_keeps_order_and_bounds_queue():
    items = iter(range(100))
    results = map_prefetched(lambda x: 10 // (5 - x), items, worker_count=3, buffer_size=4)
    assert [next(results) for _ in range(5)] == [2, 2, 3, 5, 10]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert next(items) == 9


def scale_rows(scale, x):
    return scale * x["a"], x["b"].sum(1)


@pytest.mark.parametrize("row_count", [1, 2, 256, 257, 1700])
def test_apply_in_batches_for_any_row_count_matches_one_call(row_count):
    x = {"a": np.arange(row_count), "b": np.arange(3 * row_count).reshape(-1, 3)}
    outputs = local_sharding.apply_in_batches(
        scale_rows, (), local_sharding.replicate_locally(2), x
    )
    np.testing.assert_equal(outputs, scale_rows(2, x))


@pytest.mark.parametrize(
    ("row_count", "expected"), [(0, []), (1, [1]), (4, [4]), (5, [5]), (6, [4, 2]), (9, [4, 5])]
)
def test_iterate_batch_indices_leaves_no_single_last_row(row_count, expected):
    chunks = list(batching._iterate_batch_indices(row_count, 4))
    assert list(map(len, chunks)) == expected
    assert [index for chunk in chunks for index in chunk] == list(range(row_count))


def test_iterate_predictions_on_many_files_decodes_only_ahead(
    directory, decoded_files, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    predictor = load(directory / "run").student
    inputs = predictor.read_inputs(10_000 * [directory / "photos/0.png"])
    batches = predictor.iterate_predictions(inputs, {})
    row_count = len(next(batches).ids) + len(next(batches).ids)
    batches.close()
    assert row_count <= len(decoded_files) < 3 * row_count < 10_000


def test_predict_in_several_batches_matches_predictor(directory, tmp_path, monkeypatch):
    photos = shutil.copytree(directory / "photos", tmp_path / "photos")
    predictor = load(directory / "run")
    expected = predictor.predict_readable(predictor.read_inputs(photos), with_embeddings=True)
    (photos / "15_corrupt.png").write_text("text")
    calls, apply = [], local_sharding.apply_in_batches
    monkeypatch.setattr(local_sharding, "apply_in_batches", lambda *a: calls.append(a) or apply(*a))
    monkeypatch.setattr(batching, "_select_batch_size", lambda *_: 16)
    flags = ["--coverage=0.8", f"--features={tmp_path / 'f.npz'}"]
    with pytest.raises(UserError, match="15_corrupt.png"):
        run_predict(directory, photos, tmp_path / "p.csv", *flags)
    assert len(calls) == 2 * 3  # Each of two networks runs once on each of three batches.
    table, embeddings = pd.read_csv(tmp_path / "p.csv"), np.load(tmp_path / "f.npz")
    header, *rows = prediction_table.build_prediction_table(predictor, expected, coverage=0.8)
    pd.testing.assert_frame_equal(table, pd.DataFrame(rows, columns=header), atol=1e-4)
    assert embeddings["ids"].tolist() == expected.ids
    np.testing.assert_allclose(embeddings["features"], expected.embeddings, atol=1e-5)


def test_write_predictions_when_interrupted_keeps_earlier_output(directory, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(prediction_table.PredictionSummary, "add_batch", raise_interrupt)
    predictor, output = load(directory / "run"), tmp_path / "p.csv"
    output.write_text("earlier")
    inputs = predictor.read_inputs(directory / "photos")
    with pytest.raises(KeyboardInterrupt):
        prediction_table.write_predictions(predictor, inputs, output, tmp_path / "f.npz")
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "earlier"


def test_predict_on_sigterm_leaves_no_temporary_file(directory, tmp_path, monkeypatch):
    def send_sigterm(*_):
        assert list(tmp_path.iterdir()) and callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(prediction_table.PredictionSummary, "add_batch", send_sigterm)
    with pytest.raises(SystemExit, match="143"):
        run_predict(directory, directory / "photos", tmp_path / "p.csv")
    assert not list(tmp_path.iterdir())


def test_iterate_predictions_with_cache_decodes_only_new_content(
    directory, tmp_path, decoded_files
):
    photos = shutil.copytree(directory / "photos", tmp_path / "photos")
    predictor = load(directory / "run").teacher
    inputs = predictor.read_inputs(photos)
    for seed in (1001, 1002):  # The name and the modification time stay the same.
        os.utime(save_image(photos / "3.png", seed), (0, 0))
        expected = predictor.predict(photos)
        for expected_files in ([photos / "3.png"], []):
            decoded_files.clear()
            (batch,) = predictor.iterate_predictions(inputs, {}, use_cache=True)
            assert decoded_files == expected_files
            np.testing.assert_array_equal(batch.values, expected)


def test_decode_of_file_modified_after_hashing_raises(tmp_path):
    inputs = Inputs.from_values([save_image(tmp_path / "a.png", 1003)], ImageSpec())
    save_image(tmp_path / "a.png", 1004)
    with pytest.raises(UserError, match="a.png cannot be read: it was modified"):
        inputs.decode(8)


@pytest.mark.parametrize("suffix", [".parquet", ".json", ".jsonl", ".xlsx"])
def test_write_table_from_iterator_keeps_all_rows(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(output_files, "_PARQUET_GROUP_CELLS", 4)
    rows, path = [["a", None], ["b", None], ["c", 0.5]], tmp_path / f"table{suffix}"
    output_files.write_table(path, iter([["id", "y"], *rows]))
    read_table = {
        ".parquet": pd.read_parquet,
        ".json": lambda path: pd.DataFrame(json.loads(path.read_text())),
        ".jsonl": lambda path: pd.read_json(path, lines=True),
        ".xlsx": lambda path: pd.read_excel(path, engine="calamine"),
    }[suffix]
    pd.testing.assert_frame_equal(read_table(path), pd.DataFrame(rows, columns=["id", "y"]))
