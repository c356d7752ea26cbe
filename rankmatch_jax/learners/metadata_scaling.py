"""Scales the metadata of a network by the evidence that each column predicts the targets."""

import dataclasses

import numpy as np
from scipy import special

from rankmatch_jax.models.featurizers import VectorScaler, fit_vector_scaler

# A metadata weight must reach about 1 in as few steps as hundreds of image weights do together.
MAX_GAIN, MIN_GAIN = 8.0, 1e-3
MAX_STANDARDIZED_VALUE = 4.0  # Limits the one-hot columns of rare categories.


def compute_inclusion_probabilities(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Computes the posterior probability that each feature is correlated with a target.

    The Bayes factor of a feature and a target is `(1 - r^2)^(-n/2) / sqrt(n)`, for `n` rows with
    correlation `r` (Schwarz, 1978). It is averaged over the targets. The prior odds are
    `1 / feature_dim`.

    Args:
      features: `[rows, feature_dim]`, finite.
      targets: `[rows, targets]`, NaN where unknown.

    Returns:
      `[feature_dim]`.
    """
    is_observed = (~np.isnan(targets)).astype(float)
    counts = np.maximum(is_observed.sum(0), 1)
    centered = is_observed * (np.nan_to_num(targets) - np.nansum(targets, axis=0) / counts)
    centered /= np.maximum(np.linalg.norm(centered, axis=0), 1e-30)
    sums_of_squares = (features**2).T @ is_observed - (features.T @ is_observed) ** 2 / counts
    r_squared = (features.T @ centered) ** 2 / np.maximum(sums_of_squares, 1e-6)
    log_bayes_factors = -(counts * np.log1p(-r_squared.clip(0, 0.999)) + np.log(counts)) / 2
    return special.expit(special.logsumexp(log_bayes_factors, 1) - np.log(log_bayes_factors.size))


def fit_metadata_scaler(metadata: np.ndarray, targets: np.ndarray) -> VectorScaler:
    """Fits a scaler that standardizes each column, and multiplies it by a gain.

    The gain is proportional to the column's inclusion probability. Under Adam it acts as the
    column's learning rate, so a network does not fit a useless column.

    Args:
      metadata: `[rows, metadata_dim]`, NaN where missing.
      targets: `[rows, targets]`, NaN where unknown.

    Returns:
      The scaler.
    """
    scaler = fit_vector_scaler(metadata)
    standardized = scaler(metadata).astype(float)
    gain = np.maximum(MAX_GAIN * compute_inclusion_probabilities(standardized, targets), MIN_GAIN)
    gain /= np.maximum(np.abs(standardized).max(0) / MAX_STANDARDIZED_VALUE, 1)
    return dataclasses.replace(scaler, scale=scaler.scale / gain)
