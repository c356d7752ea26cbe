"""SA-LDL (Hou et al., 2017): the softmax model, refitted to propagated labels.

An unlabeled sample gets the mean distribution of its nearest labeled samples under the distance
`|x_u - x_l|^2 + weight KL(h_u || h_l)`, where `h` is the current prediction.
"""

import dataclasses

import numpy as np

from rankmatch_jax.learners.solvers.base import SolverInputs, SolverParams
from rankmatch_jax.learners.solvers.bfgs import BFGS
from rankmatch_jax.utils.arrays import softmax


@dataclasses.dataclass(frozen=True)
class SALDL(BFGS):
    """Semi-supervised adaptive label distribution learning.

    Attributes:
      rounds: The number of times that labels are propagated and the model is refitted.
      neighbors: The number of labeled samples that are averaged.
      weight: The weight of the KL divergence in the distance.
    """

    rounds: int = 5
    neighbors: int = 10
    weight: float = 1e-3

    def propagate_labels(self, inputs: SolverInputs, weights: np.ndarray) -> np.ndarray:
        """Returns `[unlabeled, classes]` pseudo-labels, given the current model's weights."""
        from sklearn.metrics import pairwise_distances_chunked

        labeled, unlabeled = inputs.features, inputs.unlabeled_features
        predictions = softmax(unlabeled @ weights)
        log_probs = np.log(np.maximum(softmax(labeled @ weights), 1e-300))
        neighbor_count = min(self.neighbors, len(labeled))

        def average_neighbors(distances: np.ndarray, start: int) -> np.ndarray:
            # The KL divergence's other term, the entropy of `h_u`, is equal for all neighbors.
            cross_entropy = -predictions[start : start + len(distances)] @ log_probs.T
            order = np.argpartition(distances + self.weight * cross_entropy, neighbor_count - 1)
            return inputs.distributions[order[:, :neighbor_count]].mean(1)

        chunks = pairwise_distances_chunked(
            unlabeled, labeled, reduce_func=average_neighbors, working_memory=128, squared=True
        )
        return np.concatenate(list(chunks))

    def solve(self, inputs: SolverInputs) -> SolverParams:
        weights = self.fit_softmax(inputs.features, inputs.distributions)
        features = np.concatenate([inputs.features, inputs.unlabeled_features])
        for _ in range(self.rounds if len(inputs.unlabeled_features) else 0):
            targets = np.concatenate([inputs.distributions, self.propagate_labels(inputs, weights)])
            weights = self.fit_softmax(features, targets)
        return {"weights": weights}
