"""DF-LDL (Gonzalez et al., 2021): a softmax model for each ordering of each pair of classes.

A nearest-neighbor prediction selects one ordering per pair, and the selected models are averaged.
"""

import dataclasses
from typing import Any

import numpy as np

from rankmatch_jax.learners.solvers.base import SolverInputs, SolverParams
from rankmatch_jax.learners.solvers.bfgs import BFGS
from rankmatch_jax.learners.solvers.knn import KNN
from rankmatch_jax.utils.arrays import get_array_namespace, softmax
from rankmatch_jax.utils.errors import UserError

MAX_CLASSES = 100
MODEL_CHUNK_SIZE = 256


def _compare_class_pairs(distributions: Any) -> Any:
    """Returns `[rows, 2 * pairs]` booleans: `d_j >= d_k` for each `j < k`, then the negations."""
    xp, pairs = get_array_namespace(distributions), np.triu_indices(distributions.shape[1], 1)
    first, second = (xp.take(distributions, indices, axis=1) for indices in pairs)
    return xp.concatenate([first >= second, first < second], axis=1)


@dataclasses.dataclass(frozen=True)
class DFLDL(BFGS):
    """Decomposition and fusion. `neighbors` is the neighbor count of the selecting prediction."""

    neighbors: int = 5

    def solve(self, inputs: SolverInputs) -> SolverParams:
        features, distributions = inputs.features, inputs.distributions
        if distributions.shape[1] > MAX_CLASSES:
            raise UserError(
                "method=df_ldl fits two models per pair of classes, so it supports at most"
                f" {MAX_CLASSES} classes, but the data has {distributions.shape[1]}."
            )
        masks = _compare_class_pairs(distributions).T
        masks |= ~masks.any(-1, keepdims=True)  # An ordering without rows is fitted on all rows.
        weights = [self.fit_softmax(features[mask], distributions[mask]) for mask in masks]
        return {"weights": np.stack(weights), **KNN().solve(inputs)}

    def predict(self, params: SolverParams, features: Any) -> Any:
        selected_mask = _compare_class_pairs(KNN(self.neighbors).predict(params, features))
        model_count, _, class_count = params["weights"].shape
        total = 0
        for start in range(0, model_count, MODEL_CHUNK_SIZE):
            chunk = slice(start, start + MODEL_CHUNK_SIZE)
            logits = features @ np.hstack(params["weights"][chunk])
            logits = logits.reshape(features.shape[0], logits.shape[1] // class_count, class_count)
            total += (selected_mask[:, chunk, None] * softmax(logits)).sum(1)
        return total / (model_count / 2)
