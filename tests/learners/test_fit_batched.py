import dataclasses

import pytest

from rankmatch_jax import get_config
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.training import loop
from tests.helpers import build_learner, make_samples, make_toy_dataset
from tests.training.recorders import MemoryRecorder


def test_distillation_batch_with_diverging_run_finishes_and_resumes_the_other(monkeypatch):
    settings = {"train.steps": 20, "train.log_every": 4, "train.checkpoint_every": 4}
    learner = build_learner(get_config("custom", settings), "regression", "vector", 80, 120)[0]
    train_config = dataclasses.replace(learner.student.train_config, learning_rate=1e30)
    student = dataclasses.replace(learner.student, train_config=train_config)
    samples, recorder = make_samples(make_toy_dataset("regression"), 80), MemoryRecorder()
    job_counts, errors, iterate = [], {}, loop.iterate_training
    monkeypatch.setattr(
        loop, "iterate_training", lambda jobs: job_counts.append(len(jobs)) or iterate(jobs)
    )
    requests = {
        "diverging": FitRequest(dataclasses.replace(learner, student=student), samples),
        "valid": FitRequest(learner, samples, recorder),
    }
    models = learner.fit_batched(requests, errors.__setitem__)
    assert job_counts[0] == 2 and list(models) == ["valid"] and list(errors) == ["diverging"]
    assert "not finite" in str(errors["diverging"])
    assert [checkpoint.step for checkpoint in recorder.checkpoints] == [0, 4, 8, 12, 16, 20]

    request = FitRequest(learner, samples, MemoryRecorder(recorder.checkpoints[-2]))
    resumed = learner.fit_batched({0: request}, errors.__setitem__)[0]
    expected = predict_dataset(models["valid"].student, samples.inputs)
    assert predict_dataset(resumed.student, samples.inputs) == pytest.approx(expected, abs=1e-5)
