"""A Gaussian process on a fixed set of rows, whose Gram matrices all refits share."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.probe.gaussian_process import GaussianProcess, PosteriorFit
from rankmatch_jax.learners.probe.marginal_likelihood import compute_gram_matrix
from rankmatch_jax.models.base import Featurizer
from rankmatch_jax.models.kernels import Kernel, KernelInputs, LinearKernel
from rankmatch_jax.models.probe import ProbeModel


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _PrecomputedKernel(LinearKernel):
    """A linear kernel whose features are `[rows]` indices into its Gram matrix `gram`."""

    gram: np.ndarray

    def compute_gram(self, first: np.ndarray, second: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return self.gram[first][:, second] * scale


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecomputedProcess(GaussianProcess):
    """Fits and predicts only `row_indices`, at a cost that does not depend on the feature count.

    It holds no labels, so a refit reads only those of the samples that it is given.

    Attributes:
      row_indices: The rows of the samples, ascending, `[rows]`.
      inputs: Their kernel inputs, as training rows.
      training_features: Each component's features of these rows, as training rows.
      query_features: Likewise as new samples, whose neighbors may be of their own group.
    """

    row_indices: np.ndarray
    inputs: KernelInputs
    training_features: list[np.ndarray]
    query_features: list[np.ndarray]

    def compute_inputs(self, samples: Samples, indices: np.ndarray) -> KernelInputs:
        positions = np.searchsorted(self.row_indices, indices)
        features, projections, excluded_mask = self.inputs
        if isinstance(excluded_mask, np.ndarray):
            excluded_mask = excluded_mask[positions]
        return KernelInputs(features[positions], projections[positions], excluded_mask)

    def compute_features(self, samples: Samples, indices: np.ndarray) -> list[np.ndarray]:
        positions = np.searchsorted(self.row_indices, indices)
        return [features[positions] for features in self.training_features]

    def make_model(
        self, fits: Sequence[tuple[PosteriorFit, np.ndarray]], extra_terms: Sequence[Kernel] = ()
    ) -> ProbeModel:
        """Returns a model for `predict_rows`, whose features are one-hot positions of the rows."""
        queries = self.inputs._replace(excluded_mask=False)
        latents = [term(queries) for term in extra_terms]
        for fit, mixing_matrix in fits:
            gram = compute_gram_matrix(
                self.kernel_set.components,
                fit.hyperparameters,
                self.query_features,
                fit.inducing_features,
            )
            latents.append(gram @ fit.dual_weights @ mixing_matrix)
        weights = np.sum(latents, axis=0)
        return ProbeModel(
            input_featurizers=(Featurizer(),),
            feature_mean=np.zeros(len(weights)),
            feature_std=np.ones(len(weights)),
            weights=weights,
            bias=np.zeros(weights.shape[1]),
        )

    def predict_rows(self, model: ProbeModel, indices: np.ndarray) -> np.ndarray:
        """Returns the `[indices, targets]` predictions of a model from `make_model`."""
        return model(lambda _: (indices[:, None] == self.row_indices).astype(float))


def precompute_process(
    process: GaussianProcess, samples: Samples, indices: np.ndarray
) -> PrecomputedProcess:
    """Restricts a process to some rows, and replaces its linear kernels by their Gram matrices.

    Args:
      process: The prior.
      samples: The training samples, whose labels are not read.
      indices: The rows that refits use or predict, ascending, `[rows]`.
    """
    inputs = process.compute_inputs(samples, indices)
    components, training_features, query_features = [], [], []
    for component in process.kernel_set.components:
        kernel = component.kernel
        features = kernel.compute_features(inputs)
        if isinstance(kernel, LinearKernel) and component.ard_indices is None:
            kernel = _PrecomputedKernel(kernel.columns, kernel.weights, gram=features @ features.T)
            features = queries = np.arange(len(indices))
        else:
            queries = kernel.compute_features(inputs._replace(excluded_mask=False))
        components.append(component._replace(kernel=kernel))
        training_features.append(features)
        query_features.append(queries)
    return PrecomputedProcess(
        featurizers=process.featurizers,
        kernel_set=dataclasses.replace(process.kernel_set, components=components),
        reference_group_ids=process.reference_group_ids,
        row_indices=indices,
        inputs=inputs,
        training_features=training_features,
        query_features=query_features,
    )
