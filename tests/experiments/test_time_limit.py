"""Tests the planning of `train.time_limit` with given costs and clocks, never by timing."""

import dataclasses
import logging
import re

import flax.linen as nn
import numpy as np
import pytest

from rankmatch_jax import UserError, get_config, train
from rankmatch_jax.experiments.controls import add_controls
from rankmatch_jax.experiments.experiment import create_experiment
from rankmatch_jax.experiments.sweep import run_sweep
from rankmatch_jax.experiments.timing import measurement
from rankmatch_jax.experiments.timing.work_plan import (
    WorkCosts,
    choose_plan,
    format_duration,
    plan_schedule,
)
from rankmatch_jax.models.encoder import Encoder
from rankmatch_jax.sklearn import Regressor
from rankmatch_jax.storage.metric_writer import RunRecorder
from rankmatch_jax.storage.run_directory import RunDirectory, read_metrics_log
from tests.helpers import (
    make_toy_arrays,
    make_toy_dataset,
    unpack_tiny_model,
    write_photo_table,
    write_toy_file,
)

POOL_SIZES = (0, 100, 300, 1000, 2000)
COSTS = WorkCosts(
    seconds_without_network={size: 50 + size / 10 for size in POOL_SIZES},
    seconds_with_network={size: 100 + size / 10 for size in POOL_SIZES},
    step_seconds=0.5,
    min_steps=100,
    max_steps=800,
)
STUDENT_SETTINGS = {"data.labeled_fraction": 0.4, "train.max_steps": 400, "train.log_every": 20}


@pytest.mark.parametrize(
    ("budget_seconds", "expected"),
    [
        (1e6, (2000, 800)),
        (700, (2000, 800)),
        (400, (1000, 400)),
        (300, (300, 340)),
        (180, (300, 100)),
        (179, (1000, 0)),
        (65, (100, 0)),
        (10, (0, 0)),
    ],
)
def test_choose_plan_optional_network_returns_expected_pool_and_steps(budget_seconds, expected):
    assert choose_plan(COSTS, budget_seconds)[:2] == expected


@pytest.mark.parametrize(("budget_seconds", "expected"), [(170, (100, 120)), (10, (0, 100))])
def test_choose_plan_required_network_reduces_pool_instead(budget_seconds, expected):
    costs = dataclasses.replace(COSTS, seconds_without_network={})
    assert choose_plan(costs, budget_seconds)[:2] == expected


def test_choose_plan_cached_pool_is_kept_whole():
    costs = dataclasses.replace(COSTS, seconds_with_network=dict.fromkeys(POOL_SIZES, 100))
    assert choose_plan(costs, 200)[:2] == (2000, 200)


def test_choose_plan_random_costs_fits_budget_and_uses_it_for_steps():
    rng = np.random.default_rng(0)
    for _ in range(500):
        base_seconds, row_seconds, setup_seconds, step_seconds = 10 ** rng.uniform(-2, 1, 4)
        seconds = {size: base_seconds + size * row_seconds for size in POOL_SIZES}
        costs = WorkCosts(
            seconds_without_network=seconds if rng.random() < 0.5 else {},
            seconds_with_network={size: x + setup_seconds for size, x in seconds.items()},
            step_seconds=step_seconds,
            min_steps=100,
            max_steps=800,
        )
        budget_seconds = rng.uniform(costs.shortest_plan.seconds, costs.full_plan.seconds)
        plan = choose_plan(costs, budget_seconds)
        assert plan.seconds <= budget_seconds
        if 0 < plan.steps < 800:
            assert plan.steps >= 100 and plan.seconds + step_seconds > budget_seconds


def test_plan_schedule_random_steps_gives_multiples_within_budget():
    rng = np.random.default_rng(0)
    for step_multiple in rng.integers(1, 50, 200).tolist():
        steps = int(step_multiple * 10 ** rng.uniform(1, 4))
        planned_steps, log_every, checkpoint_every = plan_schedule(steps, step_multiple, 8).values()
        assert 0.9 * steps <= planned_steps <= steps
        assert not (log_every % step_multiple or planned_steps % log_every)
        assert not checkpoint_every % log_every and checkpoint_every <= planned_steps / 5


def test_format_duration_selects_unit():
    assert [*map(format_duration, (0.1, 45, 720, 9000))] == ["1 s", "45 s", "12 min", "2.5 h"]


def test_compute_network_size_convolution_and_dense_matches_formula():
    class Backbone(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(7)(nn.Conv(5, (3, 3))(x).mean((1, 2)))

    size = measurement.compute_network_size(Backbone(), (8, 8, 3))
    assert size == (2 * (8 * 8 * 27 * 5 + 5 * 7), 28 * 5 + 6 * 7)


@dataclasses.dataclass
class Clock:
    """The elapsed time, and the cost of a step, that the planner measures."""

    seconds: float = 0.0
    step_seconds: float = 10.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    speed = measurement.MachineSpeed(flops_per_second=1e6)
    monkeypatch.setattr(measurement, "measure_machine_speed", lambda seconds: speed)
    monkeypatch.setattr(measurement, "measure_elapsed", lambda start_time: clock.seconds)

    def measure_call(function, min_seconds):
        (report,) = function()
        return report.step * clock.step_seconds

    monkeypatch.setattr(measurement, "_measure_call", measure_call)
    return clock


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rankmatch_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "rankmatch_jax")
    return caplog


def train_student(workdir, time_limit, **settings):
    config = get_config("features", STUDENT_SETTINGS | {"train.time_limit": time_limit} | settings)
    return train(config, workdir, data=make_toy_dataset("distribution"))


def test_train_ample_limit_equals_run_without_limit(tmp_path, messages):
    expected = train_student(tmp_path / "unlimited", None)
    assert "Estimated time: about" in messages.text
    actual = train_student(tmp_path / "limited", 1e6)
    assert (actual["test"], actual["student"]) == (expected["test"], expected["student"])


def test_train_binding_limit_stores_steps_and_resumes_exactly(tmp_path, clock, monkeypatch):
    expected = train_student(tmp_path / "whole", 2500)
    steps = RunDirectory(tmp_path / "whole").config["train.steps"]
    assert steps == read_metrics_log(tmp_path / "whole")[-1]["step"] == 200
    save_checkpoint = RunRecorder.save_checkpoint

    def save_and_interrupt(recorder, checkpoint):
        save_checkpoint(recorder, checkpoint)
        if checkpoint.step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunRecorder, "save_checkpoint", save_and_interrupt)
        train_student(tmp_path / "resumed", 2500)
    clock.seconds, clock.step_seconds = 1e6, 1e3
    assert train_student(tmp_path / "resumed", 2500)["student"] == expected["student"]


def test_train_slowdown_ends_at_checkpoint_with_model(tmp_path, clock, monkeypatch, messages):
    log_metrics = RunRecorder.log_metrics

    def advance_clock(recorder, step, values):
        clock.seconds = 20.0 * step
        log_metrics(recorder, step, values)

    monkeypatch.setattr(RunRecorder, "log_metrics", advance_clock)
    results = train_student(tmp_path, 2500)
    assert RunDirectory(tmp_path).checkpoints.list_steps()[-1] == 160
    assert "at step 160 of 200" in messages.text
    assert results["student"]["kl"] < results["constant"]["kl"]


def test_train_no_time_for_student_fits_probe_and_same_config_reopens_it(tmp_path, clock):
    results = train_student(tmp_path, 60)
    assert RunDirectory(tmp_path).config["method"] == "probe" and "student" not in results
    assert train_student(tmp_path, 60) == results


def test_train_fixed_steps_exceed_limit_names_sufficient_limit(tmp_path, clock):
    settings = {"train.steps": 400, "data.labeled_fraction": 0.4}
    config = get_config("features", settings | {"train.time_limit": 5})
    with pytest.raises(UserError, match=r"time_limit=5 .* with train.steps=400") as error:
        train(config, tmp_path, data=make_toy_dataset("distribution"))
    assert not RunDirectory(tmp_path).is_initialized
    seconds = re.search(r"at least (\d+) seconds", str(error.value))[1]
    config = get_config("features", settings | {"train.time_limit": seconds})
    experiment = create_experiment(config, tmp_path, make_toy_dataset("distribution"))
    assert experiment.plan_run().config["train.steps"] == 400


def test_plan_run_compact_reduces_steps(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(measurement, "measure_step", lambda *_: measurement.StepTiming(10, 20))
    settings = STUDENT_SETTINGS | {"recipe": "compact", "train.time_limit": 1500}
    config = get_config("features", settings)
    experiment = create_experiment(config, tmp_path, make_toy_dataset("distribution")).plan_run()
    assert experiment.config["train.steps"] == 140


def test_estimator_limit_too_short_raises(clock):
    clock.seconds = 100
    with pytest.raises(UserError, match=r"at least 10\d seconds"):
        Regressor(settings={"train.time_limit": 50}).fit(*make_toy_arrays("regression"))


def test_run_sweep_control_takes_plan_of_its_run(tmp_path, clock, monkeypatch):
    settings = {"data.file": write_toy_file(tmp_path, "distribution"), "train.time_limit": 2500}
    runs = add_controls({"run": get_config("features", STUDENT_SETTINGS | settings)})
    monkeypatch.setattr(RunRecorder, "summarize", lambda *_: setattr(clock, "step_seconds", 1))
    assert not run_sweep(runs, tmp_path / "sweep").failed
    run, control = (RunDirectory(tmp_path / "sweep" / name).config for name in runs)
    assert run["train.steps"] == 200 and control == run | {"train.unlabeled_weight": 0}


def test_train_slow_encoder_encodes_only_planned_pool(tmp_path, clock, monkeypatch):
    monkeypatch.setenv("RANKMATCH_CACHE", str(tmp_path / "cache"))
    featurize, encoded_digests = Encoder.featurize, set()

    def record_rows(encoder, inputs):
        encoded_digests.update(inputs.digests)
        clock.seconds = 100.0 * len(encoded_digests)
        return featurize(encoder, inputs)

    def compute_rows(timer, indices):
        timer.featurizer.featurize(timer.inputs[indices])
        timer.is_uncached[indices], timer.row_seconds = False, 100.0
        return 100.0 * len(indices)

    monkeypatch.setattr(Encoder, "featurize", record_rows)
    monkeypatch.setattr(Encoder, "get_batch_size", lambda encoder, input_spec: 8)
    monkeypatch.setattr(measurement.FeatureTimer, "compute_rows", compute_rows)
    settings = {
        "recipe": "quick",
        "data.file": write_photo_table(tmp_path, 240),
        "data.num_labeled": 8,
        "data.test_fraction": 0.1,
        "model.backbone": unpack_tiny_model(tmp_path),
        "train.time_limit": 17_000,
    }
    train(get_config("custom", settings), tmp_path / "run")
    assert 100 < RunDirectory(tmp_path / "run").config["data.pool_size"] < 170
    assert 150 <= len(encoded_digests) <= 170
