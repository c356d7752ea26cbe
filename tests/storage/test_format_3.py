"""Run directories that version 0.6.0 wrote must open in every later one. Never regenerate them."""

import pytest

from rankmatch_jax import get_config, train
from tests.storage.example_data import write_format_3_tables
from tests.storage.stored_runs import (
    assert_run_predicts_and_evaluates_as_stored,
    assert_run_resumes_to_the_stored_result,
    read_expected,
    read_results,
    unpack_runs,
)
from tests.storage.upgrades import read_files

NETWORK_RUNS = ["photos", "vit", "votes"]
PROBE_RUNS = ["probe", "views"]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = unpack_runs(tmp_path_factory.mktemp("format_3"), 3)
    write_format_3_tables(directory.parent)
    return directory


@pytest.mark.parametrize("name", NETWORK_RUNS + PROBE_RUNS)
def test_format_3_finished_run_predicts_and_evaluates_as_stored(runs_directory, name):
    assert_run_predicts_and_evaluates_as_stored(runs_directory, name)


@pytest.mark.parametrize("name", NETWORK_RUNS + PROBE_RUNS)
def test_format_3_finished_run_is_not_trained_again(runs_directory, name):
    expected, stored_files = read_expected(runs_directory, name), read_files(runs_directory / name)
    config = get_config(expected["config"], expected["settings"])
    assert train(config, runs_directory / name) == read_results(runs_directory / name)
    assert stored_files.items() <= read_files(runs_directory / name).items()


@pytest.mark.parametrize("name", NETWORK_RUNS)
def test_format_3_unfinished_run_resumes_to_the_stored_result(runs_directory, name, tmp_path):
    assert_run_resumes_to_the_stored_result(runs_directory, name, tmp_path)
