"""GCT-LDL: guided collaborative training reduced to its cross-network consistency term.

Reference: Ke et al., "Guided collaborative training for pixel-wise semi-supervised learning",
ECCV 2020.
"""

from flax import struct
from jax.lax import stop_gradient

from rankmatch_jax.methods.interface import (
    ALL_TASKS,
    Objective,
    Plan,
    Step,
    Term,
    View,
    linear_rampup,
)


@struct.dataclass
class GCT:
    """`L = sum_k KL(d || h_k) + weight rampup (KL(sg(h_2) || h_1) + KL(sg(h_1) || h_2))`.

    Two networks see independently augmented views. Each predicts the other's pseudo-labels, with a
    stop-gradient.

    Attributes:
      weight: The final weight of the agreement term.
      ramp_until: The fraction of training over which `rampup` rises linearly from 0 to 1.
    """

    tasks = ALL_TASKS

    weight: float = 1.0
    ramp_until: float = 0.4

    def plan(self) -> Plan:
        views = {"labeled": View("labeled"), "unlabeled": View("unlabeled")}
        return Plan(views, networks=2, own_views=True)

    def objective(self, step: Step) -> Objective:
        labeled = step.outputs["labeled"].values
        unlabeled = step.outputs["unlabeled"].values
        pseudo_labels = stop_gradient(step.task.link(unlabeled[::-1]))
        weight = self.weight * linear_rampup(step.progress, self.ramp_until)
        disagreement = step.task.loss(pseudo_labels, unlabeled).sum(0)
        terms = {
            "supervised": Term(step.task.loss(step.targets, labeled).sum(0)),
            "agreement": Term(disagreement, weight, unlabeled=True),
        }
        return Objective(terms)
