"""Run directories that version 0.5.0 wrote must open in every later one. Never regenerate them."""

import pytest

from rankmatch_jax import get_config, train, write_report
from rankmatch_jax.storage.run_directory import RunDirectory
from tests.storage.stored_runs import (
    assert_run_predicts_and_evaluates_as_stored,
    assert_run_resumes_to_the_stored_result,
    read_expected,
    read_results,
    unpack_runs,
)
from tests.storage.upgrades import assert_upgrade_is_interruptible

NETWORK_RUNS = ["photos", "votes", "scans"]
FEATURE_RUNS = ["bfgs", "knn", "saldl", "sldlf", "df_ldl", "ldl_lrr", "ldl_scl", "ridge"]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return unpack_runs(tmp_path_factory.mktemp("format_2"), 2)


@pytest.mark.parametrize("name", NETWORK_RUNS + FEATURE_RUNS)
def test_format_2_finished_run_predicts_and_evaluates_as_stored(runs_directory, name):
    assert_run_predicts_and_evaluates_as_stored(runs_directory, name)


def test_format_2_finished_run_reports_and_is_not_trained_again(runs_directory):
    expected = read_expected(runs_directory, "votes")
    results = read_results(runs_directory / "votes")
    assert f"{results['test']['cosine']:.3f}" in write_report(runs_directory / "votes").read_text()
    config = get_config(expected["config"], expected["settings"])
    assert train(config, runs_directory / "votes") == results


def test_format_2_upgrade_interrupted_at_any_rename_loses_nothing(runs_directory):
    table = read_expected(runs_directory, "votes")["settings"]["data.file"]
    assert_upgrade_is_interruptible(
        runs_directory / "votes_unfinished", RunDirectory.upgrade, table
    )


@pytest.mark.parametrize("name", NETWORK_RUNS)
def test_format_2_unfinished_run_resumes_to_the_stored_result(runs_directory, name, tmp_path):
    assert_run_resumes_to_the_stored_result(runs_directory, name, tmp_path)
