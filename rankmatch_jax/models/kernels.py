"""The kernels of the Gaussian-process probe, each used for both fitting and predicting.

A fit calls `compute_features` and `compute_gram`, and then `build_posterior_terms`. That returns
instances of the same class which hold the fitted weights; calling one gives its term of the
posterior mean.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rankmatch_jax.models.base import serializable
from rankmatch_jax.utils import arrays

DUPLICATE_THRESHOLD = 0.999

# Linear maps whose concatenated outputs are the projections. Each reads only the columns it needs.
Basis = Sequence["LinearKernel"]


class KernelInputs(NamedTuple):
    """A batch of samples, as NumPy arrays or, during export, as JAX tracers.

    Attributes:
      features: Standardized features, `[rows, feature_dim]`. Linear kernels read these.
      projections: `features` times the model's basis, or `features` itself if it has none,
        `[rows, projection_dim]`. All other kernels read these.
      excluded_mask: The reference rows that cannot be a sample's neighbors, `[rows, references]`.
    """

    features: Any
    projections: Any
    excluded_mask: np.ndarray | bool = False

    @classmethod
    def from_features(cls, features: Any, basis: Basis = ()) -> "KernelInputs":
        """Projects standardized features on `basis`, unless that is empty."""
        blocks = [block.project_features(features) for block in basis]
        xp = arrays.get_array_namespace(features)
        return cls(features=features, projections=xp.concatenate(blocks, 1) if basis else features)


class KernelPosterior(NamedTuple):
    """One kernel's term of a posterior mean, `gram(x, inducing_features, scale) @ dual_weights`.

    Attributes:
      inducing_features: The kernel's features at the inducing points, `[points, features]`.
      scale: The multiplier of each squared feature, `[]` or `[features]`.
      dual_weights: `[points, outputs]`.
    """

    inducing_features: np.ndarray
    scale: np.ndarray
    dual_weights: np.ndarray


class Kernel(abc.ABC):
    """A covariance function `k(s)` of a pairwise statistic `s` of scaled features.

    Attributes:
      has_lengthscale: Whether the scale of the features includes a fitted inverse squared
        lengthscale. A dot-product kernel has none, since it would duplicate the kernel's weight.
    """

    has_lengthscale: ClassVar[bool] = False

    @abc.abstractmethod
    def compute_features(self, inputs: KernelInputs) -> Any:
        """Returns the `[rows, features]` array on which the kernel is evaluated."""

    @abc.abstractmethod
    def compute_gram(self, first: np.ndarray, second: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Computes the Gram matrix between two batches of features.

        Args:
          first: `[first_rows, features]`.
          second: `[second_rows, features]`.
          scale: The multiplier of each squared feature, `[]` or `[features]`.

        Returns:
          `[first_rows, second_rows]`.
        """

    def compute_gram_and_derivative(
        self, features: np.ndarray, scale: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Returns the Gram matrix of `features` with itself, and the elementwise `dk/ds`."""
        return self.compute_gram(features, features, scale), 1.0

    @abc.abstractmethod
    def compute_scale_gradient(self, features: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Maps a symmetric `[rows, rows]` gradient in `s` to the `[features]` one in the scale."""

    @abc.abstractmethod
    def build_posterior_terms(self, posteriors: Sequence[KernelPosterior]) -> Sequence["Kernel"]:
        """Returns kernels whose calls add up to the sum of the terms `posteriors`."""

    @abc.abstractmethod
    def __call__(self, inputs: KernelInputs) -> Any:
        """Returns a conditioned kernel's term of the posterior mean, `[rows, outputs]`."""


class DotProductKernel(Kernel):
    """`k = s = sum_j scale_j f_j f'_j`, for a feature map `f` that subclasses define.

    The posterior mean is linear in `f`, so it is again a feature map of the same class, with one
    feature per output.
    """

    @abc.abstractmethod
    def apply_coefficients(self, coefficients: np.ndarray) -> "DotProductKernel":
        """Returns the kernel whose features are `f @ coefficients`."""

    def compute_gram(self, first: np.ndarray, second: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return first @ second.T * scale if scale.ndim == 0 else (first * scale) @ second.T

    def compute_scale_gradient(self, features: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return ((gradient @ features) * features).sum(0)

    def build_posterior_terms(self, posteriors: Sequence[KernelPosterior]) -> Sequence[Kernel]:
        coefficients = [
            scale.reshape(-1, 1) * (dual_weights.T.astype(features.dtype) @ features).T
            for features, scale, dual_weights in posteriors
        ]
        return [self.apply_coefficients(functools.reduce(np.add, coefficients))]

    def __call__(self, inputs: KernelInputs) -> Any:
        return self.compute_features(inputs)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearKernel(DotProductKernel):
    """`f = features[:, columns] @ weights`. A stored model has these summed into one matrix.

    Attributes:
      columns: A slice, or distinct column indices.
      weights: `[columns, outputs]`, or None for the identity.
    """

    columns: slice | np.ndarray
    weights: np.ndarray | None = None

    def project_features(self, features: Any) -> Any:
        """Maps `[rows, feature_dim]` standardized features to `f`."""
        features = features[:, self.columns]
        return features if self.weights is None else features @ self.weights

    def compute_features(self, inputs: KernelInputs) -> Any:
        return self.project_features(inputs.features)

    def apply_coefficients(self, coefficients: np.ndarray) -> "LinearKernel":
        weights = coefficients if self.weights is None else self.weights @ coefficients
        return dataclasses.replace(self, weights=weights)


@serializable
class KnnKernel(DotProductKernel):
    """`f` is the mean of `values` over the nearest reference rows by cosine similarity.

    Attributes:
      reference_features: Projections of the reference set, `[references, search_dim]`.
      values: `[references, outputs]`.
      neighbor_count: The number of reference rows that are averaged.
      duplicate_threshold: A reference row with a higher similarity is the query, and is excluded.
      margin_weighted: Whether to weight neighbors by their margin over the last one, which makes
        `f` continuous.
      start_column: The first of the `search_dim` projection columns that form the query.
    """

    reference_features: np.ndarray
    values: np.ndarray
    neighbor_count: int
    duplicate_threshold: float = DUPLICATE_THRESHOLD
    margin_weighted: bool = True
    start_column: int = 0

    @functools.cached_property
    def _normalized_references(self) -> np.ndarray:
        return arrays.l2_normalize(self.reference_features.astype(np.float32))

    def compute_features(self, inputs: KernelInputs) -> Any:
        stop_column = self.start_column + self.reference_features.shape[1]
        queries = inputs.projections[:, self.start_column : stop_column].astype(np.float32)
        similarities = arrays.l2_normalize(queries) @ self._normalized_references.T
        excluded_mask = (similarities > self.duplicate_threshold) | inputs.excluded_mask
        scores = arrays.get_array_namespace(queries).where(excluded_mask, -1, similarities)
        return arrays.average_top_k(scores, self.neighbor_count, self.values, self.margin_weighted)

    def apply_coefficients(self, coefficients: np.ndarray) -> "KnnKernel":
        return dataclasses.replace(self, values=self.values @ coefficients)


@serializable
class PiecewiseLinearKernel(DotProductKernel):
    """`f = ramps @ weights`, an additive piecewise linear function of the projection columns.

    Attributes:
      column_indices: The column that each ramp reads, `[ramps]`.
      starts: The value at which each ramp leaves 0, `[ramps]`.
      widths: The distance over which each ramp rises to 1, `[ramps]`.
      weights: `[ramps, outputs]`, or None for the identity.
    """

    column_indices: np.ndarray
    starts: np.ndarray
    widths: np.ndarray
    weights: np.ndarray | None = None

    def compute_features(self, inputs: KernelInputs) -> Any:
        xp = arrays.get_array_namespace(inputs.projections)
        columns = xp.take(inputs.projections, self.column_indices, axis=1)
        ramps = arrays.compute_ramp_basis(columns, self.starts, self.widths)
        return ramps if self.weights is None else ramps @ self.weights

    def apply_coefficients(self, coefficients: np.ndarray) -> "PiecewiseLinearKernel":
        weights = coefficients if self.weights is None else self.weights @ coefficients
        return dataclasses.replace(self, weights=weights)


def matern(squared_distances: Any) -> Any:
    """Computes the Matérn 3/2 function `(1 + r) exp(-r)`, with `r = sqrt(3 squared_distances)`."""
    xp = arrays.get_array_namespace(squared_distances)
    distances = xp.sqrt(3 * squared_distances)
    return (1 + distances) * xp.exp(-distances)


def _compute_matern_remainder(squared_distances: Any) -> Any:
    """Computes `matern(s) - 1 + 1.5 s`, by its Taylor series for `s < 1/3`."""
    xp = arrays.get_array_namespace(squared_distances)
    distances, series = xp.sqrt(3 * squared_distances.clip(max=1 / 3)), 0.0
    for power in range(12, 2, -1):
        series = series * -distances + (power - 1) / math.factorial(power)
    direct = matern(squared_distances) - 1 + 1.5 * squared_distances
    return xp.where(squared_distances < 1 / 3, series * distances**3, direct)


@serializable
class MaternKernel(Kernel):
    """`k = matern(s)` with `s = sum_j scale_j (f_j - f'_j)^2` (Rasmussen and Williams, eq. 4.17).

    Attributes:
      inverse_lengthscales: The square root of the fitted scale, `[features]`.
      inducing_points: `[points, features]`. Before conditioning there are 0 points.
      weights: Dual weights, `[points, outputs]`.
      start_column: The first of the projection columns that form `f`.
    """

    has_lengthscale = True

    inverse_lengthscales: np.ndarray
    inducing_points: np.ndarray
    weights: np.ndarray
    start_column: int = 0

    def compute_features(self, inputs: KernelInputs) -> Any:
        stop_column = self.start_column + self.inducing_points.shape[1]
        return inputs.projections[:, self.start_column : stop_column]

    def compute_gram(self, first: np.ndarray, second: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return matern(arrays.compute_squared_distances(first * scale**0.5, second * scale**0.5))

    def compute_gram_and_derivative(
        self, features: np.ndarray, scale: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        scaled = features * scale**0.5
        squared_distances = arrays.compute_squared_distances(scaled, scaled)
        gram = matern(squared_distances)
        return gram, -1.5 * gram / (1 + np.sqrt(3 * squared_distances))

    def compute_scale_gradient(self, features: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return 2 * (gradient.sum(1) @ features**2 - ((gradient @ features) * features).sum(0))

    def build_posterior_terms(self, posteriors: Sequence[KernelPosterior]) -> Sequence[Kernel]:
        return [
            dataclasses.replace(
                self, inverse_lengthscales=scale**0.5, inducing_points=points, weights=dual_weights
            )
            for points, scale, dual_weights in posteriors
        ]

    def __call__(self, inputs: KernelInputs) -> Any:
        queries = self.compute_features(inputs) * self.inverse_lengthscales
        points = self.inducing_points * self.inverse_lengthscales
        squared_distances = arrays.compute_squared_distances(queries, points)
        direct = matern(squared_distances) @ self.weights
        if not arrays.is_traced(queries):
            return direct
        # Long lengthscales give large weights that cancel, which an exported float32 graph cannot
        # resolve. So the Taylor terms `1 - 1.5 s` are summed over the points in float64 beforehand.
        weight_sum = self.weights.sum(0)
        constant = weight_sum - 1.5 * ((points**2).sum(-1) @ self.weights)
        linear = 3 * queries @ (points.T @ self.weights)
        quadratic = -1.5 * (queries**2).sum(-1, keepdims=True) * weight_sum
        remainder = _compute_matern_remainder(squared_distances) @ self.weights
        is_near = squared_distances.mean(-1, keepdims=True) < 1
        expanded = constant + (linear + quadratic) + remainder
        return arrays.get_array_namespace(queries).where(is_near, expanded, direct)
