"""Learners, which are frozen dataclasses whose `fit` maps samples to a model.

This package exports what a new learner needs. `ridge.py` is a complete example.
"""

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone, extract_pooled_features
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.linear_model import make_linear_model
from rankmatch_jax.learners.probe.links import fit_logit_mixture
from rankmatch_jax.models.base import Model

__all__ = [
    "FrozenBackbone",
    "Learner",
    "Model",
    "Samples",
    "extract_pooled_features",
    "fit_logit_mixture",
    "make_linear_model",
]
