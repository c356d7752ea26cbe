"""A fitted probe: a linear map of standardized features, nonlinear kernel terms and a link."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from scipy import special

from rankmatch_jax.models.base import FeatureLookup, Featurizer, Model, serializable
from rankmatch_jax.models.encoder import get_feature_slices
from rankmatch_jax.models.input_imputer import InputImputer
from rankmatch_jax.models.kernels import (
    Basis,
    Kernel,
    KernelInputs,
    LinearKernel,
    PiecewiseLinearKernel,
)
from rankmatch_jax.utils import arrays


def standardize_features(features: Any, mean: np.ndarray, std: np.ndarray) -> Any:
    """Returns `(features - mean) / std`, for `[rows, feature_dim]` features."""
    if features.dtype == np.float16:  # NumPy's implicit conversion is slower.
        features = features.astype(np.float32)
    return (features - mean) / std


def get_pooled_features(
    featurizers: Sequence[Featurizer],
    get_features: FeatureLookup,
    statistics: Sequence[str] = ("pooled",),
) -> Any:
    """Concatenates some feature slices of each encoder and all features of other featurizers.

    Args:
      featurizers: The featurizers to read, in order.
      get_features: Returns a featurizer's output for the current batch.
      statistics: The values of `FeatureSlice.statistic` to select.

    Returns:
      `[batch, feature_dim]`, in float64 unless it is traced.
    """
    blocks = []
    for featurizer in featurizers:
        features = get_features(featurizer)
        if slices := get_feature_slices(featurizer):
            blocks += [features[:, s.columns] for s in slices if s.statistic in statistics]
        else:
            blocks.append(features)
    pooled = arrays.get_array_namespace(blocks[0]).concatenate(blocks, axis=1)
    return pooled if arrays.is_traced(pooled) else pooled.astype(float)


@serializable
class BinnedRegressionHead:
    """Blends each regression output with the mean of a softmax distribution over bins.

    It maps `[batch, targets + targets * bins]` latent outputs, which are the direct estimates and
    then each target's bin logits, to `[batch, targets]`.

    Attributes:
      bin_centers: `[targets, bins]`.
      blend_weights: The weight of the binned estimate, `[targets]`.
    """

    bin_centers: np.ndarray
    blend_weights: np.ndarray

    def __call__(self, latents: Any) -> Any:
        target_count = len(self.bin_centers)
        direct = latents[:, :target_count]
        logits = latents[:, target_count:].reshape(latents.shape[0], *self.bin_centers.shape)
        binned = (arrays.softmax(logits) * self.bin_centers).sum(-1)
        return direct + self.blend_weights * (binned - direct)


@serializable
class InversePowerTransform:
    """Maps latent outputs `f` to targets `y`, where `y ** power = offset + scale * f`.

    All fields have shape `[targets]`. `power` is 1, 0.5, or 0 for the logarithm. Where it is not 1,
    `offset + scale * f` is clipped at `upper_bound`.
    """

    offset: np.ndarray
    scale: np.ndarray
    power: np.ndarray
    upper_bound: np.ndarray

    @classmethod
    def make_identity(cls, target_count: int) -> "InversePowerTransform":
        """Returns the transform `y = f`."""
        zeros, ones = np.zeros(target_count), np.ones(target_count)
        return cls(offset=zeros, scale=ones, power=ones.copy(), upper_bound=zeros.copy())

    def __call__(self, latents: Any) -> Any:
        xp = arrays.get_array_namespace(latents)
        transformed = latents * self.scale + self.offset
        clipped, is_log = xp.minimum(transformed, self.upper_bound), self.power == 0
        inverted = xp.where(is_log, xp.exp(clipped * is_log), xp.maximum(clipped, 0) ** 2)
        return xp.where(self.power == 1, transformed, inverted)


@serializable
class MedianCalibration:
    """Maps conditional means `m` to conditional medians `slope * m + intercept + correction(m)`."""

    slope: np.ndarray
    intercept: np.ndarray
    correction: PiecewiseLinearKernel

    def __call__(self, means: Any) -> Any:
        correction = self.correction(KernelInputs.from_features(means))
        return self.slope * means + self.intercept + correction


@serializable
class ProbeModel(Model):
    """Applies a link to the latent outputs `f = x @ weights + bias + sum(terms)`.

    Attributes:
      input_featurizers: Their concatenated and standardized outputs are `x`.
      feature_mean: `[feature_dim]`.
      feature_std: `[feature_dim]`.
      weights: The sum of all linear kernels' terms, `[feature_dim, outputs]`.
      bias: `[outputs]`.
      basis: One or more `[columns, axes]` blocks, whose concatenated outputs are the projections
        that `terms` read; None for the identity.
      terms: The conditioned nonlinear kernels.
      target_transform: The link for regression. If None, the outputs are probabilities.
      median_calibration: The decision rule for absolute error, if any.
      out_of_fold_predictions: `[labeled rows, targets]`, each made without the row's group.
      binned_head: Is applied to `f` before `target_transform`, if present.
      is_multilabel: Whether probabilities are a sigmoid of `f` instead of a softmax.
      imputer: Completes `x` for samples with several images.
      basis_columns: The columns of `x` that each block of `basis` reads. If None, the blocks read
        consecutive ranges.
    """

    input_featurizers: tuple[Featurizer, ...]
    feature_mean: np.ndarray
    feature_std: np.ndarray
    weights: np.ndarray
    bias: np.ndarray
    basis: np.ndarray | tuple[np.ndarray, ...] | None = None
    terms: tuple[Kernel, ...] = ()
    target_transform: InversePowerTransform | None = None
    median_calibration: MedianCalibration | None = None
    out_of_fold_predictions: np.ndarray | None = None
    binned_head: BinnedRegressionHead | None = None
    is_multilabel: bool = False
    imputer: InputImputer | None = None
    basis_columns: tuple[np.ndarray, ...] | None = None

    @property
    def featurizers(self) -> tuple[Featurizer, ...]:
        return self.input_featurizers

    @functools.cached_property
    def _basis_float32(self) -> Basis:
        blocks = jax.tree.leaves(self.basis)
        bounds = itertools.pairwise(itertools.accumulate(map(len, blocks), initial=0))
        columns: Sequence[Any] = self.basis_columns or list(itertools.starmap(slice, bounds))
        return [
            LinearKernel(columns=block_columns, weights=block.astype(np.float32))
            for block_columns, block in zip(columns, blocks, strict=True)
            if block.size
        ]

    def predict_mean(self, get_features: FeatureLookup) -> Any:
        blocks = [get_features(featurizer) for featurizer in self.input_featurizers]
        features = arrays.get_array_namespace(blocks[0]).concatenate(blocks, axis=1)
        features = standardize_features(features, self.feature_mean, self.feature_std)
        inputs = KernelInputs.from_features(
            self.imputer(features) if self.imputer else features, self._basis_float32
        )
        linear = inputs.features @ self.weights + self.bias
        latents = sum((term(inputs) for term in self.terms), linear)
        if self.is_multilabel:
            return jax.nn.sigmoid(latents) if arrays.is_traced(latents) else special.expit(latents)
        if self.target_transform is None:
            return arrays.softmax(latents)
        return self.target_transform(self.binned_head(latents) if self.binned_head else latents)

    def apply_decision_rule(self, means: Any) -> Any:
        return self.median_calibration(means) if self.median_calibration else means

    def compute_embeddings(self, get_features: FeatureLookup) -> Any:
        return get_pooled_features(self.input_featurizers, get_features)

    def compute_ood_features(self, get_features: FeatureLookup) -> Any:
        """Adds the block means, which unlike the pooled output depend on texture and sharpness."""
        return get_pooled_features(self.input_featurizers, get_features, ("pooled", "mean"))
