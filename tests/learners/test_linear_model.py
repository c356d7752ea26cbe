import numpy as np
import pytest
from scipy.special import softmax

from rankmatch_jax import UserError, from_arrays, learners
from rankmatch_jax.learners.ridge import RidgeLearner
from rankmatch_jax.models.batching import predict_dataset
from tests.helpers import make_samples, make_toy_arrays


@pytest.mark.parametrize("task_name", ["distribution", "regression"])
def test_linear_model_applies_task_link_to_pooled_features(task_name):
    samples = make_samples(from_arrays(*make_toy_arrays(task_name)))
    featurizer, features = learners.extract_pooled_features(None, samples)
    weights = np.random.default_rng(0).normal(size=(features.shape[1], samples.targets.shape[1]))
    bias = weights[0]
    model = learners.make_linear_model(featurizer, samples.task, weights, bias)
    outputs = features @ weights + bias
    expected = softmax(outputs, axis=-1) if samples.task.is_distribution else outputs
    np.testing.assert_allclose(predict_dataset(model, samples.inputs), expected)


def test_ridge_with_missing_target_raises_user_error():
    inputs = np.random.default_rng(0).normal(size=(20, 3))
    samples = make_samples(from_arrays(inputs, inputs[:, :2], task="regression"))
    targets = samples.targets.copy()
    targets[0, 1] = np.nan
    with pytest.raises(UserError, match="1 of 40 values are missing"):
        RidgeLearner().fit(samples.replace_targets(targets))
