"""The Gaussian-process probe, which is fitted on frozen features or on feature vectors."""

from rankmatch_jax.learners.probe.gaussian_process import read_features
from rankmatch_jax.learners.probe.marginal_likelihood import compute_linear_log_bayes_factor
from rankmatch_jax.learners.probe.probe import GaussianProcessProbe
from rankmatch_jax.learners.probe.targets import standardize_targets

__all__ = [
    "GaussianProcessProbe",
    "compute_linear_log_bayes_factor",
    "read_features",
    "standardize_targets",
]
