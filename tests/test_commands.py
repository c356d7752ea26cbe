import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rankmatch_jax import UserError, from_arrays, get_config, load, score_run, train
from rankmatch_jax.storage.run_directory import read_metrics_log
from rankmatch_jax.utils.files import read_csv, read_json, write_csv
from tests.helpers import (
    ROOT,
    SMALL_CNN,
    call_main,
    format_flags,
    kill_at_step,
    make_cpu_environment,
    make_toy_arrays,
    run_command,
    save_image,
    start_command,
    unpack_tiny_model,
    write_photo_table,
)


def test_train_after_sigkill_resumes_to_same_result(tmp_path):
    settings = SMALL_CNN | {"data.file": write_photo_table(tmp_path), "data.labeled_fraction": 0.5}
    run = ["--config=configs/custom.py", *format_flags(settings | {"train.steps": 200})]
    uninterrupted, killed = tmp_path / "whole", tmp_path / "killed"
    assert "Best constant" in run_command(
        "main", *run, f"--workdir={uninterrupted}", **make_cpu_environment(1)
    )
    for step in (40, 110):  # As a checkpoint is being written, and between two.
        kill_at_step(
            start_command("main", *run, f"--workdir={killed}", **make_cpu_environment(1)),
            killed,
            step,
        )
        assert not (killed / "results.json").exists()
    run_command("main", *run, f"--workdir={killed}", **make_cpu_environment(1))
    assert (killed / "predictions.csv").read_text() == (
        uninterrupted / "predictions.csv"
    ).read_text()
    losses = [
        [(line["step"], line["loss"]) for line in read_metrics_log(f)]
        for f in (uninterrupted, killed)
    ]
    assert losses[0] == losses[1]


def test_evaluate_and_predict_with_moved_data_reproduce_results(tmp_path):
    table = write_photo_table(tmp_path / "data")
    table.write_text(table.read_text().replace("red", "=red"))
    results = train(
        get_config("custom", SMALL_CNN | {"data.file": table, "train.steps": 10}), tmp_path / "run"
    )
    shutil.move(tmp_path / "data", tmp_path / "moved")
    workdir = f"--workdir={shutil.move(tmp_path / 'run', tmp_path / 'copy')}"
    printed = call_main("evaluate", workdir, f"--config.data.file={tmp_path / 'moved/votes.csv'}")
    assert json.loads(printed) == pytest.approx(results["test"], rel=1e-5)

    (tmp_path / "moved/=broken.jpg").write_text("text")
    output = tmp_path / "out.csv"
    message = run_command(
        "predict", workdir, f"--input={tmp_path / 'moved'}", f"--output={output}", status=1
    )
    assert "40 of 41" in message and "unreadable (1): =broken.jpg" in message
    assert output.read_text().startswith("id,'=red,green,blue")
    predicted = {name: values for name, *values in read_csv(output)}
    for name, *values in read_csv(tmp_path / "copy/predictions.csv")[1:]:
        np.testing.assert_allclose(
            np.array(predicted[name], float), np.array(values, float), atol=1e-4
        )


def test_predict_reordered_feature_columns_are_matched_by_name(tmp_path):
    x, y = make_toy_arrays("regression")
    np.savetxt(
        tmp_path / "t.csv", np.hstack([x, y]), "%f", ",", header="a,b,c,d,e,f,y", comments=""
    )
    np.savetxt(
        tmp_path / "new.tsv", x[:, ::-1], "%f", "\t", header="\t".join("FEDCBA"), comments=""
    )
    settings = {"data.file": tmp_path / "t.csv", "data.targets": "y", "train.steps": 10}
    train(get_config("custom", settings, method="supervised"), tmp_path / "run")
    files = f"--input={tmp_path / 'new.tsv'}", f"--output={tmp_path / 'out.csv'}"
    call_main("predict", f"--workdir={tmp_path / 'run'}", *files)
    name, value = read_csv(tmp_path / "run/predictions.csv")[1]
    assert float(dict(read_csv(tmp_path / "out.csv"))[name]) == pytest.approx(float(value))


def test_train_missing_data_gives_instructions_and_no_run_directory(tmp_path):
    arguments = (
        "--config=configs/raf.py",
        f"--config.data.dir={tmp_path}",
        f"--workdir={tmp_path / 'run'}",
    )
    assert "Ask for RAF-ML at" in run_command("main", *arguments, status=1)
    assert not (tmp_path / "run").exists()


def test_demo_with_rankmatch_beats_supervised(tmp_path):
    default_compiler = {"XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    kl = {}
    for method in ("rankmatch", "supervised"):
        arguments = f"--config=demo:method={method}", f"--workdir={tmp_path / method}"
        run_command("main", *arguments, **default_compiler)
        kl[method] = read_json(tmp_path / method / "results.json")["test"]["kl"]
    assert kl["rankmatch"] < 0.85 * kl["supervised"]


def test_wheel_outside_checkout_runs_a_sweep(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    arguments = ["--config=demo", "--only=supervised,seed=1", "--config.train.steps=2"]
    subprocess.run(
        [sys.executable, "-m", "rankmatch_jax.sweep", *arguments], cwd=tmp_path, check=True
    )
    assert (tmp_path / "rankmatch_jax/configs/raf.py").exists()
    assert "supervised" in (tmp_path / "runs/sweep-demo/report.html").read_text()
    assert read_json(next(tmp_path.glob("runs/*/*/*/config.json")))["train"]["steps"] == 2


def test_dry_run_prints_data_summary_and_writes_nothing(tmp_path):
    settings = SMALL_CNN | {
        "data.file": write_photo_table(tmp_path),
        "clss.contrast_weight": 2,
        "data.variant": "path",
    }
    output = call_main(
        "main",
        "--config=custom",
        *format_flags(settings),
        "--dry_run",
        f"--workdir={tmp_path / 'run'}",
    )
    assert "input file: image" in output and "first labeled row: photos/0.png has red" in output
    assert (
        "no use for clss.contrast_weight, data.variant" in output
        and not (tmp_path / "run").exists()
    )


@pytest.fixture(scope="module")
def labeled_run(tmp_path_factory):
    """Runs suggest, labels each image with its red value, corrupts one label, and trains."""
    directory = tmp_path_factory.mktemp("loop")
    red_values = np.random.default_rng(0).integers(20, 230, 150)
    for row, red_value in enumerate(red_values):
        save_image(directory / f"photos/{row}.png", row, 18, (red_value, 90, 90))
    settings = {
        "model.teacher": unpack_tiny_model(directory),
        "model.precision": "float32",
        "data.targets": "red",
    }
    call_main(
        "suggest",
        f"--input={directory / 'photos'}",
        "--count=60",
        f"--output={directory / 'labels.csv'}",
        *format_flags(settings),
    )
    header, *rows = read_csv(directory / "labels.csv")
    assert header == ["image", "red"] and len({name for name, blank in rows if not blank}) == 60
    labels = [
        [name, int(red_values[int(Path(name).stem)]) + 150 * (index == 3)]
        for index, (name, _) in enumerate(rows)
    ]
    write_csv(directory / "labels.csv", [header, *labels])
    settings |= {
        "data.file": directory / "labels.csv",
        "data.dir": directory / "photos",
        "model.student_share": 0.3,
    }
    call_main(
        "main",
        "--config=custom",
        *format_flags(settings | SMALL_CNN | {"train.steps": 30}),
        f"--workdir={directory / 'run'}",
    )
    return directory, red_values, labels


def test_suggest_first_batch_has_one_fifth_test_rows(labeled_run):
    assert read_json(labeled_run[0] / "run/results.json")["counts"] == {
        "labeled": 48,
        "unlabeled": 90,
        "validation": 0,
        "test": 12,
        "unused": 0,
    }


def test_suggest_second_batch_is_disjoint_and_keeps_label_table(labeled_run):
    directory, _, labels = labeled_run
    arguments = f"--workdir={directory / 'run'}", "--count=20"
    for _ in range(2):
        call_main("suggest", *arguments, f"--output={directory / 'next.csv'}")
    names = {row[0] for row in read_csv(directory / "next.csv")[1:]}
    assert len(names) == 20 and names.isdisjoint(name for name, _ in labels)
    for name, extra_flags in (
        ("suggest", ["--count=5"]),
        ("audit", []),
        ("predict", [f"--input={directory / 'photos'}"]),
    ):
        with pytest.raises(UserError, match="labels.csv exists"):
            call_main(name, arguments[0], *extra_flags, f"--output={directory / 'labels.csv'}")


def test_audit_corrupted_label_ranks_first(labeled_run):
    directory, red_values, labels = labeled_run
    call_main(
        "audit", f"--workdir={directory / 'run'}", f"--output={directory / 'label_errors.csv'}"
    )
    header, first, *rest = read_csv(directory / "label_errors.csv")
    assert header == ["id", "doubt", "role", "red_given", "red_expected"] and len(rest) == 59
    assert [first[0], float(first[3])] == labels[3] and float(first[4]) == pytest.approx(
        labels[3][1] - 150, abs=25
    )


def test_predict_to_workbook_has_intervals_and_ood_scores(labeled_run, capsys):
    directory, red_values, _ = labeled_run
    shutil.copytree(directory / "photos", directory / "new")
    Image.new("RGB", (18, 18)).save(directory / "new/=black.png")
    call_main(
        "predict",
        f"--workdir={directory / 'run'}",
        f"--input={directory / 'new'}",
        f"--output={directory / 'o.xlsx'}",
        "--coverage=0.9",
    )
    table = pd.read_excel(directory / "o.xlsx", engine="calamine").set_index("id")
    assert list(table) == ["red", "red_low", "red_high", "unfamiliar"]
    assert (
        table["unfamiliar"].idxmax() == "=black.png"
        and table["unfamiliar"].median() < 0.1 < 0.9 < table["unfamiliar"].max()
    )
    assert "(out of distribution): =black.png" in capsys.readouterr().err
    inliers = table.loc[[f"{row}.png" for row in range(150)]]
    assert (inliers["red_low"] < inliers["red"]).all() and (
        inliers["red"] < inliers["red_high"]
    ).all()


def test_score_run_other_table_skips_training_rows(labeled_run, caplog):
    directory, red_values, labels = labeled_run
    write_csv(
        directory / "other.csv",
        [["RED", "file"], *([int(s), f"{row}.png"] for row, s in enumerate(red_values))],
    )
    training_ids = {
        name for name, split in read_csv(directory / "run/splits.csv") if split == "labeled"
    }
    new_indices = [row for row in range(150) if f"photos/{row}.png" not in training_ids]
    errors = (
        load(directory / "run").predict([directory / f"photos/{row}.png" for row in new_indices])[
            :, 0
        ]
        - red_values[new_indices]
    )
    assert score_run(directory / "run", table=directory / "other.csv")["mae"] == pytest.approx(
        np.abs(errors).mean(), rel=1e-3
    )
    assert "trained on 48 of the 150 rows" in caplog.text and Path(labels[0][0]).name in caplog.text


def test_student_predictor_worse_than_ensemble_logs_warning(labeled_run, caplog):
    load(labeled_run[0] / "run").student.predict(labeled_run[0] / "photos/0.png")
    results = read_json(labeled_run[0] / "run/results.json")
    assert (
        f"{results['student']['mae']:.4g}, and the whole model {results['test']['mae']:.4g}"
        in caplog.text
    )


def test_predict_invalid_rows_keeps_ids_and_order_of_valid_rows(tmp_path):
    x, y = make_toy_arrays("regression")
    frame = pd.DataFrame(x[:, :3], columns=list("abc"))
    train(get_config("custom", recipe="quick"), tmp_path / "run", data=from_arrays(frame, y))
    model = load(tmp_path / "run")
    np.testing.assert_array_equal(model.predict(frame[list("cba")]), model.predict(x[:, :3]))

    def read_output_ids():
        return [row[0] for row in read_csv(tmp_path / "out.csv")[1:]]

    def predict_ids(text):
        (tmp_path / "in.csv").write_text(text)
        paths = f"--input={tmp_path / 'in.csv'}", f"--output={tmp_path / 'out.csv'}"
        call_main("predict", f"--workdir={tmp_path / 'run'}", *paths)
        return read_output_ids()

    assert predict_ids(",a,b,c\n7,1,1,1\n0,3,3,3\n") == ["7", "0"]
    assert predict_ids("a,b,c\n1,1,1\n,,\n3,3,3\n") == ["0", "2"]
    with pytest.raises(UserError, match="'b' is missing.*row 3"):
        predict_ids("a,b,c\n1,2,3\n1,?,3\n")
    assert read_output_ids() == ["0"]
