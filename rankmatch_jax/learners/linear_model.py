"""Builds a storable and exportable model from linear weights on pooled features."""

import numpy as np

from rankmatch_jax.models.encoder import Encoder
from rankmatch_jax.models.featurizers import VectorScaler
from rankmatch_jax.models.probe import InversePowerTransform, ProbeModel
from rankmatch_jax.tasks import Task


def make_linear_model(
    featurizer: Encoder | VectorScaler,
    task: Task,
    weights: np.ndarray,
    bias: np.ndarray,
    *,
    feature_mean: np.ndarray | float = 0.0,
    out_of_fold_predictions: np.ndarray | None = None,
) -> ProbeModel:
    """Builds the model `link((features - feature_mean) @ weights + bias)`.

    Args:
      featurizer: The one that `extract_pooled_features` returned with `features`.
      task: `samples.task`. The link is `task.link`.
      weights: `[feature_dim, targets]`.
      bias: `[targets]`.
      feature_mean: `[feature_dim]`.
      out_of_fold_predictions: `[labeled rows, targets]`, from which a run calibrates its
        prediction intervals.

    Returns:
      A model that a learner's `fit` can return.
    """
    padding = (0, featurizer.feature_dim - len(weights))  # An encoder's pooled output comes first.
    transform = InversePowerTransform.make_identity(len(bias)) if task.is_regression else None
    return ProbeModel(
        input_featurizers=(featurizer,),
        feature_mean=np.pad(np.broadcast_to(feature_mean, len(weights)), padding),
        feature_std=np.ones(featurizer.feature_dim),
        weights=np.pad(weights, (padding, (0, 0))),
        bias=bias,
        target_transform=transform,
        is_multilabel=not (task.is_regression or task.is_distribution),
        out_of_fold_predictions=out_of_fold_predictions,
    )
