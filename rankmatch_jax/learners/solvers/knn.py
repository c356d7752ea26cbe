"""AA-kNN (Geng, 2016): the mean distribution of the nearest labeled samples."""

import dataclasses
from typing import Any

import numpy as np

from rankmatch_jax.learners.solvers.base import Solver, SolverInputs, SolverParams
from rankmatch_jax.utils.arrays import average_top_k


@dataclasses.dataclass(frozen=True)
class KNN(Solver):
    """Averages the targets of the `neighbors` nearest rows by Euclidean distance."""

    tuned_parameter, search_grid = "neighbors", (80, 40, 20, 10, 5, 3, 1)

    neighbors: int = 5

    def solve(self, inputs: SolverInputs) -> SolverParams:
        mean = inputs.features.mean(0)
        centered = (inputs.features - mean).astype(np.float32)  # Centering makes float32 suffice.
        half_norms = np.einsum("ij,ij->i", centered, centered) / 2
        return {"centre": mean, "x": centered, "half_norms": half_norms, "d": inputs.distributions}

    def predict(self, params: SolverParams, features: Any) -> Any:
        scores = (features - params["centre"]).astype(np.float32) @ params["x"].T
        scores -= params["half_norms"]
        return average_top_k(scores, min(self.neighbors, len(params["d"])), params["d"])
