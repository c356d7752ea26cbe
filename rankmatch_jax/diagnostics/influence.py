"""Scores the labeled training samples by their weight in the prediction for a new input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.learners.probe.gaussian_process import MAX_INDUCING_POINTS
from rankmatch_jax.learners.probe.marginal_likelihood import compute_gram_matrix
from rankmatch_jax.models.base import FeatureLookup, Featurizer, Model
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.utils.arrays import l2_normalize


class InfluenceScorer(NamedTuple):
    """Scores some labeled rows for any batch of inputs.

    Attributes:
      score_name: What a score is: "weight" or "similarity".
      indices: The rows of the samples that are scored, `[labels]`.
      featurizers: The featurizers that `compute_scores` looks up.
      compute_scores: Maps a batch to `[batch, labels]`.
    """

    score_name: str
    indices: np.ndarray
    featurizers: Sequence[Featurizer]
    compute_scores: Callable[[FeatureLookup], np.ndarray]


def fit_weight_scorer(probe: GaussianProcessProbe, samples: Samples) -> InfluenceScorer:
    """Scores each label by its weight in the probe's posterior mean.

    The weights are `k(x, X) (K + noise I)^-1` (Rasmussen and Williams, 2006, section 2.6), before
    the link function and the downweighting of outliers.

    Args:
      probe: The probe with the run's settings.
      samples: The training samples. At most `MAX_INDUCING_POINTS` of their labels are scored.

    Returns:
      The scorer.
    """
    indices = samples.subsample_indices(samples.select_most_observed()[0], MAX_INDUCING_POINTS)
    process, hyperparameters = probe.build_process(samples), probe.fit_hyperparameters(samples)
    kernel_set, features = process.kernel_set, process.compute_features(samples, indices)
    gram = compute_gram_matrix(kernel_set.components, hyperparameters, features, features)
    factors = linalg.lu_factor(gram + hyperparameters.noise_variance * np.eye(len(indices)))

    def compute_weights(get_features: FeatureLookup) -> np.ndarray:
        outputs = np.hstack([get_features(featurizer) for featurizer in process.featurizers])
        queries = kernel_set.compute_features(kernel_set.compute_inputs(outputs))
        cross_gram = compute_gram_matrix(kernel_set.components, hyperparameters, features, queries)
        return linalg.lu_solve(factors, cross_gram).T

    return InfluenceScorer(
        score_name="weight",
        indices=indices,
        featurizers=process.featurizers,
        compute_scores=compute_weights,
    )


def fit_similarity_scorer(model: Model, samples: Samples) -> InfluenceScorer:
    """Scores labels by the cosine similarity of centered embeddings, for a model with no kernel.

    Args:
      model: A model that has embeddings.
      samples: The training samples. At most `MAX_INDUCING_POINTS` of their labels are scored.

    Returns:
      The scorer.
    """
    indices = samples.subsample_indices(samples.labeled, MAX_INDUCING_POINTS)
    embeddings = predict_dataset(model, samples.inputs[indices], model.compute_embeddings)
    mean = embeddings.mean(0)
    directions = l2_normalize(embeddings - mean)

    def compute_similarities(get_features: FeatureLookup) -> np.ndarray:
        return l2_normalize(model.compute_embeddings(get_features) - mean) @ directions.T

    return InfluenceScorer(
        score_name="similarity",
        indices=indices,
        featurizers=model.featurizers,
        compute_scores=compute_similarities,
    )
