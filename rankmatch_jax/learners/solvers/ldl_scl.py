"""Adam-LDL-SCL (Jia et al., 2019): a softmax model with local label correlations.

The model is `softmax(x Theta + C W)`, where a sample's code `C` has one positive entry per cluster
of distributions. A ridge regression on the features predicts the codes of new samples.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rankmatch_jax.learners.solvers.base import Solver, SolverInputs, SolverParams, minimize_adam
from rankmatch_jax.losses import kl_divergence
from rankmatch_jax.utils.arrays import softmax


@dataclasses.dataclass(frozen=True)
class LDLSCL(Solver):
    """Sample correlations, exploited locally.

    Attributes:
      clusters: The number of k-means clusters of the distributions.
      l2: The L2 penalty on `Theta` and `W`.
      correlation_weight: The weight of the code-weighted distances to the cluster centers.
      barrier: The initial weight of the barrier `sum(1 / C)`, which decays by a factor of 100.
      learning_rate: Adam's learning rate.
      steps: The number of full-batch steps.
    """

    tuned_parameter, search_grid = "steps", (10, 30, 100, 300, 1000, 3000)

    clusters: int = 5
    l2: float = 1e-3
    correlation_weight: float = 1e-3
    barrier: float = 1e-4
    learning_rate: float = 1e-3
    steps: int = 1000

    def compute_loss(
        self, features: Array, targets: Array, centers: Array, params: SolverParams, progress: Array
    ) -> Array:
        """Computes the training objective.

        Args:
          features: `[rows, feature_dim]`.
          targets: `[rows, classes]`.
          centers: `[clusters, classes]`.
          params: "theta" `[feature_dim, classes]`, "w" `[clusters, classes]` and "log_codes"
            `[rows, clusters]`.
          progress: The fraction of completed steps.

        Returns:
          The scalar loss, summed over rows.
        """
        codes = jnp.exp(params["log_codes"])
        logits = features @ params["theta"] + codes @ params["w"]
        distances = jnp.sum((jax.nn.softmax(logits)[:, None] - centers) ** 2, axis=-1)
        return (
            kl_divergence(targets, logits).sum()
            + self.l2 * (jnp.sum(params["theta"] ** 2) + jnp.sum(params["w"] ** 2))
            + self.correlation_weight * jnp.sum(codes * distances)
            + self.barrier * 0.01**progress * jnp.sum(1 / codes)
        )

    @functools.partial(jax.jit, static_argnums=0)
    def _optimize_params(
        self, features: Array, targets: Array, centers: Array, cluster_ids: Array, step_count: int
    ) -> SolverParams:
        params = {
            "theta": jnp.zeros((features.shape[1], targets.shape[1])),
            "w": jnp.zeros(centers.shape),
            "log_codes": jnp.log(0.01 + 0.99 * jax.nn.one_hot(cluster_ids, len(centers))),
        }
        loss_fn = functools.partial(self.compute_loss, features, targets, centers)
        return minimize_adam(loss_fn, params, self.learning_rate, step_count)

    def solve(self, inputs: SolverInputs) -> SolverParams:
        from sklearn.cluster import KMeans
        from sklearn.linear_model import Ridge

        features, targets = inputs.features, inputs.distributions
        cluster_count = min(self.clusters, len(np.unique(targets, axis=0)))
        kmeans = KMeans(cluster_count, random_state=inputs.seed).fit(targets)
        # `self` is a static argument, so a constant `steps` avoids a compilation per step count.
        params = dataclasses.replace(self, steps=1)._optimize_params(
            features, targets, kmeans.cluster_centers_, kmeans.labels_, self.steps
        )
        params = jax.device_get(params)
        ridge = Ridge().fit(features, np.exp(params["log_codes"]))
        # The predicted codes are linear in the features, so the logits are too.
        weights = params["theta"] + ridge.coef_.reshape(cluster_count, -1).T @ params["w"]
        return {"weights": weights, "bias": ridge.intercept_ @ params["w"]}

    def predict(self, params: SolverParams, features: Any) -> Any:
        return softmax(features @ params["weights"] + params["bias"])
