"""Unpacks the example runs of formats 2 and 3, and compares them with their stored outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rankmatch_jax import get_config, load, score_run, train
from tests.storage.example_data import write_example_data
from tests.storage.upgrades import assert_format_3, read_files


def unpack_runs(directory, version):
    """Returns the directory of the runs, with the placeholder DATA replaced by their data's."""
    write_example_data(directory)
    shutil.unpack_archive(Path(__file__).with_name(f"format_{version}.zip"), directory / "runs")
    for path in (directory / "runs").rglob("*.json"):
        path.write_text(path.read_text().replace("DATA", str(directory)))
    return directory / "runs"


def read_expected(runs_directory, name):
    """The run's config, and its predictions for the first six rows of its table."""
    return json.loads((runs_directory / "expected.json").read_text())[name]


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def assert_run_predicts_and_evaluates_as_stored(runs_directory, name):
    expected = read_expected(runs_directory, name)
    table = expected["settings"]["data.file"]
    stored_files = read_files(runs_directory / name)
    predictor = load(runs_directory / name)
    predictions = predictor.predict(table)[:6]
    np.testing.assert_allclose(predictions, expected["predictions"], rtol=1e-3)
    np.testing.assert_allclose(predictor.unfamiliar(table)[:6], expected["unfamiliar"], atol=1e-3)
    if "intervals" in expected:
        intervals = predictor.intervals(predictions, 0.7)
        np.testing.assert_allclose(intervals, expected["intervals"], rtol=1e-3, atol=1e-6)
    if "prediction_sets" in expected:
        assert predictor.prediction_sets(predictions, 0.7).tolist() == expected["prediction_sets"]
    stored_metrics = read_results(runs_directory / name)["test"]
    assert score_run(runs_directory / name) == pytest.approx(stored_metrics, rel=1e-3)
    assert read_files(runs_directory / name) == stored_files


def assert_run_resumes_to_the_stored_result(runs_directory, name, tmp_path):
    expected = read_expected(runs_directory, name)
    run_directory = shutil.copytree(runs_directory / f"{name}_unfinished", tmp_path / "run")
    table = expected["settings"]["data.file"]
    splits = (run_directory / "splits.csv").read_bytes()
    predictions = load(run_directory).predict(table)[:6]
    np.testing.assert_allclose(predictions, expected["unfinished_predictions"], rtol=1e-3)

    train(get_config(expected["config"], expected["settings"]), run_directory)
    predictions = load(run_directory).predict(table)[:6]
    np.testing.assert_allclose(predictions, expected["predictions"], rtol=2e-3)
    assert (run_directory / "splits.csv").read_bytes() == splits
    assert_format_3(run_directory)
