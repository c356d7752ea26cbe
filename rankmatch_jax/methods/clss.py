"""CLSS: contrastive learning with spectral seriation.

Reference: Dai et al., "Semi-supervised contrastive learning for deep regression with ordinal
rankings from spectral seriation", NeurIPS 2023.
"""

import jax
import jax.numpy as jnp
from flax import struct

from rankmatch_jax import seriation
from rankmatch_jax.losses import normalize, ordinal_entropy, squared_error
from rankmatch_jax.methods.interface import Objective, Plan, Step, Term, View, static


@struct.dataclass
class CLSS:
    """`L = MSE(y, f) + w_SC L_SC + w_UC L_UC + w_UR L_UR`.

    `L_SC` is the ordinal entropy of the labeled features. Spectral seriation of the unlabeled
    features' cosine similarities gives pseudo-label ranks, with a stop-gradient. `L_UC` and `L_UR`
    are the `rank_loss` of the feature similarities and of the predictions against those ranks.

    Attributes:
      contrast_weight: `w_SC`.
      feature_rank_weight: `w_UC`.
      prediction_rank_weight: `w_UR`.
      contrast_rows: The maximum number of randomly selected labeled samples in `L_SC`.
    """

    tasks = ("regression",)

    contrast_weight: float = 1.0
    feature_rank_weight: float = 0.05
    prediction_rank_weight: float = 0.01
    contrast_rows: int = static(256)

    def plan(self) -> Plan:
        return Plan({"labeled": View("labeled"), "unlabeled": View("unlabeled")})

    def objective(self, step: Step) -> Objective:
        labeled, unlabeled = step.outputs["labeled"], step.outputs["unlabeled"]
        indices = jnp.arange(len(step.targets))
        if len(indices) > self.contrast_rows:
            uniforms = jax.random.uniform(step.key, indices.shape)
            _, indices = jax.lax.top_k(uniforms, self.contrast_rows)
        contrast = ordinal_entropy(labeled.features[indices], step.targets[indices])

        features, predictions = normalize(unlabeled.features), unlabeled.values
        feature_similarity = jnp.dot(features, features.T, precision="highest")
        prediction_similarity = -jnp.abs(predictions[:, None] - predictions[None]).sum(-1)
        fiedler_vector, gap = seriation.fiedler(feature_similarity)
        ranks = seriation.positions(fiedler_vector)
        feature_loss = seriation.rank_loss(feature_similarity, ranks)
        prediction_loss = seriation.rank_loss(prediction_similarity, ranks)
        terms = {
            "supervised": Term(squared_error(step.targets, labeled.values)),
            "contrast": Term(contrast, self.contrast_weight),
            "feature_rank": Term(feature_loss, self.feature_rank_weight, unlabeled=True),
            "prediction_rank": Term(prediction_loss, self.prediction_rank_weight, unlabeled=True),
        }
        correlation = jnp.abs(seriation.rank_correlation(fiedler_vector, predictions[:, 0]))
        return Objective(terms, {"eigenvalue_gap": gap, "rank_correlation": correlation})
