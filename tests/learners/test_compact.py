import csv
import dataclasses

import numpy as np
import onnxruntime
import pytest

from rankmatch_jax import get_config, load, train
from rankmatch_jax.learners import compact
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.learners.network import NetworkLearner
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.ensemble import Holdout
from rankmatch_jax.training import loop
from rankmatch_jax.training.batching import raise_error
from tests.helpers import (
    SMALL_CNN,
    build_learner,
    call_main,
    make_samples,
    make_toy_dataset,
    unpack_tiny_model,
    write_photo_table,
)
from tests.training.recorders import MemoryRecorder


@pytest.mark.parametrize(
    ("errors", "min_improvement", "expected"),
    [
        ([2, 2, 2], 0.01, False),
        ([2, 2, 2, 2], 0.01, True),
        ([2, 2, 2, 2], 0, False),
        ([3, 2, 2.5, 1.9], 0.01, False),
        ([3, 2, 2.5, 1.99], 0.01, True),
        ([9, 8, 7, 6, 5, 4, 3, 3, 3], 0.01, False),
    ],
)
def test_has_leveled_off_compares_recent_minimum_with_earlier_one(
    errors, min_improvement, expected
):
    assert compact.has_leveled_off(errors, min_improvement) == expected


def test_error_ratio_with_independent_errors_matches_true_ratio():
    targets, teacher_noise, student_noise = np.random.default_rng(0).normal(size=(3, 4000, 2))
    scale = np.array([1, 1000])
    teacher = scale * (targets + 0.4 * teacher_noise)
    student, targets = teacher + 0.3 * scale * student_noise, scale * targets
    targets[::2, 0] = np.nan
    holdout = Holdout(
        targets=targets, group_ids=np.arange(4000), student=student, teacher=teacher, blend=student
    )
    assert compact.estimate_error_ratio(student, teacher, holdout) == pytest.approx(1.25, abs=0.02)


def test_compact_config_with_large_pool_distills_on_all_of_it():
    def build_compact(**settings):
        return build_learner(get_config("custom", settings, recipe="compact"), unlabeled_count=9000)

    learner, config = build_compact()
    assert learner.max_unlabeled >= 9000 and learner.teacher.pool_size == 3000
    assert learner.min_improvement > 0 == build_compact(**{"train.steps": 50})[0].min_improvement
    assert build_compact(**{"data.pool_size": 500})[0].max_unlabeled == 500
    baseline, baseline_config = build_compact(method="supervised")
    assert isinstance(baseline, NetworkLearner) and baseline_config["model.teacher"] == "none"
    assert (baseline.backbone, baseline.resizer.size) == (
        learner.student.backbone,
        config["model.image_size"],
    )


def build_vector_learner(min_improvement):
    settings = {"train.steps": 200, "train.log_every": 4, "train.checkpoint_every": 8}
    settings |= {"train.min_improvement": min_improvement, "train.schedule": "trapezoid"}
    config = get_config("custom", settings, recipe="compact", method="mean_teacher")
    return build_learner(config, "regression", "vector", 80, 120)[0]


def test_compact_fit_after_plateau_ends_early_and_resumes_exactly(monkeypatch):
    jobs, run_training = [], loop.run_training
    monkeypatch.setattr(
        loop, "run_training", lambda group, f: jobs.append(group[0]) or run_training(group, f)
    )
    learner, samples = build_vector_learner(0.9), make_samples(make_toy_dataset("regression"), 80)

    def fit(learner, recorder):
        return learner.fit_batched({0: FitRequest(learner, samples, recorder)}, raise_error)[0]

    model = fit(learner, recorder := MemoryRecorder())
    assert [job.stop_step for job in jobs] == [12, 24, 36, 48, 80]
    counts = [(len(j.sampler.labeled_indices), len(j.sampler.unlabeled_indices)) for j in jobs]
    assert counts == 4 * [(60, 108)] + [(80, 120)]
    assert recorder.checkpoints[-1].logs["learning_rate"] < 0.2 * 3e-3
    expected = predict_dataset(model, samples.inputs)
    by_step = {checkpoint.step: checkpoint for checkpoint in recorder.checkpoints}
    for step in (16, 48, 56):
        resumed = fit(learner, MemoryRecorder(by_step[step]))
        assert resumed.holdout.development_errors == model.holdout.development_errors
        assert np.array_equal(predict_dataset(resumed, samples.inputs), expected)
    complete = fit(dataclasses.replace(learner, min_improvement=0), MemoryRecorder())
    assert jobs[-1].stop_step == 200 and len(complete.holdout.development_errors) == 10


def test_compact_run_on_images_stores_and_exports_student_alone(tmp_path):
    table, run = write_photo_table(tmp_path, 80), tmp_path / "run"
    settings = {"data.file": table, "data.num_labeled": 44, "train.steps": 4}
    settings |= SMALL_CNN | {"model.teacher": unpack_tiny_model(tmp_path)}
    results = train(get_config("custom", settings, recipe="compact"), run)
    assert "teacher" not in results and len(results["development_errors"]) == 2
    assert not list(run.glob("encoder*"))

    output = tmp_path / "predictions.csv"
    flags = f"--workdir={run}", f"--input={tmp_path / 'photos'}", f"--output={output}"
    call_main("predict", *flags, "--coverage=0.8")
    row = next(csv.DictReader(output.open()))
    assert float(row["red_low"]) < float(row["red"]) < float(row["red_high"])
    assert np.isfinite(float(row["unfamiliar"]))
    assert '"uses_hellinger": true' in (run / "calibration.json").read_text()

    call_main("export", f"--workdir={run}", f"--output={tmp_path / 'exported'}")
    session = onnxruntime.InferenceSession(tmp_path / "exported/model.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (2, *session.get_inputs()[0].shape[1:]))
    pixels = pixels.astype(np.uint8)
    exported = session.run(None, {session.get_inputs()[0].name: pixels})[0]
    np.testing.assert_allclose(exported, load(run).predict(pixels), atol=2e-3)
