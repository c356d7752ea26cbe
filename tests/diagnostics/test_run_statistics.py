"""The intervals, baselines and summaries of whole runs."""

import numpy as np
import pytest

from rankmatch_jax import UserError, from_arrays, get_config, load, train
from rankmatch_jax.reporting.summary import format_terminal_summary
from rankmatch_jax.storage.metric_writer import RunRecorder
from tests.helpers import make_toy_arrays, make_toy_dataset


def train_on_groups(run_directory, sizes, **settings):
    """Trains on features that identify the group and do not predict a new group's target."""
    rng, group_ids = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    values = rng.normal(size=(len(sizes), 4))[group_ids]
    values += 0.05 * rng.normal(size=values.shape)
    data = from_arrays(values[:, :3], values[:, 3], groups=[f"P{index}" for index in group_ids])
    return train(get_config("custom", settings), run_directory, data=data)


@pytest.mark.parametrize("settings", [{"recipe": "quick"}, {"method": "ridge"}])
def test_train_few_groups_leads_with_cross_validation_and_withholds_intervals(tmp_path, settings):
    results = train_on_groups(tmp_path, [12] * 7, **settings)
    assert results["cross_validated"]["mae"] > 0.3 and results["intervals"] == {}
    lines = list(format_terminal_summary(results))
    assert lines[0].startswith("Cross-validated metric")
    assert lines[0].index("Model") < lines[0].index("95% interval") < lines[0].index("constant")
    assert any("needs at least 5 groups" in line for line in lines)
    with pytest.raises(UserError, match="needs 9 labeled groups") as error:
        load(tmp_path).intervals(np.zeros((1, 1)))
    assert str(error.value) in lines


@pytest.mark.parametrize("sizes", [[20], [20, 1]])
def test_train_one_or_two_groups_gives_no_intervals(tmp_path, sizes):
    results = train_on_groups(tmp_path, sizes, recipe="quick", **{"data.test_fraction": 0})
    assert results["withheld"].keys() == {"intervals", "prediction_intervals"}
    assert ("within that group" in " ".join(format_terminal_summary(results))) == (len(sizes) == 1)


def test_train_zero_inflated_target_compares_mae_with_the_median(tmp_path):
    rng = np.random.default_rng(0)
    targets = rng.uniform(10, 30, 80) * (rng.random(80) < 0.25)
    data = from_arrays(rng.normal(size=(80, 2)), targets)
    results = train(get_config("custom", recipe="quick"), tmp_path, data=data)
    is_test = [row.split == "test" for row in load(tmp_path).run.rows]
    assert results["constant"]["mae"] == pytest.approx(targets[is_test].mean())


def test_student_intervals_resumed_run_use_its_holdout_errors(tmp_path, monkeypatch):
    settings = {
        "train.steps": 20,
        "train.learning_rate": 1e-6,
        "train.log_every": 4,
        "train.checkpoint_every": 4,
    }
    config, save = get_config("custom", settings), RunRecorder.save_checkpoint

    def save_and_interrupt(recorder, checkpoint):
        save(recorder, checkpoint)
        if checkpoint.step == 16:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunRecorder, "save_checkpoint", save_and_interrupt)
        train(config, tmp_path, data=make_toy_dataset("regression"))
    assert train(config, tmp_path, data=make_toy_dataset("regression"))["student_share"] == 0
    predictor, (features, targets) = load(tmp_path), make_toy_arrays("regression", 300, seed=1)
    widths = []
    for model in (predictor, predictor.student):
        lower, upper = model.intervals(model.predict(features))
        assert np.mean((lower <= targets) & (targets <= upper)) > 0.75
        widths.append(np.mean(upper - lower))
    assert widths[1] > 10 * widths[0]
    np.testing.assert_array_equal(
        predictor.features(features), predictor.teacher.features(features)
    )
