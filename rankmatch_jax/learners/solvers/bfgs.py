"""SA-BFGS (Geng, 2016): `softmax(x W)`, fitted to the summed KL divergence by L-BFGS."""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import log_softmax

from rankmatch_jax.learners.solvers import base
from rankmatch_jax.learners.solvers.base import Solver, SolverInputs, SolverParams
from rankmatch_jax.utils.arrays import softmax


@dataclasses.dataclass(frozen=True)
class BFGS(Solver):
    """The maximum entropy model.

    Attributes:
      iterations: The iteration limit of L-BFGS.
      l2: The L2 penalty, in units of the features' total variance.
    """

    tuned_parameter, search_grid = "l2", tuple(10.0 ** -np.arange(-1, 5, 0.5))

    iterations: int = 500
    l2: float = 0.0

    def fit_softmax(self, features: np.ndarray, distributions: np.ndarray) -> np.ndarray:
        """Returns the `[feature_dim, classes]` weights that minimize the penalized loss."""
        penalty = self.l2 and self.l2 * features.var(0).sum()
        targets, class_count = np.ascontiguousarray(distributions.T), distributions.shape[1]

        def compute_value_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_probs = log_softmax(np.ascontiguousarray((features @ weights.T).T), axis=0)
            loss = penalty / 2 * np.vdot(weights, weights) - np.vdot(targets, log_probs)
            return loss, (np.exp(log_probs) - targets) @ features + penalty * weights

        if penalty:
            return base.minimize_standardized_lbfgs(
                compute_value_and_gradient, features, class_count, penalty, self.iterations
            ).T
        # The published method is regularized by early stopping, which preconditioning would undo.
        return base.minimize_lbfgs(
            compute_value_and_gradient, (class_count, features.shape[1]), self.iterations
        ).T

    def solve(self, inputs: SolverInputs) -> SolverParams:
        return {"weights": self.fit_softmax(inputs.features, inputs.distributions)}

    def predict(self, params: SolverParams, features: Any) -> Any:
        return softmax(features @ params["weights"])

    def get_tuning_solver(self) -> Solver:
        return BFGS(iterations=self.iterations, l2=self.l2)
