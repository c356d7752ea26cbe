import numpy as np
import pandas as pd
import pytest

from rankmatch_jax import get_config, train, write_report
from rankmatch_jax.utils.files import read_csv, write_csv
from tests.helpers import make_toy_arrays

LABEL_COUNTS = {"z_first": 50, "second": 100, "a_third": 200}


def train_on_table(directory, name, label_count, scale=1):
    x, y = make_toy_arrays("regression")
    rows = [
        [
            f"s{row}",
            *x[row],
            scale * (y[row, 0] + 5 * np.sin(3 * x[row, 2])) if row < label_count else None,
        ]
        for row in range(len(x))
    ]
    write_csv(directory / "labels.csv", [["id", *"abcdef", "<i>y"], *rows])
    settings = {"data.file": directory / "labels.csv", "data.targets": "<i>y"}
    train(get_config("custom", settings, recipe="quick"), directory / name)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Three rounds on a table that grows in place, and a run on other labels of the same rows."""
    directory = tmp_path_factory.mktemp("rounds")
    for name, label_count in LABEL_COUNTS.items():
        train_on_table(directory, name, label_count)
    train_on_table(directory, "other_problem", 60, scale=2)
    write_report(directory)
    return directory


def test_report_rounds_are_scored_on_shared_test_rows(directory):
    errors = pd.DataFrame(
        {
            name: (
                pd.read_csv(directory / name / "predictions.csv", index_col=0)
                - pd.read_csv(directory / name / "targets.csv", index_col=0)
            )["<i>y"].abs()
            for name in LABEL_COUNTS
        }
    )
    shared = errors.dropna()
    assert 5 <= len(shared) < len(errors)
    values = pd.read_csv(directory / "report/rounds_values.csv").query("metric == 'mae'")
    assert list(values["directory"]) == list(LABEL_COUNTS) and list(values["round"]) == [1, 2, 3]
    assert set(values["test_count"]) == {len(shared)}
    np.testing.assert_allclose(values["value"], shared.mean())
    np.testing.assert_allclose(values["difference"], shared.mean().diff())
    assert (values["low"] < values["high"]).sum() == 2


def test_report_rounds_of_one_table_are_not_averaged(directory):
    studies = {row[0] for row in read_csv(directory / "report/runs.csv")[1:]}
    assert len(studies) == 4
    page = (directory / "report.html").read_text()
    assert page.count("Rounds of labeling: &lt;i&gt;y") == 1 and "<i>" not in page
