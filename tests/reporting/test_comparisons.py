import csv
import shutil

import numpy as np
import pytest

from rankmatch_jax import UserError, get_config, train
from rankmatch_jax.config.sweeps import expand_sweep
from rankmatch_jax.diagnostics.bootstrap import EvaluationSet
from rankmatch_jax.experiments.controls import add_controls
from rankmatch_jax.experiments.sweep import run_sweep
from rankmatch_jax.reporting.page import write_report
from rankmatch_jax.reporting.paired_intervals import PairedRuns, estimate_differences
from rankmatch_jax.storage.run_directory import read_metrics_log
from rankmatch_jax.tasks import REGRESSION
from rankmatch_jax.training import loop
from rankmatch_jax.utils.files import read_csv, read_json, write_json
from tests.helpers import make_toy_dataset, write_toy_file


def read_records(directory, stem):
    with (directory / f"report/{stem}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("controls")
    file = str(write_toy_file(directory, "distribution"))
    grid = {"config": "features", "data.file": file, "data.labeled_fraction": 0.1}
    grid |= {"train.steps": 40, "train.log_every": 20, "model.student_share": 1}
    grids = [grid | {"method": "fixmatch", "fixmatch.weight": [0, 30]}, grid | {"method": "knn"}]
    (directory / "grid.py").write_text(f"def get_sweep():\n    return {grids!r}\n")
    program_sizes, run = [], loop.iterate_training
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            loop, "iterate_training", lambda runs: program_sizes.append(len(runs)) or run(runs)
        )
        runs = add_controls(expand_sweep(str(directory / "grid.py"), {}))
        assert not run_sweep(runs, directory / "sweep", max_batched_runs=4).failed
    assert program_sizes == [4]
    write_report(directory / "sweep", baseline="knn")
    return directory / "sweep"


def test_comparisons_with_zero_weight_show_no_difference_from_control(sweep):
    records = [r for r in read_records(sweep, "comparisons") if r["kind"] == "control"]
    assert len(records) == 2 * 6
    for record in records:
        assert record["baseline"] == f"{record['method']} (control)"
        difference, low, high = (float(record[key]) for key in ("difference", "low", "high"))
        if record["method"] == "fixmatch weight=0.0":
            assert abs(difference) < 1e-6 and low < 0 < high
        else:
            assert abs(difference) > 1e-5 and low < difference < high
    first_row = read_csv(next(sweep.glob("report/*_difference.csv")))[1]
    assert first_row[0] == "fixmatch weight=0.0" and ": no difference" in first_row[1]


def test_control_with_teacher_keeps_distillation_term(sweep):
    log_file = next(sweep.glob("*/*weight=30*,control/metrics.jsonl"))
    logs = read_metrics_log(log_file.parent)[0]
    assert logs["loss/consistency"] > 0 and logs["loss/teacher"] > 0
    assert logs["loss"] == pytest.approx(logs["loss/supervised"] + 3 * logs["loss/teacher"])


def test_runs_csv_for_sweep_has_each_metric_of_each_run(sweep):
    records = read_records(sweep, "runs")
    assert len(records) == 5 * 6
    for record in records:
        results = read_json(sweep / record["directory"] / "results.json")
        assert float(record["value"]) == results["test"][record["metric"]]
        assert ("distills the probe" in record["model"]) == (record["method"] != "knn")


def test_write_report_with_baseline_compares_whole_models(sweep):
    records = [r for r in read_records(sweep, "comparisons") if r["baseline"] == "knn"]
    assert len(records) == 4 * 6 and {record["kind"] for record in records} == {"whole_model"}
    with pytest.raises(UserError, match="Did you mean 'knn'"):
        write_report(sweep, baseline="kn")


def test_comparisons_with_other_data_have_no_control(sweep, tmp_path):
    shutil.copytree(sweep / "features", tmp_path / "features")
    for path in tmp_path.glob("*/*,control/model.json"):
        write_json(path, read_json(path) | {"data_digest": "another digest"})
    write_report(tmp_path)
    assert {record["kind"] for record in read_records(tmp_path, "comparisons")} == {"ablation"}


@pytest.mark.parametrize(
    ("settings", "expected_count"),
    [
        ({"method": "supervised,rankmatch,gct,knn,probe"}, 2),
        ({"method": "rankmatch", "recipe": "quick"}, 0),
        ({"method": "rankmatch", "model.cached": "true"}, 0),
        ({"method": "rankmatch", "train.unlabeled_weight": "0,1"}, 0),
        ({"method": "rankmatch", "train.unlabeled_weight": "1,2"}, 1),
    ],
)
def test_add_controls_for_each_grid_adds_only_missing_controls(settings, expected_count):
    runs = expand_sweep("demo", settings | {"seed": "1", "data.labeled_fraction": "0.1"})
    assert len(add_controls(runs)) - len(runs) == expected_count


def test_report_with_unused_method_attributes_result_to_probe(tmp_path, caplog):
    config = get_config("custom", {"data.num_labeled": 12}, recipe="quick", method="fixmatch")
    train(config, tmp_path / "fixmatch", data=make_toy_dataset("distribution"))
    shutil.copytree(tmp_path / "fixmatch", tmp_path / "gct")
    assert "method=fixmatch is unused" in caplog.text
    stored_config = read_json(tmp_path / "gct/config.json")
    assert stored_config["method"] == "probe"
    write_json(tmp_path / "gct/config.json", stored_config | {"method": "gct"})  # An older run.
    manifest = read_json(tmp_path / "gct/model.json")
    write_json(tmp_path / "gct/model.json", manifest | {"user_settings": {"method": "gct"}})
    assert "fixmatch, gct train no network" in write_report(tmp_path).read_text()
    assert [record["method"] for record in read_records(tmp_path, "runs")] == ["probe"] * 6


def simulate_pairs(rng, group_count, seed_count):
    """Skewed, zero-inflated errors in unequal groups. The expected MAE difference is 0.3 * 0.7."""
    groups = np.repeat(np.arange(group_count), rng.integers(1, 8, group_count))
    scales = rng.gamma(4, 1 / 4, (2, group_count))[:, groups] * (rng.random(len(groups)) < 0.7)
    evaluation_set = EvaluationSet(
        task=REGRESSION, targets=np.zeros((len(groups), 1)), group_ids=groups
    )
    pairs = []
    for _ in range(seed_count):
        errors = [[1.3], [1]] * scales * rng.exponential(size=scales.shape)
        scores = [{"mae": values.mean()} for values in errors]
        pairs.append(
            PairedRuns(scores=scores, evaluation_set=evaluation_set, predictions=errors[..., None])
        )
    return pairs


@pytest.mark.parametrize(("group_count", "seed_count"), [(5, 1), (8, 3), (20, 2), (50, 1)])
def test_estimate_differences_in_simulation_reaches_level(monkeypatch, group_count, seed_count):
    # The other metrics would take most of the time.
    monkeypatch.setattr(
        EvaluationSet, "score", lambda _, values, mask: {"mae": values[mask].mean()}
    )
    rng = np.random.default_rng(group_count)
    results = [
        estimate_differences(simulate_pairs(rng, group_count, seed_count), ["mae"])["mae"]
        for _ in range(300)
    ]
    covered = [low <= 0.21 <= high for low, high in filter(None, (r.bounds for r in results))]
    assert len(covered) > 250
    assert np.mean(covered) > 0.95 - 2 * np.sqrt(0.95 * 0.05 / len(covered))
    assert seed_count > 1 or np.mean(covered) < 0.995


def test_estimate_differences_with_three_groups_withholds_interval():
    result = estimate_differences(simulate_pairs(np.random.default_rng(0), 3, 3), ["mae"])["mae"]
    assert result.bounds is None and "groups" in result.withheld_reason
