"""Out-of-distribution (OOD) scores from the distance to the nearest training input."""

import functools

import numpy as np

from rankmatch_jax.models.base import serializable
from rankmatch_jax.utils.arrays import compute_squared_distances, l2_normalize

MAX_REFERENCE_COUNT, MAX_REFERENCE_VALUES = 768, 2**22
INLIER_QUANTILE = 0.99  # The fraction of training inputs whose score is at most 0.5.
SCORE_EXPONENT = 8


def _map_to_hellinger_space(activations: np.ndarray) -> np.ndarray:
    """Returns the L2-normalized square roots of `[rows, feature_dim]` ReLU `activations`.

    OOD inputs have low-norm activations in a fine-tuned network. Without normalization, their
    distance to low-norm training inputs is below the threshold.
    """
    return l2_normalize(np.sqrt(np.maximum(activations, 0)))


@serializable
class OodDetector:
    """A nearest-neighbor detector on standardized features.

    Attributes:
      mean: `[feature_dim]`, the mean of the training features.
      std: `[feature_dim]`, their standard deviation.
      reference_features: `[reference_count, feature_dim]`, standardized, in float16.
      threshold: The nearest-neighbor distance at which the score is 0.5.
      uses_hellinger: Whether the features are mapped to Hellinger space before standardization.
    """

    mean: np.ndarray
    std: np.ndarray
    reference_features: np.ndarray
    threshold: float
    uses_hellinger: bool = False

    @functools.cached_property
    def _reference_float32(self) -> np.ndarray:
        return self.reference_features.astype(np.float32)

    def compute_ood_scores(self, features: np.ndarray) -> np.ndarray:
        """Returns `[rows]` scores in [0, 1]: `1 / (1 + (threshold / distance)**SCORE_EXPONENT)`."""
        if self.uses_hellinger:
            features = _map_to_hellinger_space(features)
        standardized = ((features - self.mean) / self.std).astype(np.float32)
        squared_distances = compute_squared_distances(standardized, self._reference_float32)
        distances = np.sqrt(squared_distances.min(-1), dtype=float)
        return 1 / (1 + (self.threshold / (distances + 1e-9 * self.threshold)) ** SCORE_EXPONENT)


def get_reference_count(feature_dim: int) -> int:
    """Returns how many training inputs a detector stores, to bound its size."""
    return int(np.clip(MAX_REFERENCE_VALUES // feature_dim, 100, MAX_REFERENCE_COUNT))


def fit_ood_detector(
    features: np.ndarray, group_ids: np.ndarray, uses_hellinger: bool = False
) -> OodDetector:
    """Fits a detector on `[rows, feature_dim]` features, by distances between different groups."""
    if uses_hellinger:
        features = _map_to_hellinger_space(features)
    mean, std = features.mean(0), features.std(0)
    std = np.where(std > 0, std, np.abs(features).mean() or 1)
    reference = ((features - mean) / std).astype(np.float16)
    points = reference.astype(np.float32)
    if len(set(group_ids)) == 1:
        group_ids = np.arange(len(points))
    is_same_group = group_ids[:, None] == group_ids
    nearest = np.where(is_same_group, np.inf, compute_squared_distances(points, points)).min(-1)
    quantile = np.quantile(np.sqrt(nearest), INLIER_QUANTILE, method="higher")
    threshold = max(float(quantile), 0.1) if len(points) > 1 else 0.1
    return OodDetector(
        mean=mean,
        std=std,
        reference_features=reference,
        threshold=threshold,
        uses_hellinger=uses_hellinger,
    )
