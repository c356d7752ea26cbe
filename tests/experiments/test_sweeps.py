import json

import pytest

from rankmatch_jax import train
from rankmatch_jax.config.sweeps import expand_sweep
from rankmatch_jax.experiments import sweep
from rankmatch_jax.storage import lock
from rankmatch_jax.training import loop
from rankmatch_jax.utils.files import read_csv, read_json
from tests.helpers import call_main, run_command, start_command, wait_for_command, write_toy_file


def write_sweep_file(tmp_path, task="regression", **axes):
    grid = {
        "config": "features",
        "data.file": str(write_toy_file(tmp_path, task)),
        "train.steps": 40,
    }
    grid |= {"data.labeled_fraction": 0.4} | axes
    (tmp_path / "grid.py").write_text(f"def get_sweep():\n    return [{grid!r}]\n")
    return str(tmp_path / "grid.py")


def test_run_sweep_with_vmapped_runs_matches_separate_runs(tmp_path, monkeypatch):
    batch_sizes, iterate_training = [], loop.iterate_training

    def record_batch_size(jobs):
        batch_sizes.append(len(jobs))
        return iterate_training(jobs)

    monkeypatch.setattr(loop, "iterate_training", record_batch_size)
    monkeypatch.setattr(sweep, "MAX_BATCHED_RUNS_ON_CPU", 8)
    axes = {
        "seed": [1, 2],
        "data.labeled_fraction": 0.15,
        "train.learning_rate": [1e-3, 3e-4],
        "clss.contrast_weight": [0.1, 1],
    }
    runs = expand_sweep(write_sweep_file(tmp_path, **axes), {})
    assert len(sweep.run_sweep(runs, tmp_path / "sweep").finished) == 8 and batch_sizes == [8, 8]
    for index, (name, config) in list(enumerate(runs.items()))[::3]:
        expected = train(config, tmp_path / f"separate{index}")["student"]
        assert read_json(tmp_path / "sweep" / name / "results.json")["student"] == pytest.approx(
            expected, rel=5e-3
        )


def test_run_sweep_with_failed_and_locked_runs_continues_and_resumes(tmp_path):
    axes = {"method": ["supervised", "knn"], "train.learning_rate": [1e-3, 2e-3, 1e30]}
    runs, workdir = expand_sweep(write_sweep_file(tmp_path, **axes), {}), tmp_path / "sweep"
    with lock.lock_run_directory(workdir / next(iter(runs))):
        first = sweep.run_sweep(runs, workdir)
    assert (len(first.finished), len(first.locked), len(first.failed)) == (1, 1, 4)
    assert sum("not finite" in reason for reason in first.failed.values()) == 1
    second = sweep.run_sweep(runs, workdir)
    assert (second.finished, second.skipped) == (first.locked, first.finished)


def test_sweep_command_with_two_workers_trains_each_run_once(tmp_path):
    file = write_sweep_file(tmp_path, "distribution", method="knn", seed=[1, 2, 3, 4, 5, 6])
    arguments = f"--config={file}", f"--workdir={tmp_path / 'sweep'}"
    assert len(call_main("sweep", *arguments, "--dry_run").splitlines()) == 6
    assert not (tmp_path / "sweep").exists()
    workers = [start_command("sweep", *arguments) for _ in range(2)]
    assert sum(int(wait_for_command(worker).split()[0]) for worker in workers) == 6
    assert "of 6 runs" in (tmp_path / "sweep/report.html").read_text()


def test_sweep_dry_run_with_unknown_method_suggests_nearest():
    assert "Did you mean 'fixmatch'" in run_command(
        "sweep", "--config=demo", "--config.method=fixmach", "--dry_run", status=1
    )


PLUGINS = """
import dataclasses
import flax.linen as nn
import numpy as np
from flax import struct
import rankmatch_jax
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.methods import Supervised
from rankmatch_jax.models.base import Featurizer, Model, serializable
from rankmatch_jax.models.featurizers import fit_vector_scaler

@struct.dataclass
class MyMethod(Supervised):
    strength: float = 1.0

class Narrow(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, x, train):
        return nn.tanh(nn.Dense(self.width)(x))

@dataclasses.dataclass
class Line:
    row_count: int = 50

    def read(self, source):
        x = np.random.default_rng(0).normal(size=(self.row_count, 2))
        return rankmatch_jax.from_arrays(x, x[:, 0])

@serializable
class ConstantModel(Model):
    featurizer: Featurizer
    value: np.ndarray
    featurizers = property(lambda self: (self.featurizer,))

    def predict_mean(self, get_features):
        return 0 * get_features(self.featurizer)[:, :1] + self.value

@dataclasses.dataclass(frozen=True)
class Quantile(Learner):
    level: float = 0.5

    def fit(self, samples):
        value = np.quantile(samples.targets[samples.labeled], self.level, axis=0)
        return ConstantModel(fit_vector_scaler(samples.inputs.values), value)
"""


def test_sweep_and_evaluate_with_plugins_load_their_classes(tmp_path):
    (tmp_path / "my_plugins.py").write_text(PLUGINS)
    grid = {
        "config": "custom",
        "data.name": "my_plugins:Line",
        "line.row_count": 80,
        "train.steps": 5,
        "model.backbone": "my_plugins:Narrow",
    }
    grid |= {
        "method": ["supervised", "my_plugins:MyMethod", "my_plugins:Quantile"],
        "MyMethod.strength": [1, 2],
        "quantile.level": [0.25],
        "narrow.width": 3,
    }
    (tmp_path / "grid.py").write_text(f"def get_sweep():\n    return [{grid!r}]\n")
    environment = {"PYTHONPATH": str(tmp_path)}
    assert run_command(
        "sweep", f"--config={tmp_path / 'grid.py'}", f"--workdir={tmp_path / 's'}", **environment
    ).startswith("4 finished")
    labels = [row[0] for row in read_csv(next(tmp_path.glob("s/report/*_mae.csv")))]
    assert labels == [
        "Method",
        "supervised",
        "MyMethod strength=1.0",
        "MyMethod strength=2.0",
        "Quantile",
        "constant",
    ]
    for name in ("*strength=2*", "*Quantile*"):
        run = next(tmp_path.glob(f"s/custom/{name}"))
        assert (
            json.loads(run_command("evaluate", f"--workdir={run}", **environment))
            == read_json(run / "results.json")["test"]
        )
    assert sum(read_json(run / "results.json")["counts"].values()) == 80
    assert "Could not load 'my_plugins:ConstantModel'" in run_command(
        "evaluate", f"--workdir={run}", status=1
    )
