"""Tests network training and distillation on classification and multi-label targets."""

import numpy as np
import pytest

from rankmatch_jax.data.decoding.input_spec import VectorSpec
from rankmatch_jax.data.samples import Inputs, Samples
from rankmatch_jax.learners import distillation
from rankmatch_jax.learners.ensemble_weight import estimate_student_weight
from rankmatch_jax.learners.network import NetworkLearner
from rankmatch_jax.methods.supervised import Supervised
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.networks import registry
from rankmatch_jax.tasks import CLASSIFICATION, MULTILABEL
from rankmatch_jax.training.config import AugmentConfig, TrainConfig


def make_vector_samples(task, features, targets):
    return Samples(
        inputs=Inputs.from_values(features, VectorSpec(feature_dim=features.shape[1])),
        targets=targets,
        task=task,
        target_names=[str(index) for index in range(targets.shape[1])],
        group_ids=np.arange(len(targets)) // 2,
        vote_counts=np.full(len(targets), np.nan),
    )


@pytest.mark.parametrize("task", [CLASSIFICATION, MULTILABEL])
def test_select_holdout_indices_with_rare_classes_keeps_half_of_each_in_training(task):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        targets = np.eye(10)[rng.permutation([0] * 60 + [1] * 20 + [2, 2, 3, 3, 4, 5, 6, 7, 8, 9])]
        samples = make_vector_samples(task, rng.normal(size=(90, 2)), targets)
        indices = distillation.select_holdout_indices(samples)
        assert len(indices) >= 8
        assert (2 * targets[indices].sum(0) <= targets.sum(0)).all()
        assert np.isin(samples.group_ids, samples.group_ids[indices]).sum() == len(indices)


@pytest.mark.parametrize("task", [CLASSIFICATION, MULTILABEL])
def test_estimate_student_weight_with_categorical_task_favors_better_model(task):
    targets = np.eye(3)[np.arange(60) % 3]
    better, worse = 0.7 * targets + 0.1, np.full((60, 3), 1 / 3)
    if task is MULTILABEL:
        targets[::4, 0] = np.nan
    assert estimate_student_weight(task, targets, better, worse) > 0.9
    assert estimate_student_weight(task, targets, worse, better) == 0


def test_network_learner_with_unknown_tags_predicts_independent_probabilities():
    features = np.random.default_rng(0).normal(size=(200, 3))
    expected = features > [0, 0, 1]
    targets = expected.astype(float)
    targets[50:, 1] = np.nan
    samples = make_vector_samples(MULTILABEL, features, targets)
    learner = NetworkLearner(
        method=Supervised(),
        backbone=registry.BACKBONES["mlp"].replace_fields(hidden=()),
        train_config=TrainConfig(steps=300, learning_rate=0.1, log_every=300, checkpoint_every=300),
        augment_config=AugmentConfig(enabled=False),
    )
    predictions = predict_dataset(learner.fit(samples), samples.inputs)
    assert ((predictions > 0.5) == expected).mean(0).min() > 0.9
    assert np.abs(predictions - expected).mean(0).max() < 0.15
