"""RankMatch: semi-supervised label distribution learning with pairwise ranking losses.

Reference: Kou et al., "RankMatch: a novel approach to semi-supervised label distribution learning
leveraging inter-label correlations", 2023, arXiv 2312.06343. A revision appeared at NeurIPS 2025.
"""

from typing import Literal

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.lax import stop_gradient

from rankmatch_jax.losses import prr_labeled, prr_unlabeled
from rankmatch_jax.methods.interface import Objective, Plan, Step, Term, View, static


def _scale_prr(step: Step, loss: Array) -> Array:
    """Divides by the number of tags, because the multi-label loss is their mean."""
    return loss if step.task.is_distribution else loss / step.targets.shape[-1]


def compute_labeled_prr(step: Step, threshold: float) -> Array:
    """Returns `PRR_l` of the view "labeled", `[batch]`. Unknown tags receive no gradient."""
    predictions = step.task.link(step.outputs["labeled"].values)
    predictions = jnp.where(step.is_known, predictions, stop_gradient(predictions))
    return _scale_prr(step, prr_labeled(step.targets, predictions, threshold))


@struct.dataclass
class RankMatch:
    """`L = KL(d || h) + consistency_weight KL(p || h(strong)) + lambda (PRR_l + PRR_u)`.

    The pseudo-label `p` is the mean prediction on `K` weak views, with a stop-gradient. `PRR_l` and
    `PRR_u` are `losses.prr_labeled` and `losses.prr_unlabeled`.

    Attributes:
      prr_weight: `lambda`.
      threshold: The gap between two classes above which the PRR losses count the pair.
      consistency_weight: The weight of the consistency term.
      weak_views: `K`.
      pseudo_labels: The network that predicts `p`: the student ("fixed"), its EMA ("average"), or
        its EMA with running BatchNorm statistics ("inference").
    """

    tasks = ("distribution", "classification", "multilabel")

    prr_weight: float = 0.01
    threshold: float = 0.2
    consistency_weight: float = 1.0
    weak_views: int = static(2)
    pseudo_labels: Literal["fixed", "average", "inference"] = static("fixed")

    def plan(self) -> Plan:
        views = {
            "labeled": View("labeled"),
            "weak": View("unlabeled", copies=self.weak_views, network=self.pseudo_labels),
            "strong": View("unlabeled", "strong"),
        }
        return Plan(views)

    def objective(self, step: Step) -> Objective:
        labeled, weak, strong = (step.outputs[v].values for v in ("labeled", "weak", "strong"))
        pseudo_labels = step.task.link(weak).mean(0)
        ranking = compute_labeled_prr(step, self.threshold)
        pseudo_ranking = _scale_prr(
            step, prr_unlabeled(pseudo_labels, step.task.link(strong), self.threshold)
        )
        consistency = step.task.loss(pseudo_labels, strong)
        terms = {
            "supervised": Term(step.task.loss(step.targets, labeled)),
            "consistency": Term(consistency, self.consistency_weight, unlabeled=True),
            "prr_labeled": Term(ranking, self.prr_weight),
            "prr_unlabeled": Term(pseudo_ranking, self.prr_weight, unlabeled=True),
        }
        return Objective(terms)
