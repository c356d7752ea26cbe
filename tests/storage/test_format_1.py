"""Run directories of format 1 must open in every later version. Never regenerate them."""

import json
import shutil

import numpy as np
import pytest

from rankmatch_jax import UserError, get_config, load, score_run, train, write_report
from rankmatch_jax.reporting import heatmaps
from rankmatch_jax.storage.run_directory import RunDirectory, read_metrics_log
from rankmatch_jax.utils.files import read_csv, read_json, read_targets, write_arrays
from tests.helpers import ROOT, SMALL_CNN, make_toy_arrays, require_pretrained, save_image
from tests.storage.upgrades import assert_upgrade_is_interruptible


def unpack_runs(directory, version):
    shutil.unpack_archive(ROOT / f"tests/storage/format_{version}.zip", directory)
    return directory


@pytest.mark.parametrize(("name", "task"), [("clss", "regression"), ("bfgs", "distribution")])
def test_format_1_vector_run_predicts_as_stored(tmp_path, name, task):
    run = unpack_runs(tmp_path, 1) / name
    rows = np.array(read_csv(run / "predictions.csv")[1:], float)
    inputs = make_toy_arrays(task)[0][rows[:, 0].astype(int)]
    np.testing.assert_allclose(load(run).predict(inputs), rows[:, 1:], rtol=2e-3)


def test_load_with_newer_format_raises(tmp_path):
    manifest_path = unpack_runs(tmp_path, 1) / "clss/model.json"
    manifest_path.write_text(
        json.dumps(json.loads(manifest_path.read_text()) | {"format_version": 999})
    )
    with pytest.raises(UserError, match="newer"):
        load(manifest_path.parent)


@pytest.fixture
def runs_directory(tmp_path):
    """Format 1's runs on images, with their regenerated data."""
    unpack_runs(tmp_path, "1_images")
    shades = [2 + row * 37 % 200 for row in range(150)]
    for row, shade in enumerate(shades):
        save_image(tmp_path / f"photos/{row}.png", row, color=(shade, 90, 255 - shade))
    (tmp_path / "t.csv").write_text(
        "image,shade\n" + "".join(f"photos/{r}.png,{s}\n" for r, s in enumerate(shades))
    )
    for file in tmp_path.rglob("config.json"):
        file.write_text(file.read_text().replace("DATA", str(tmp_path)))
    return tmp_path


def add_encoder_weights(run):
    write_arrays(
        run / "teacher/encoder.safetensors",
        require_pretrained("dinov2_small").load_pretrained_variables((224, 224, 3)),
    )
    return run


def make_config(directory, **overrides):
    settings = {
        "model.image_size": 4,
        "data.file": directory / "t.csv",
        "data.num_labeled": 16,
        "train.steps": 20,
    }
    settings |= {"train.unlabeled_batch_size": 8, "train.checkpoint_every": 10}
    return get_config("custom", SMALL_CNN | settings | overrides)


def simulate_interruption(run):
    results = read_json(run / "results.json")
    for name in ("results.json", "predictions.csv", "targets.csv"):
        (run / name).unlink()
    shutil.rmtree(run / "checkpoints/20")
    return results


@pytest.mark.usefixtures("optimized_compilation")
def test_format_1_with_a_teacher_predicts_evaluates_reports_and_resumes(
    runs_directory, monkeypatch
):
    monkeypatch.setattr(heatmaps, "REPORT_PERCENTILES", (50,))  # Each heat map takes seconds.
    run = add_encoder_weights(runs_directory / "taught")
    config = make_config(
        runs_directory,
        **{
            "model.teacher": "dinov2_small",
            "model.student_share": 0.4,
            "model.precision": "float32",
        },
    )
    (ids, expected) = read_targets(run / "predictions.csv")
    results = read_json(run / "results.json")
    np.testing.assert_allclose(
        load(run).predict([runs_directory / name for name in ids]), expected, rtol=1e-3
    )
    assert score_run(run) == pytest.approx(results["test"], rel=1e-3)
    assert f"{results['test']['mae']:.1f}" in write_report(run).read_text()
    assert train(config, run) == results and read_json(run / "model.json")["format_version"] == 1

    simulate_interruption(run)
    resumed = train(config, run)
    assert (
        resumed["test"] == pytest.approx(results["test"], rel=0.05)
        and resumed["counts"] == results["counts"]
    )
    assert read_json(run / "model.json")["format_version"] == 3 and not (run / "teacher").exists()
    assert score_run(run) == resumed["test"]


def test_format_1_unfinished_run_resumes_to_the_stored_result(runs_directory):
    run = runs_directory / "rankup [1]"  # Format 1 could not open a directory with such a name.
    losses, results = [line["loss"] for line in read_metrics_log(run)], simulate_interruption(run)
    with pytest.raises(UserError, match="method: 'rankup' there, and not set here"):
        train(make_config(runs_directory), run)
    assert train(make_config(runs_directory, method="rankup"), run)["test"] == pytest.approx(
        results["test"], rel=1e-3
    )
    np.testing.assert_allclose([line["loss"] for line in read_metrics_log(run)], losses, rtol=1e-3)


def test_format_1_upgrade_interrupted_at_any_rename_loses_nothing(runs_directory):
    run = runs_directory / "rankup [1]"
    simulate_interruption(run)
    manifest = RunDirectory(run).manifest
    assert_upgrade_is_interruptible(
        run, lambda copy: copy.write_manifest(manifest), [runs_directory / "photos/0.png"]
    )
