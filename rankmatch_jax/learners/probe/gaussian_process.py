"""Conditions a Gaussian process on labels, and converts its posterior mean to a model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.probe.kernel_sets import KernelSet, ProbeFeaturizer
from rankmatch_jax.learners.probe.marginal_likelihood import (
    KernelHyperparameters,
    compute_gram_matrix,
)
from rankmatch_jax.learners.probe.posterior import compute_posterior
from rankmatch_jax.models.base import Featurizer
from rankmatch_jax.models.batching import iterate_chunks
from rankmatch_jax.models.kernels import Kernel, KernelInputs, KernelPosterior, LinearKernel
from rankmatch_jax.models.probe import ProbeModel

MIN_INDUCING_POINTS, MAX_INDUCING_POINTS = 300, 3000
MAX_DESIGN_VALUES = 10**8
ROW_CHUNK_SIZE = 2048


class PosteriorFit(NamedTuple):
    """The posterior mean of some latent outputs that share their hyperparameters.

    Attributes:
      hyperparameters: Those of the kernel.
      inducing_features: Each component's features at the inducing points, `[points, features]`.
      dual_weights: `[points, outputs]`.
      out_of_fold_predictions: `[rows, outputs]`, each made without the row's group.
    """

    hyperparameters: KernelHyperparameters
    inducing_features: list[np.ndarray]
    dual_weights: np.ndarray
    out_of_fold_predictions: np.ndarray


def read_features(
    featurizers: Sequence[Featurizer], samples: Samples, indices: np.ndarray
) -> np.ndarray:
    """Concatenates the outputs of several featurizers.

    Args:
      featurizers: The featurizers, which compute what is not in the disk cache.
      samples: The training samples.
      indices: The rows to read, `[rows]`.

    Returns:
      `[rows, feature_dim]`.
    """
    inputs = samples.inputs[indices]
    blocks = [featurizer.featurize(inputs)[np.arange(len(indices))] for featurizer in featurizers]
    return np.hstack(blocks, dtype=np.float32) if len(blocks) > 1 else blocks[0]


@dataclasses.dataclass(frozen=True)
class GaussianProcess:
    """The prior of a probe, which does not depend on the labels.

    Attributes:
      featurizers: Map inputs to the features that `kernel_set` reads.
      kernel_set: The components of the kernel.
      reference_group_ids: The group of each row of the reference set, `[references]`.
    """

    featurizers: tuple[ProbeFeaturizer, ...]
    kernel_set: KernelSet
    reference_group_ids: np.ndarray

    @functools.cached_property
    def _basis_float16(self) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(block.weights, np.float16) for block in self.kernel_set.basis)

    def compute_inputs(self, samples: Samples, indices: np.ndarray) -> KernelInputs:
        """Returns the kernel inputs of some rows.

        A new sample has no group members in the reference set, so a row's own group is excluded
        from its neighbors, unless that group is more than half of the reference set.
        """
        inputs = self.kernel_set.compute_inputs(read_features(self.featurizers, samples, indices))
        if not self.kernel_set.knn_kernels:
            return inputs
        same_group_mask = samples.group_ids[indices, None] == self.reference_group_ids
        same_group_mask &= same_group_mask.mean(1, keepdims=True) <= 0.5
        return inputs._replace(excluded_mask=same_group_mask)

    def compute_features(self, samples: Samples, indices: np.ndarray) -> list[np.ndarray]:
        """Returns each component's `[rows, features]` array for some rows."""
        return self.kernel_set.compute_features(self.compute_inputs(samples, indices))

    def fit_posterior(
        self,
        samples: Samples,
        indices: np.ndarray,
        targets: np.ndarray,
        hyperparameters: KernelHyperparameters,
        tuned_column_count: int | None = None,
    ) -> PosteriorFit:
        """Computes the posterior mean.

        It is exact if every row is an inducing point, and otherwise the Nyström (subset of
        regressors) approximation (Rasmussen and Williams, 2006, section 8.3.1).

        Args:
          samples: The training samples.
          indices: The labeled rows, `[rows]`.
          targets: Their latent targets, `[rows, outputs]`, NaN where missing.
          hyperparameters: Those of the kernel.
          tuned_column_count: The number of leading columns of `targets` for which
            `hyperparameters` were optimized; None for all.

        Returns:
          The posterior mean and the out-of-fold predictions.
        """
        max_points = MAX_DESIGN_VALUES // len(indices)
        max_points = min(max(max_points, MIN_INDUCING_POINTS), MAX_INDUCING_POINTS)
        inducing_indices = samples.subsample_indices(indices, max_points)
        inducing_features = self.compute_features(samples, inducing_indices)
        components = self.kernel_set.components
        gram = compute_gram_matrix(
            components, hyperparameters, inducing_features, inducing_features
        )
        jitter = 1e-5 if self.kernel_set.feature_mean.dtype == np.float32 else 1e-8
        design = factor = linalg.cholesky(gram + jitter * np.diag(np.diag(gram)), lower=True)
        if len(inducing_indices) < len(indices):
            design = np.empty((len(indices), len(inducing_indices)))
            for chunk in iterate_chunks(len(indices), ROW_CHUNK_SIZE):
                features = self.compute_features(samples, indices[chunk])
                gram = compute_gram_matrix(components, hyperparameters, inducing_features, features)
                design[chunk] = linalg.solve_triangular(factor, gram, lower=True).T
        group_ids = samples.group_ids[indices]
        is_robust = not samples.task.is_categorical  # Rows of a rare class resemble outliers.
        posterior = compute_posterior(
            design,
            targets,
            hyperparameters.noise_variance,
            group_ids,
            tuned_column_count,
            is_robust,
        )
        return PosteriorFit(
            hyperparameters=hyperparameters,
            inducing_features=inducing_features,
            dual_weights=linalg.solve_triangular(factor.T, posterior.coefficients),
            out_of_fold_predictions=posterior.out_of_fold_predictions,
        )

    def make_model(
        self, fits: Sequence[tuple[PosteriorFit, np.ndarray]], extra_terms: Sequence[Kernel] = ()
    ) -> ProbeModel:
        """Sums posterior means into a model with a softmax link.

        Args:
          fits: Pairs of a fit and the `[fit outputs, model outputs]` matrix that multiplies it.
          extra_terms: Conditioned kernels that are added to the latent outputs.

        Returns:
          The model, in which the linear kernels are summed into one matrix.
        """
        kernel_set, terms = self.kernel_set, list(extra_terms)
        dual_weights = [fit.dual_weights @ mixing_matrix for fit, mixing_matrix in fits]
        for index, component in enumerate(kernel_set.components):
            posteriors = [
                KernelPosterior(
                    inducing_features=fit.inducing_features[index],
                    scale=fit.hyperparameters.scales[index],
                    dual_weights=fit.hyperparameters.weights[index] * fit_weights,
                )
                for (fit, _), fit_weights in zip(fits, dual_weights, strict=True)
            ]
            terms += component.kernel.build_posterior_terms(posteriors)
        bias = np.vstack(dual_weights).sum(0)  # The term of the constant kernel.
        weights = np.zeros((len(kernel_set.feature_mean), len(bias)))
        for term in terms:
            if isinstance(term, LinearKernel):
                assert term.weights is not None
                weights[term.columns] += term.weights
        return ProbeModel(
            input_featurizers=self.featurizers,
            feature_mean=kernel_set.feature_mean,
            feature_std=kernel_set.feature_std,
            weights=weights.astype(kernel_set.feature_mean.dtype),
            bias=bias,
            imputer=kernel_set.imputer,
            basis=self._basis_float16 or None,
            basis_columns=tuple(np.r_[block.columns] for block in kernel_set.basis) or None,
            terms=tuple(term for term in terms if not isinstance(term, LinearKernel)),
        )
