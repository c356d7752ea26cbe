"""Commands on a stored run: what they may overwrite, and data, caches or weights that are gone."""

import re
import shutil

import numpy as np
import pytest

from rankmatch_jax import UserError, audit, from_arrays, get_config, predict, train
from rankmatch_jax.experiments import labeling
from rankmatch_jax.experiments.stored_probe import NO_TEXT_PRIOR
from rankmatch_jax.inference import output_files
from rankmatch_jax.networks.pretrained import hub
from rankmatch_jax.reporting import run_report
from rankmatch_jax.reporting.elements import Table
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.training.config import AugmentConfig
from rankmatch_jax.utils.files import read_csv, write_csv
from tests.helpers import unpack_tiny_model, write_photo_table

FEATURES = np.random.default_rng(0).normal(size=(30, 2)).tolist()
TABLE = [["id", "a", "b", "y"], *([f"s{i}", a, b, a + b] for i, (a, b) in enumerate(FEATURES))]


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    output_files.write_table(directory / "t.csv", TABLE)
    settings = {"data.file": directory / "t.csv", "data.targets": "y"}
    train(get_config("custom", settings, recipe="quick"), directory / "run")
    return directory


@pytest.fixture
def directory(trained_directory):
    write_csv(trained_directory / "t.csv", TABLE)
    return trained_directory


def run_predict(directory, output, *arguments):
    paths = {"workdir": directory / "run", "input": directory / "t.csv", "output": output}
    predict.main([*(f"--{name}={path}" for name, path in paths.items()), *arguments])


def test_predict_onto_labels_that_resemble_predictions_is_refused(directory, tmp_path):
    labels = [["id", "y"], *([row[0], str(row[3])] for row in TABLE[1:])]
    write_csv(tmp_path / "truth.csv", labels)
    with pytest.raises(UserError, match="truth.csv exists"):
        run_predict(directory, tmp_path / "truth.csv")
    assert read_csv(tmp_path / "truth.csv") == labels
    run_predict(directory, tmp_path / "truth.csv", "--overwrite")
    run_predict(directory, tmp_path / "truth.csv")
    assert read_csv(tmp_path / "truth.csv") != labels


def test_output_marker_does_not_cover_copies_edits_or_training_tables(directory, tmp_path):
    output = tmp_path / "next.csv"
    output_files.write_table(output, TABLE)
    output_files.check_output_path(output)
    with pytest.raises(UserError, match="is an input"):
        output_files.check_output_path(output, input_paths=[output])
    shutil.copy(output, tmp_path / "copy.csv")
    write_csv(output, TABLE[:-1])
    for path in (tmp_path / "copy.csv", output, directory / "t.csv"):
        with pytest.raises(UserError, match="not recorded as an unedited output"):
            output_files.check_output_path(path)


def test_output_onto_any_run_file_is_refused_with_overwrite(directory, tmp_path):
    (tmp_path / "link").symlink_to(directory / "run")
    paths = [path for path in (directory / "run").rglob("*") if path.is_file()]
    assert len(paths) > 10
    for path in [*paths, tmp_path / "link/targets.csv", directory / "run/report/metrics.csv"]:
        with pytest.raises(UserError, match="belongs to the run"):
            output_files.check_output_path(path, overwrite=True)
    for path in (directory / "run/new.csv", directory / "predictions.csv"):
        output_files.check_output_path(path)


@pytest.mark.parametrize("split", ["labeled", "test"])
def test_report_and_audit_after_label_correction_say_data_changed(
    directory, tmp_path, caplog, split
):
    name = next(row.id for row in RunDirectory(directory / "run").rows if row.split == split)
    write_csv(directory / "t.csv", [[*r[:3], 0.5] if r[0] == name else r for r in TABLE])
    sections = {s.title: s.elements for s in run_report.build_run_sections(directory / "run")}
    assert re.search(rf"edited or removed \(1\): '?{name}\b", sections["The data has changed"][0])
    assert "Label errors" not in sections
    caplog.clear()
    audit.main([f"--workdir={directory / 'run'}", f"--output={tmp_path / 'audit.csv'}"])
    assert "The data has changed" in caplog.text


def test_data_changes_count_new_labels_and_ignore_order_and_unlabeled_rows(directory):
    run = RunDirectory(directory / "run")
    write_csv(directory / "t.csv", [TABLE[0], *TABLE[:0:-1], ["new", 0.1, 0.2, None]])
    assert labeling.create_context_from_run(run).changes is None
    write_csv(directory / "t.csv", [*TABLE, ["new", 0.1, 0.2, 0.3]])
    assert "added: 1" in labeling.create_context_from_run(run).changes.message


def test_report_with_few_groups_leads_with_cross_validation(tmp_path):
    x = np.array(FEATURES)
    data = from_arrays(x, x[:, 0] ** 2, groups=[f"g{row % 6}" for row in range(len(x))])
    train(get_config("custom", recipe="quick"), tmp_path, data=data)
    elements = [
        element
        for section in run_report.build_run_sections(tmp_path)
        for element in section.elements
    ]
    tables = [element for element in elements if isinstance(element, Table)]
    assert [table.name for table in tables[:2]] == ["cross_validated", "metrics"]
    assert not any(row[2] for row in tables[1].rows[1:])
    assert any("No intervals for the test metrics" in p for p in elements if isinstance(p, str))


def test_report_augmentation_keeps_training_values_of_enabled_views(directory):
    run = RunDirectory(directory / "run")
    run.config = {"augment.shift": None, "augment.flip": None, "augment.operations": 1}
    context = run_report._RunContext(run, {"views": {"shift": True, "flip": False}}, None)
    assert run_report._get_training_augmentation(context) == AugmentConfig(flip=False, operations=1)


def test_audit_of_copied_run_without_cache_or_model_uses_stored_weights(tmp_path, monkeypatch):
    settings = {
        "model.backbone": unpack_tiny_model(tmp_path),
        "data.file": write_photo_table(tmp_path, 10),
    }
    train(get_config("custom", settings, recipe="quick"), tmp_path / "run")
    before = labeling.create_context_from_run(RunDirectory(tmp_path / "run"))
    assert not before.probe_messages
    expected = labeling.build_audit_table(before)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    shutil.rmtree(tmp_path / "tiny")
    monkeypatch.setenv("RANKMATCH_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(hub, "fetch_file", lambda *_: pytest.fail("A model file was requested."))
    context = labeling.create_context_from_run(RunDirectory(tmp_path / "copy"))
    assert context.probe_messages == [NO_TEXT_PRIOR]
    assert labeling.build_audit_table(context) == expected  # The tiny model has no vocabulary file.


def test_next_command_removes_optimizer_state_only_from_finished_run(directory, tmp_path):
    run = RunDirectory(directory / "run")
    state = run.checkpoints.get_path(0) / "state"
    config = get_config("custom", run.manifest.user_settings)
    for command in (
        lambda: train(config, run.path),
        lambda: run_predict(directory, tmp_path / "out.csv"),
    ):
        state.mkdir()
        command()
        assert not state.exists() and run.load_model()
    unfinished = RunDirectory(shutil.copytree(run.path, tmp_path / "unfinished"))
    (unfinished.path / "results.json").unlink()
    (state := unfinished.checkpoints.get_path(0) / "state").mkdir()
    unfinished.remove_training_state()
    assert state.exists()
