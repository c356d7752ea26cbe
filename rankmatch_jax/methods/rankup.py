"""RankUp: an auxiliary ranking classifier and regression distribution alignment (RDA).

Reference: Huang et al., "RankUp: boosting semi-supervised regression with an auxiliary ranking
classifier", NeurIPS 2024.
"""

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from rankmatch_jax.losses import squared_error
from rankmatch_jax.methods.interface import Objective, Plan, Step, Term, View, linear_rampup, static
from rankmatch_jax.seriation import positions
from rankmatch_jax.utils.field_types import Fraction


def _compute_pair_logits(scores: Array) -> Array:
    """Returns the logits, `[n, n, targets]`, that sample `j` has a larger target than `i`."""
    return scores[None] - scores[:, None]


def _initialize_state(targets: Array, unlabeled_count: int) -> dict[str, Array]:
    missing = jnp.full((unlabeled_count, targets.shape[1]), jnp.nan)
    return {"labels": jnp.sort(targets, axis=0), "latest": missing, "aligned": missing}


def align_predictions(predictions: Array, labels: Array, margin: float = 0) -> Array:
    """Replaces each prediction with the quantile of `labels` at the prediction's rank.

    Args:
      predictions: `[samples]`; NaN for samples without a prediction.
      labels: Labeled targets in ascending order, `[labels]`.
      margin: The number of ranks reserved at each end. Use 1 for a small sample, whose minimum and
        maximum should not map to the extreme labels.

    Returns:
      The aligned pseudo-labels, `[samples]`; NaN where `predictions` is NaN.
    """
    max_rank = jnp.maximum(jnp.sum(~jnp.isnan(predictions)) - 1 + 2 * margin, 1)
    levels = (positions(predictions) + margin) / max_rank
    quantiles = jnp.interp(levels, jnp.linspace(0, 1, len(labels)), labels)
    return jnp.where(jnp.isnan(predictions), jnp.nan, quantiles)


@struct.dataclass
class RankUp:
    """`L = MAE(y, f) + ranking_weight (L_ARC_l + L_ARC_u) + alignment_weight rampup L_RDA`.

    `L_ARC` is the cross-entropy of the order of each pair of samples. On unlabeled data, confident
    pseudo-labels from the weak view, with a stop-gradient, supervise the strong view. The ranking
    head outputs one logit, the difference of the paper's two. `L_RDA` is the MSE to pseudo-labels
    from `align_predictions`, applied to the latest prediction of each unlabeled sample.

    Attributes:
      ranking_weight: The weight of both ranking terms.
      alignment_weight: The final weight of `L_RDA`.
      confidence: The probability that a pair's pseudo-label must exceed.
      ramp_until: The fraction of training over which `rampup` rises linearly from 0 to 1.
      align_every: The number of steps between alignments.
      in_batch: Whether to align a sample that has no pseudo-label yet within its batch. A short run
        visits most samples only once.
    """

    tasks = ("regression",)

    ranking_weight: float = 0.2
    alignment_weight: float = 1.0
    confidence: Fraction = 0.95
    ramp_until: float = 0.4
    align_every: int = static(64)
    in_batch: bool = static(True)

    def plan(self) -> Plan:
        views = {
            "labeled": View("labeled"),
            "weak": View("unlabeled"),
            "strong": View("unlabeled", "strong"),
        }
        return Plan(views, outputs=2, unit_targets=True, state=_initialize_state)

    def objective(self, step: Step) -> Objective:
        labeled, weak, strong = (step.outputs[view] for view in ("labeled", "weak", "strong"))
        cross_entropy = optax.sigmoid_binary_cross_entropy
        order = (jnp.sign(_compute_pair_logits(step.targets)) + 1) / 2
        ranking = cross_entropy(_compute_pair_logits(labeled.extra), order)
        weak_logits = jax.lax.stop_gradient(_compute_pair_logits(weak.extra))
        is_confident = jax.nn.sigmoid(jnp.abs(weak_logits)) > self.confidence
        strong_logits = _compute_pair_logits(strong.extra)
        pseudo_ranking = is_confident * cross_entropy(strong_logits, weak_logits > 0)

        predictions = jax.lax.stop_gradient(weak.values)
        latest = step.state["latest"].at[step.rows].set(predictions)
        align_columns = jax.vmap(align_predictions, in_axes=(1, 1, None), out_axes=1)
        aligned = jax.lax.cond(
            step.number % self.align_every == 0,
            lambda: align_columns(latest, step.state["labels"], 0),
            lambda: step.state["aligned"],
        )
        if self.in_batch:
            predictions = align_columns(predictions, step.state["labels"], 1)
        pseudo_labels = jnp.where(jnp.isnan(aligned[step.rows]), predictions, aligned[step.rows])
        weight = self.alignment_weight * linear_rampup(step.progress, self.ramp_until)
        terms = {
            "supervised": Term(jnp.abs(labeled.values - step.targets)),
            "ranking_labeled": Term(ranking, self.ranking_weight),
            "ranking_unlabeled": Term(pseudo_ranking, self.ranking_weight, unlabeled=True),
            "alignment": Term(squared_error(pseudo_labels, weak.values), weight, unlabeled=True),
        }
        state = {**step.state, "latest": latest, "aligned": aligned}
        return Objective(terms, logs={"confident": is_confident.mean()}, state=state)
