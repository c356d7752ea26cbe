import dataclasses
import os
import resource
import shutil
import stat

import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from rankmatch_jax import UserError, from_arrays, get_config, load, score_run, train
from rankmatch_jax.config.schema import LEARNERS
from rankmatch_jax.methods import Supervised, Term
from rankmatch_jax.models.network import NetworkModel
from rankmatch_jax.storage import lock, run_directory
from rankmatch_jax.utils.files import read_csv, read_json, write_json
from tests.helpers import (
    SMALL_CNN,
    make_toy_arrays,
    make_toy_config,
    make_toy_dataset,
    save_image,
    unpack_tiny_model,
    write_photo_table,
)


def read_predictions(workdir):
    rows = read_csv(workdir / "predictions.csv")[1:]
    return [row[0] for row in rows], np.array([row[1:] for row in rows], float)


@pytest.mark.usefixtures("optimized_compilation")
@pytest.mark.parametrize("method", LEARNERS)
def test_train_with_each_method_beats_constant_and_reloads(tmp_path, method):
    task = LEARNERS[method].tasks[0]
    results = train(
        make_toy_config({"train.steps": None, "model.teacher": "none"}, method=method),
        tmp_path,
        data=make_toy_dataset(task),
    )
    primary_metric = next(iter(results["test"]))
    assert results["test"][primary_metric] < 0.7 * results["constant"][primary_metric]
    ids, expected = read_predictions(tmp_path)
    inputs = make_toy_arrays(task)[0][[*map(int, ids)]]
    np.testing.assert_allclose(load(tmp_path).predict(inputs[::-1]), expected[::-1], rtol=1e-4)


def test_train_with_validation_writes_documented_files(tmp_path):
    config = make_toy_config({"data.validation_fraction": 0.25})
    results = train(config, tmp_path, data=make_toy_dataset("regression"))
    assert results == read_json(tmp_path / "results.json")
    assert results["counts"] == {
        "labeled": 48,
        "unlabeled": 98,
        "validation": 17,
        "test": 37,
        "unused": 0,
    }
    assert {
        "format_version",
        "test",
        "constant",
        "seconds",
        "versions",
        "devices",
    } <= results.keys()
    assert read_csv(tmp_path / "splits.csv")[0] == ["id", "role"]
    last = run_directory.read_metrics_log(tmp_path)[-1]
    assert {"loss/feature_rank", "eigenvalue_gap", "rank_correlation"} <= last.keys()
    assert last["validation/mae"] == results["validation"]["mae"]
    assert list(tmp_path.glob("events.out.tfevents.*"))
    assert score_run(tmp_path, data=make_toy_dataset("regression")) == results["test"]


@pytest.mark.parametrize("method", ["clss", "rankup", "saldl"])
def test_train_with_other_hidden_labels_and_test_inputs_gives_same_model(tmp_path, method):
    x, y = make_toy_arrays(LEARNERS[method].tasks[0])
    train(make_toy_config(method=method), tmp_path / "a", data=from_arrays(x, y))
    splits = np.array([split for _, split in read_csv(tmp_path / "a/splits.csv")[1:]])
    other_y = np.where((splits == "labeled")[:, None], y, y[::-1])
    other_x = np.where((splits == "test")[:, None], 100 * x, x)
    train(make_toy_config(method=method), tmp_path / "b", data=from_arrays(other_x, other_y))
    np.testing.assert_array_equal(*(load(tmp_path / name).predict(x) for name in "ab"))


def test_train_in_occupied_directory_raises(tmp_path):
    data, run = make_toy_dataset("distribution"), tmp_path / "run"
    results = train(make_toy_config(), run, data=data)
    with pytest.raises(UserError, match=r"rankmatch.threshold: 0.2 there, 0.3 here\n  seed: 1"):
        train(make_toy_config({"rankmatch.threshold": 0.3}, seed=2), run, data=data)
    relabeled = dataclasses.replace(data, targets=data.targets[::-1])
    with pytest.raises(UserError, match="have changed"):
        train(make_toy_config(), run, data=relabeled)
    with pytest.raises(UserError, match="have changed"):
        score_run(run, data=relabeled)
    with pytest.raises(UserError, match="not empty"):
        train(make_toy_config(), tmp_path, data=data)
    with (
        lock.lock_run_directory(tmp_path / "busy"),
        pytest.raises(UserError, match="Another process"),
    ):
        train(make_toy_config(), tmp_path / "busy", data=data)
    assert train(make_toy_config(), run, data=data) == results


def test_train_with_non_finite_loss_names_term_and_retains_checkpoint(tmp_path):
    @struct.dataclass
    class Failing(Supervised):
        def objective(self, step):
            objective = super().objective(step)
            fragile = Term(jnp.sqrt(124.0 - step.number))
            return objective._replace(terms={**objective.terms, "fragile": fragile})

    with pytest.raises(UserError, match="fragile is not finite at step 126.*step 100 is kept"):
        train(
            make_toy_config({"model.teacher": "none"}),
            tmp_path,
            data=make_toy_dataset("regression"),
            method=Failing(),
        )
    assert not (tmp_path / "results.json").exists()
    assert np.isfinite(load(tmp_path).predict(np.zeros((1, 6)))).all()


def test_train_streaming_from_disk_matches_in_memory(tmp_path):
    settings = SMALL_CNN | {"data.file": write_photo_table(tmp_path), "train.steps": 10}
    in_memory, streamed = (
        train(get_config("custom", settings | {"data.memory_gb": gb}), tmp_path / str(gb))["test"]
        for gb in (1, 0)
    )
    assert in_memory == pytest.approx(streamed, rel=1e-3)


def test_train_with_large_feature_offset_has_same_error(tmp_path):
    x, y = make_toy_arrays("regression")
    unshifted, shifted = (
        train(
            make_toy_config(method="supervised"),
            tmp_path / str(offset),
            data=from_arrays(x + offset, y + offset),
        )
        for offset in (0, 1e9)
    )
    assert unshifted["test"]["mae"] == pytest.approx(shifted["test"]["mae"], rel=0.02)


def train_small_run(tmp_path, name="run", **settings):
    if not (tmp_path / "votes.csv").exists():
        write_photo_table(tmp_path)
    defaults = SMALL_CNN | {
        "data.file": tmp_path / "votes.csv",
        "data.dir": tmp_path / "photos",
        "train.steps": 10,
        "train.checkpoint_every": 5,
    }
    return train(get_config("custom", defaults | settings), tmp_path / name)


def test_score_run_after_table_changes_uses_stored_split(tmp_path):
    results = train_small_run(tmp_path, "study [2026]")
    for name in ("new.png", "broken.png"):
        save_image(tmp_path / "photos" / name, 99)
    (tmp_path / "photos/broken.png").write_text("text")
    header, *rows = (tmp_path / "votes.csv").read_text().splitlines()
    (tmp_path / "votes.csv").write_text("\n".join([header, "photos/new.png,1,1,1", *rows[::-1]]))
    assert score_run(tmp_path / "study [2026]") == pytest.approx(results["test"], rel=1e-6)
    with pytest.raises(UserError, match="have changed"):
        train_small_run(tmp_path, "study [2026]")
    save_image(tmp_path / read_predictions(tmp_path / "study [2026]")[0][0], 1234)
    with pytest.raises(UserError, match="test inputs or labels have changed"):
        score_run(tmp_path / "study [2026]")


def test_splits_without_ids_are_stable_under_reordering(tmp_path):
    table = np.hstack(make_toy_arrays("regression"))

    def run(name, rows):
        np.savetxt(tmp_path / "t.csv", rows, "%f", ",", header="a,b,c,d,e,f,y", comments="")
        return train(
            get_config(
                "custom", {"data.file": tmp_path / "t.csv", "data.targets": "y"}, recipe="quick"
            ),
            tmp_path / name,
        )

    first, _ = run("first", table[50:]), run("second", table[::-1])
    assert score_run(tmp_path / "first") == pytest.approx(first["test"])
    before, after = (
        {row[1] for row in read_csv(tmp_path / name / "targets.csv")}
        for name in ("first", "second")
    )
    assert before < after


def test_load_with_corrupt_checkpoint_falls_back_and_train_repairs_it(tmp_path, caplog):
    results = train_small_run(tmp_path)
    earlier_metrics = score_run(tmp_path / "run", step=5)
    path = tmp_path / "run/checkpoints/10/model.safetensors"
    assert earlier_metrics != results["test"] == score_run(tmp_path / "run", step=10)
    with pytest.raises(UserError, match="only 5, 10"):
        score_run(tmp_path / "run", step=7)
    path.write_bytes(path.read_bytes()[:-4] + b"junk")
    assert score_run(tmp_path / "run") == earlier_metrics
    assert f"{path} is corrupt" in caplog.text and "checkpoint of step 5" in caplog.text
    assert train_small_run(tmp_path)["test"] == results["test"] == score_run(tmp_path / "run")


def test_train_with_corrupt_state_resumes_from_earlier_step(tmp_path, monkeypatch, caplog):
    expected = train_small_run(tmp_path, "whole")["test"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rankmatch_jax.experiments.results.write_results", lambda *_: 1 / 0)
        train_small_run(tmp_path)
    for path in tmp_path.glob("run/checkpoints/10/state/opt_state|adam|mu*/0*"):
        path.write_text("junk")
    caplog.set_level("INFO", "rankmatch_jax")
    assert train_small_run(tmp_path)["test"] == expected
    assert "state is corrupt" in caplog.text and "from step 5" in caplog.text
    assert not list(tmp_path.glob("run/checkpoints/*/state"))


def test_train_with_failed_write_names_checkpoint(tmp_path):
    train_small_run(tmp_path, "compiled")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"^Could not write .*run/checkpoints/5[^\n]*$"):
            train_small_run(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (
        train_small_run(tmp_path)["test"] == read_json(tmp_path / "compiled/results.json")["test"]
    )


def test_train_with_default_umask_writes_world_readable_files(tmp_path):
    umask = os.umask(0o022)
    try:
        train_small_run(tmp_path, **{"model.teacher": unpack_tiny_model(tmp_path)})
    finally:
        os.umask(umask)
    assert all(path.stat().st_mode & stat.S_IROTH for path in (tmp_path / "run").rglob("*"))


def test_train_with_edited_method_code_raises(tmp_path):
    def method(weight):
        names = {"__name__": "notebook", "Supervised": Supervised, "struct": struct, "Term": Term}
        source = "@struct.dataclass\nclass Mine(Supervised):\n  def objective(self, step):\n"
        source += (
            "    return Supervised.objective(self,"
            f" step)._replace(logs={{'w': step.progress * {weight}}})"
        )
        exec(source, names)
        return names["Mine"]()

    config, data = (
        make_toy_config({"train.steps": 2, "model.teacher": "none"}),
        make_toy_dataset("regression"),
    )
    assert train(config, tmp_path, data=data, method=method(1)) == train(
        config, tmp_path, data=data, method=method(1)
    )
    with pytest.raises(UserError, match="code of your method has changed"):
        train(config, tmp_path, data=data, method=method(2))


def test_train_with_added_key_or_changed_default_matches_stored_run(tmp_path):
    results, config = train_small_run(tmp_path), read_json(tmp_path / "run/config.json")
    del config["augment"]["cutout"]
    config["train"]["weight_decay"] = 0.123
    write_json(tmp_path / "run/config.json", config)
    assert train_small_run(tmp_path) == results
    with pytest.raises(UserError, match="augment.cutout: True there, False here"):
        train_small_run(tmp_path, **{"augment.cutout": False})


def test_lock_of_another_host_holds_until_lease_expires(tmp_path):
    (tmp_path / ".lease").write_text("another machine")
    with (
        pytest.raises(lock.RunLockedError, match="another machine"),
        lock.lock_run_directory(tmp_path),
    ):
        pass
    os.utime(tmp_path / ".lease", (0, 0))
    with lock.lock_run_directory(tmp_path):
        assert (tmp_path / ".lease").read_text() != "another machine"
    assert not (tmp_path / ".lease").exists()


def test_model_init_with_trained_run_reuses_its_weights(tmp_path):
    first = train_small_run(tmp_path, "first", **{"train.steps": 60, "train.checkpoint_every": 60})
    settings = {
        "model.init": tmp_path / "first",
        "model.backbone": None,
        "train.learning_rate": 1e-9,
    }
    assert train_small_run(tmp_path, **settings)["test"]["kl"] == pytest.approx(
        first["test"]["kl"], rel=1e-3
    )
    with pytest.raises(UserError, match="trained on .* test samples"):
        train_small_run(tmp_path, "leaky", **settings, **{"data.test_fraction": 0.5})
    with pytest.raises(UserError, match="is incompatible with model.backbone"):
        train_small_run(
            tmp_path, "other", **settings | {"model.backbone": "cnn", "model.image_size": 16}
        )


@pytest.mark.parametrize(
    "settings", [{"recipe": "quick"}, {"model.teacher": "none", "train.steps": 300}]
)
def test_train_without_test_set_uses_all_labels_and_cross_validates(tmp_path, settings):
    x, y = make_toy_arrays("regression", 60)
    noisy = y + 5 * np.random.default_rng(1).normal(size=y.shape)
    results = train(
        get_config("custom", settings | {"data.test_fraction": 0}),
        tmp_path,
        data=from_arrays(x, noisy),
    )
    assert (results["counts"]["labeled"], results["test"]) == (60, {})
    # The noise alone gives 4.
    assert 3 < results["cross_validated"]["mae"] < results["constant"]["mae"]
    assert np.abs(load(tmp_path).predict(x) - noisy).mean() < results["cross_validated"]["mae"]
    assert score_run(tmp_path) == results["cross_validated"]


def test_train_with_missing_regression_targets_fits_each_target(tmp_path):
    x, y = make_toy_arrays("regression")
    y = np.hstack([y, 1e-8 * x[:, 2:3]])
    y[np.random.default_rng(0).random(y.shape) < 0.3] = np.nan
    data = from_arrays(x, y, task="regression", target_names=["big", "tiny"])
    results = train(get_config("custom", {"train.steps": 600}), tmp_path, data=data)
    assert min(results["targets"][name]["r2"] for name in ("big", "tiny")) > 0.95
    assert results["student"]["r2"] > 0.8


def test_train_ensemble_applies_student_to_test_rows_once(tmp_path, monkeypatch):
    predict_mean, batch_sizes = NetworkModel.predict_mean, []

    def record_batch_size(self, get_features):
        means = predict_mean(self, get_features)
        batch_sizes.append(len(means))
        return means

    monkeypatch.setattr(NetworkModel, "predict_mean", record_batch_size)
    config = make_toy_config({"model.teacher": "probe", "model.student_share": 0.4})
    results = train(config, tmp_path, data=make_toy_dataset("distribution"))
    assert batch_sizes.count(results["counts"]["test"]) == 1


def test_load_of_moved_distillation_run_needs_no_cache_or_encoder(tmp_path, monkeypatch):
    settings = {
        "model.teacher": unpack_tiny_model(tmp_path),
        "model.student_share": 0.4,
        "data.labeled_fraction": 0.5,
    }
    results = train_small_run(tmp_path, **settings)
    assert (
        score_run(tmp_path / "run") == results["test"] != results["student"] != results["teacher"]
    )
    shutil.rmtree(tmp_path / "tiny")
    monkeypatch.setenv("RANKMATCH_CACHE", str(tmp_path / "empty"))
    model = load(shutil.move(tmp_path / "run", tmp_path / "copy"))
    (ids, expected) = read_predictions(tmp_path / "copy")
    paths = [tmp_path / name for name in ids]
    geometric_mean = model.student.predict(paths) ** 0.4 * model.teacher.predict(paths) ** 0.6
    np.testing.assert_allclose(
        model.predict(paths), geometric_mean / geometric_mean.sum(-1, keepdims=True)
    )
    np.testing.assert_allclose(model.predict(paths), expected, atol=2e-3)
    assert not (tmp_path / "empty").exists()


def test_solver_on_images_predicts_through_frozen_backbone(tmp_path):
    settings = {
        "data.file": write_photo_table(tmp_path),
        "model.backbone": unpack_tiny_model(tmp_path, "resnet"),
    }
    train(get_config("custom", settings, method="knn"), tmp_path / "run")
    ids, expected = read_predictions(tmp_path / "run")
    np.testing.assert_allclose(
        load(tmp_path / "run").predict([tmp_path / name for name in ids]), expected
    )
