import dataclasses

import numpy as np
import pytest

from rankmatch_jax import from_arrays, get_config
from rankmatch_jax.learners.augmentation_selection import select_by_probe
from rankmatch_jax.learners.ensemble_weight import estimate_student_weight
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.tasks import REGRESSION
from rankmatch_jax.training import loop
from rankmatch_jax.training.batching import raise_error
from rankmatch_jax.training.config import AugmentConfig
from tests.helpers import build_learner, make_samples, make_toy_dataset, require_pretrained
from tests.training.recorders import MemoryRecorder


@pytest.mark.parametrize("noises", [(1, 1), (0.2, 1), (1, 0.2), (1, 0.7), (5, 0.1)])
def test_ensemble_for_any_noise_levels_is_within_5_percent_of_best_member(noises):
    rng, ratios = np.random.default_rng(0), []
    for _ in range(30):
        y = rng.normal(size=(500, 1))
        student, teacher = (y + noise * rng.normal(size=y.shape) for noise in noises)
        student_weight = estimate_student_weight(REGRESSION, y[:25], student[:25], teacher[:25])
        models = REGRESSION.blend_predictions(student_weight, student, teacher), student, teacher
        ensemble_error, *member_errors = (
            REGRESSION.compute_row_errors(y, predictions)[25:].mean() for predictions in models
        )
        ratios.append(ensemble_error / min(member_errors))
    assert np.mean(ratios) < 1.05


def test_ensemble_with_noisy_copy_of_teacher_adds_little_error():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(60):
        teacher, residual, noise = rng.normal(size=(3, 500, 1))
        y, student = teacher + residual, teacher + 0.7 * noise - 0.2 * residual
        student_weight = estimate_student_weight(REGRESSION, y[:25], student[:25], teacher[:25])
        errors = (
            np.abs(y - predictions)[25:].mean()
            for predictions in (
                REGRESSION.blend_predictions(student_weight, student, teacher),
                teacher,
            )
        )
        ratios.append(np.divide(*errors))
    assert np.mean(ratios) < 1.015


def test_ensemble_with_few_groups_and_distant_student_is_rarely_worse_than_teacher():
    rng, ratios, group_ids = np.random.default_rng(0), [], np.arange(1000) // 5
    for _ in range(100):
        y, noise = rng.normal(size=(2, 1000, 1)) + rng.normal(size=(2, 200, 1))[:, group_ids]
        student, teacher = 0.15 * y + noise, np.zeros_like(y)
        arrays = y[:25], student[:25], teacher[:25]
        weight = estimate_student_weight(REGRESSION, *arrays, group_ids=group_ids[:25])
        ratios.append(np.abs(y - weight * student)[25:].mean() / np.abs(y)[25:].mean())
    assert np.mean(ratios) < 1 and np.quantile(ratios, 0.95) < 1.015


def test_student_weight_with_decision_rule_uses_final_predictions():
    y = np.random.default_rng(0).integers(0, 2, (200, 1)).astype(float)
    teacher, student = 0.45 + 0.1 * y, np.where(np.arange(200)[:, None] < 40, 1 - y, y)
    assert estimate_student_weight(REGRESSION, y, student, teacher) > 0.5
    assert estimate_student_weight(REGRESSION, y, student, teacher, np.round) < 0.1


@pytest.mark.parametrize(("group_count", "unlabeled_count"), [(20, 90), (1, 120)])
def test_holdout_phase_with_groups_excludes_same_group_rows(
    group_count, unlabeled_count, monkeypatch
):
    fitted_samples, fit = [], GaussianProcessProbe.fit
    monkeypatch.setattr(
        GaussianProcessProbe,
        "fit",
        lambda self, samples: fitted_samples.append(samples) or fit(self, samples),
    )
    learner = build_learner(get_config("custom"), "regression", "vector", 80, 120)[0]
    samples = make_samples(
        make_toy_dataset("regression", groups=[str(i % group_count) for i in range(200)]), 80
    )
    jobs = []
    monkeypatch.setattr(loop, "run_training", lambda group, _: jobs.extend(group.values()) or {})
    learner.fit_batched({0: FitRequest(learner, samples)}, raise_error)
    sampler = jobs[0].sampler
    assert (len(sampler.labeled_indices), len(sampler.unlabeled_indices)) == (60, unlabeled_count)
    assert (len(fitted_samples[-1].labeled), len(fitted_samples[-1].unlabeled)) == (
        60,
        unlabeled_count,
    )


def test_student_steps_with_more_labels_increase():
    def get_steps(labeled, **settings):
        return build_learner(get_config("custom", settings), labeled_count=labeled)[
            0
        ].student.train_config.steps

    assert [get_steps(400), get_steps(1600), get_steps(20_000)] == [800, 1200, 4000]
    assert get_steps(20_000, **{"train.max_steps": 900}) == 900


@pytest.mark.parametrize("recipe", ["quick", "default"])
def test_pool_size_of_images_grows_with_labels_unless_it_is_set(recipe):
    def get_pool_size(labeled_count, modality="image", **settings):
        config = get_config("custom", {"recipe": recipe, **settings})
        return build_learner(config, "regression", modality, labeled_count, 9000)[0].probe.pool_size

    assert [get_pool_size(count) for count in (20, 100, 250, 2000)] == [500, 500, 1250, 3000]
    assert get_pool_size(20, **{"data.pool_size": 5000}) == 5000
    assert get_pool_size(20, "vector") == get_pool_size(20, recipe="large") == 3000


def test_distillation_with_untrained_student_predicts_like_saved_teacher():
    config = get_config("custom", {"train.steps": 20, "train.learning_rate": 1e-6})
    learner, recorder = build_learner(config, "regression", "vector", 80, 120)[0], MemoryRecorder()
    samples = make_samples(make_toy_dataset("regression"), 80)
    model = learner.fit_batched({0: FitRequest(learner, samples, recorder)}, raise_error)[0]
    first = recorder.checkpoints[0].model
    assert first.student is None and model.student is not None and model.student_weight == 0
    assert np.array_equal(
        predict_dataset(first, samples.inputs), predict_dataset(model, samples.inputs)
    )
    fixed = dataclasses.replace(learner, student_weight=0.5).fit(samples)
    assert not np.allclose(
        predict_dataset(fixed, samples.inputs), predict_dataset(model, samples.inputs)
    )


def test_distillation_with_rejected_student_ends_after_holdout_phase():
    settings = {"train.steps": 20, "train.log_every": 2, "train.learning_rate": 1e-6}
    settings |= {"train.stop_rejected_student": True}
    learner = build_learner(get_config("custom", settings), "regression", "vector", 80, 120)[0]
    samples = make_samples(make_toy_dataset("regression"), 80)

    def fit_recorded(learner, *checkpoints):
        recorder = MemoryRecorder(*checkpoints)
        model = learner.fit_batched({0: FitRequest(learner, samples, recorder)}, raise_error)[0]
        return model, recorder.checkpoints

    model, checkpoints = fit_recorded(learner)
    assert checkpoints[-1].step == 12
    assert checkpoints[-1].model.student_weight == 0 and checkpoints[-1].model.holdout is not None
    for checkpoint in checkpoints[-2:]:  # Before and after the weight is saved.
        resumed, resumed_checkpoints = fit_recorded(learner, checkpoint)
        assert resumed.student_weight == 0 and resumed_checkpoints[-1].step == 12
        assert np.array_equal(
            *(predict_dataset(m.student, samples.inputs) for m in (model, resumed))
        )
    assert fit_recorded(dataclasses.replace(learner, student_weight=0.0))[1][-1].step == 20
    assert fit_recorded(dataclasses.replace(learner, stop_rejected_student=False))[1][-1].step == 20


def test_rejected_student_on_images_stops_unless_steps_are_set():
    assert build_learner(get_config("custom"))[0].stop_rejected_student
    assert not build_learner(get_config("custom", {"train.steps": 20}))[0].stop_rejected_student


@pytest.mark.usefixtures("direct_convolutions")
def test_select_by_probe_for_horizontal_target_disables_flip():
    rng, (rows, columns) = np.random.default_rng(0), np.mgrid[:64, :64]
    centers = rng.uniform(10, 54, (60, 2))
    discs = [(rows - y) ** 2 + (columns - x) ** 2 < 80 for y, x in centers]
    images = (np.array(discs)[..., None] * [230, 120, 40] + 10).astype(np.uint8)
    probe = GaussianProcessProbe((FrozenBackbone(require_pretrained("resnet18"), 64),))
    enabled = [
        select_by_probe(
            make_samples(from_arrays(images, y)), probe, AugmentConfig(), ["flip", "color"]
        )
        for y in centers.T
    ]
    assert enabled == [{"flip": True, "color": True}, {"flip": False, "color": True}]
