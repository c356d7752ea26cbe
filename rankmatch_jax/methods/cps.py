"""Cross pseudo supervision (CPS).

Reference: Chen et al., "Semi-supervised semantic segmentation with cross pseudo supervision",
CVPR 2021.
"""

from flax import struct
from jax.lax import stop_gradient

from rankmatch_jax.methods.interface import ALL_TASKS, Objective, Plan, Step, Term, View
from rankmatch_jax.methods.pseudo_labels import harden_predictions


@struct.dataclass
class CPS:
    """`L = sum_k MSE(y, f_k) + weight (MSE(sg(f_2), f_1) + MSE(sg(f_1), f_2))`.

    Each of two networks predicts the other's pseudo-labels, with a stop-gradient, on the same view.
    For classes and tags they are hard labels, as in the paper.

    Attributes:
      weight: The weight of the unlabeled term.
    """

    tasks = ALL_TASKS

    weight: float = 1.0

    def plan(self) -> Plan:
        return Plan({"labeled": View("labeled"), "unlabeled": View("unlabeled")}, networks=2)

    def objective(self, step: Step) -> Objective:
        labeled = step.outputs["labeled"].values
        unlabeled = step.outputs["unlabeled"].values
        predictions = stop_gradient(step.task.link(unlabeled[::-1]))
        disagreement = step.task.loss(harden_predictions(step.task, predictions), unlabeled).sum(0)
        terms = {
            "supervised": Term(step.task.loss(step.targets, labeled).sum(0)),
            "agreement": Term(disagreement, self.weight, unlabeled=True),
        }
        return Objective(terms)
