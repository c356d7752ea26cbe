"""One run on two views, some of them missing, and metadata, through every command."""

import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from rankmatch_jax import UserError, get_config, load, train
from rankmatch_jax.experiments.evaluation import score_run
from tests.helpers import ROOT, save_image, unpack_tiny_model


def write_subject_table(directory, row_count=70):
    """Writes subjects whose `age` is a sum of both views' brightness and of their metadata."""
    rng, rows = np.random.default_rng(0), []
    for index in range(row_count):
        front, side, weight = rng.uniform(0, 1, 3)
        sex = rng.choice(["female", "male"])
        row = {"id": f"s{index}", "sex": sex, "weight": weight if index % 9 else None}
        for seed, (name, value) in enumerate({"front": front, "side": side}.items()):
            if name == "front" or index % 5:
                row[name] = f"{name}/{index}.png"
                save_image(directory / row[name], 2 * index + seed, 18, [255 * value] * 3)
        age = 20 + 10 * front + 10 * side + 10 * (sex == "male")
        rows.append(row | {"age": age if index < row_count - 10 else None})
    pd.DataFrame(rows).to_csv(directory / "subjects.csv", index=False)
    return directory / "subjects.csv"


def call_command(name, **flags):
    main = runpy.run_module(f"rankmatch_jax.{name}")["main"]
    main([f"--{flag}={value}" for flag, value in flags.items()])


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("subjects")
    settings = {
        "data.file": write_subject_table(directory),
        "data.targets": "age",
        "data.image_column": "front,side",
        "data.feature_columns": "sex,weight",
        "model.teacher": unpack_tiny_model(directory),
        "model.backbone": "cnn",
        "model.image_size": 8,
        "model.precision": "float32",
        "model.student_share": 0.1,
        "train.steps": 5,
    }
    train(get_config("custom", settings), directory / "run")
    return directory / "run"


@pytest.fixture(scope="module")
def subjects(run_directory):
    """The training table with absolute paths, one unseen category and one missing front view."""
    frame = pd.read_csv(run_directory.parent / "subjects.csv")
    for name in ("front", "side"):
        frame[name] = f"{run_directory.parent}/" + frame[name]
    frame.loc[1, "sex"], frame.loc[2, "front"] = "other", None
    return frame


def test_predict_with_missing_views_and_unseen_category_writes_every_row(
    run_directory, subjects, tmp_path
):
    subjects[subjects.columns[::-1]].to_csv(tmp_path / "new.csv", index=False)
    flags = {"output": tmp_path / "out.csv", "features": tmp_path / "features.npz"}
    call_command(
        "predict", workdir=run_directory, input=tmp_path / "new.csv", coverage=0.9, **flags
    )
    table, embeddings = pd.read_csv(flags["output"]), np.load(flags["features"])
    assert list(table) == ["id", "age", "age_low", "age_high", "unfamiliar"]
    expected_ids = subjects["front"].fillna(subjects["side"]).tolist()
    assert table["id"].tolist() == embeddings["ids"].tolist() == expected_ids
    assert table.notna().all(axis=None) and (table["age_low"] < table["age"]).all()
    assert (table["age"] - subjects["age"]).abs().mean() < 2
    np.testing.assert_allclose(embeddings["features"], load(run_directory).features(subjects), 1e-5)


def test_predict_without_a_metadata_column_raises(run_directory, subjects):
    with pytest.raises(UserError, match="sex"):
        load(run_directory).predict(subjects.drop(columns="sex"))


def test_evaluate_suggest_audit_and_report_on_named_inputs_write_outputs(run_directory, tmp_path):
    call_command("evaluate", workdir=run_directory)
    call_command("suggest", workdir=run_directory, count=4, output=tmp_path / "next.csv")
    call_command("audit", workdir=run_directory, output=tmp_path / "doubt.csv")
    call_command("report", workdir=run_directory)
    assert len(pd.read_csv(tmp_path / "next.csv")) == 4
    assert len(pd.read_csv(tmp_path / "doubt.csv")) == 60
    assert "age" in (run_directory / "report.html").read_text()


def test_documented_export_snippet_on_named_inputs_matches_predict(
    run_directory, subjects, tmp_path, capsys
):
    call_command("export", workdir=run_directory, output=tmp_path / "exported")
    assert re.search(r"graph has [\d.]+ [kM]B.*--student_only", capsys.readouterr().err, re.S)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/advice.md").read_text(), re.S)
    (snippet,) = [block for block in blocks if "load_inputs" in block]
    rows = subjects[:12]
    script = [
        "import json, sys, onnxruntime; sys.path.insert(0, 'exported')",
        "sys.modules['rankmatch_jax'] = sys.modules['jax'] = None",
        re.sub("rows = .*", "rows = json.loads(sys.argv[1])", snippet),
        "print(predictions.tolist())",
    ]
    command = [sys.executable, "-c", "\n".join(script), rows.to_json(orient="records")]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    np.testing.assert_allclose(json.loads(output), load(run_directory).predict(rows), atol=0.02)


def test_score_run_with_edited_metadata_skips_training_images(run_directory, subjects):
    edited = subjects.assign(weight=None)
    is_held_out = pd.read_csv(run_directory / "splits.csv")["role"] != "labeled"
    expected = score_run(run_directory, table=edited[is_held_out])
    assert score_run(run_directory, table=edited) == pytest.approx(expected)
