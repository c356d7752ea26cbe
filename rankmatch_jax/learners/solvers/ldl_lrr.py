"""LDL-LRR (Jia et al., 2021): the softmax model with a pairwise ranking loss."""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import log_softmax

from rankmatch_jax.learners.solvers import base
from rankmatch_jax.learners.solvers.base import Solver, SolverInputs, SolverParams
from rankmatch_jax.utils.arrays import softmax

SIGMOID_SLOPE = 100


@dataclasses.dataclass(frozen=True)
class LDLLRR(Solver):
    """Label ranking relations, on min-max scaled features with a bias.

    Attributes:
      ranking_weight: The weight of the ranking loss.
      l2: The L2 penalty.
      iterations: The iteration limit of L-BFGS.
    """

    tuned_parameter, search_grid = "l2", tuple(10.0 ** -np.arange(-2.5, 3, 0.5))

    ranking_weight: float = 1e-3
    l2: float = 1.0
    iterations: int = 500

    def make_objective(
        self, features: np.ndarray, distributions: np.ndarray
    ) -> base.ValueAndGradFn:
        """Returns the loss and its gradient as a function of `[classes, feature_dim]` weights."""
        targets, identity = np.ascontiguousarray(distributions.T), np.eye(distributions.shape[1])
        first, second = np.triu_indices(len(identity), 1)  # Both orderings have the same loss.
        differences = identity[first] - identity[second]
        slopes = SIGMOID_SLOPE * np.sign(differences @ targets)
        pair_weights = self.ranking_weight / len(features) * (differences @ targets) ** 2

        def compute_value_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_probs = log_softmax(weights @ features.T, axis=0)
            probs = np.exp(log_probs)
            odds = np.exp(-slopes * (differences @ probs))
            loss = np.vdot(pair_weights, np.log1p(odds)) + self.l2 / 2 * np.vdot(weights, weights)
            prob_grad = -differences.T @ (pair_weights * slopes * odds / (1 + odds))
            logit_grad = probs - targets + probs * (prob_grad - (probs * prob_grad).sum(0))
            return loss - np.vdot(targets, log_probs), logit_grad @ features + self.l2 * weights

        return compute_value_and_gradient

    def solve(self, inputs: SolverInputs) -> SolverParams:
        minimum, span = inputs.features.min(0), np.ptp(inputs.features, axis=0)
        span = np.where(span > 0, span, 1)
        features = np.pad((inputs.features - minimum) / span, ((0, 0), (0, 1)), constant_values=1)
        objective = self.make_objective(features, inputs.distributions)
        weights = base.minimize_standardized_lbfgs(
            objective, features, inputs.distributions.shape[1], self.l2, self.iterations
        )
        return {"low": minimum, "span": span, "weights": weights.T}

    def predict(self, params: SolverParams, features: Any) -> Any:
        scaled = (features - params["low"]) / params["span"]
        return softmax(scaled @ params["weights"][:-1] + params["weights"][-1])
