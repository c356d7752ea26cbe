"""Shallow label distribution learning forests (Shen et al., 2017).

Each split node reads one coordinate of `x W + b`. Gradient steps on `W` and `b` alternate with
closed-form updates of the leaves' distributions.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rankmatch_jax.learners.solvers.base import Solver, SolverInputs, SolverParams, minimize_adam
from rankmatch_jax.utils.arrays import is_traced

EPSILON = 1e-12


def compute_leaf_probabilities(splits: SolverParams, features: Array | np.ndarray) -> Array:
    """Returns the probability that each row reaches each leaf, `[trees, leaves, rows]`."""
    left_probs = jax.nn.sigmoid(jnp.einsum("tnq,rq->tnr", splits["w"], features) + splits["b"])
    probs = jnp.ones_like(left_probs[:, :1])
    while (node_count := probs.shape[1]) <= left_probs.shape[1]:
        left = probs * left_probs[:, node_count - 1 : 2 * node_count - 1]
        probs = jnp.concatenate([left, probs - left], axis=1)
    return probs


def compute_tree_outputs(leaf_probs: Array, leaves: Array) -> Array:
    """Returns each tree's predicted distributions, `[trees, classes, rows]`."""
    return jnp.einsum("tlr,tlc->tcr", leaf_probs, leaves)


def update_leaves(leaf_probs: Array, targets: Array, leaves: Array) -> Array:
    """Applies one variational update, which does not increase the cross-entropy.

    Args:
      leaf_probs: `[trees, leaves, rows]`.
      targets: `[rows, classes]`.
      leaves: The leaves' distributions, `[trees, leaves, classes]`.

    Returns:
      The new `leaves`.
    """
    ratios = targets.T / (compute_tree_outputs(leaf_probs, leaves) + EPSILON)
    leaves = leaves * jnp.einsum("tlr,tcr->tlc", leaf_probs, ratios) + EPSILON
    return leaves / leaves.sum(-1, keepdims=True)


def _predict_forest(params: SolverParams, features: np.ndarray) -> Array:
    leaf_probs = compute_leaf_probabilities(params, (features - params["centre"]) / params["scale"])
    return compute_tree_outputs(leaf_probs, params["leaves"]).mean(0).T


@dataclasses.dataclass(frozen=True)
class SLDLF(Solver):
    """A forest of soft decision trees.

    Attributes:
      trees: The number of trees.
      depth: The number of splits from the root to a leaf.
      rounds: The number of alternations between splits and leaves.
      steps: The number of Adam steps on the splits per round.
      leaf_updates: The number of leaf updates per round.
      learning_rate: Adam's learning rate.
    """

    tuned_parameter, search_grid = "rounds", (1, 2, 4, 10, 25)

    trees: int = 5
    depth: int = 6
    rounds: int = 10
    steps: int = 30
    leaf_updates: int = 20
    learning_rate: float = 1e-2

    @functools.partial(jax.jit, static_argnums=0)
    def _optimize_params(
        self, features: Array, targets: Array, split_weights: Array, round_count: int
    ) -> SolverParams:
        def fit_leaves(splits: SolverParams, leaves: Array) -> tuple[SolverParams, Array]:
            probs = compute_leaf_probabilities(splits, features)
            return splits, jax.lax.fori_loop(
                0, self.leaf_updates, lambda _, x: update_leaves(probs, targets, x), leaves
            )

        def run_round(_: Array, carry: tuple[SolverParams, Array]) -> tuple[SolverParams, Array]:
            splits, leaves = carry

            def compute_loss(splits: SolverParams, _: Array) -> Array:
                outputs = compute_tree_outputs(compute_leaf_probabilities(splits, features), leaves)
                return -jnp.mean(jnp.sum(targets.T * jnp.log(outputs + EPSILON), axis=1))

            splits = minimize_adam(compute_loss, splits, self.learning_rate, self.steps)
            return fit_leaves(splits, leaves)

        splits = {"w": split_weights, "b": jnp.zeros((*split_weights.shape[:2], 1))}
        uniform = jnp.full((self.trees, 2**self.depth, targets.shape[1]), 1 / targets.shape[1])
        splits, leaves = jax.lax.fori_loop(0, round_count, run_round, fit_leaves(splits, uniform))
        return splits | {"leaves": leaves}

    def solve(self, inputs: SolverInputs) -> SolverParams:
        features, mean = inputs.features, inputs.features.mean(0)
        # With rows of about unit norm, one learning rate suits features of any scale.
        scale = np.float32(max(np.sqrt(features.var(0).sum()), EPSILON))
        shape = (self.trees, 2**self.depth - 1, features.shape[1])
        split_weights = np.random.default_rng(inputs.seed).normal(size=shape)
        # `self` is a static argument, so a constant `rounds` avoids a compilation per round count.
        params = dataclasses.replace(self, rounds=1)._optimize_params(
            (features - mean) / scale, inputs.distributions, split_weights, self.rounds
        )
        return params | {"centre": mean, "scale": scale}

    def predict(self, params: SolverParams, features: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            mixture: Any = (
                _predict_forest(params, features)
                if is_traced(features)
                else np.asarray(jax.jit(_predict_forest)(params, features), float)
            )
        return mixture / mixture.sum(-1, keepdims=True)
