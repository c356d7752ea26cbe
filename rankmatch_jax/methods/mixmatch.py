"""MixMatch. On label distributions it is MixMatch-LDL, which does not sharpen pseudo-labels.

Reference: Berthelot et al., "MixMatch: a holistic approach to semi-supervised learning",
NeurIPS 2019.
"""

import jax.numpy as jnp
from flax import struct

from rankmatch_jax.losses import squared_error
from rankmatch_jax.methods.interface import (
    ALL_TASKS,
    Objective,
    Plan,
    Step,
    Term,
    View,
    linear_rampup,
)
from rankmatch_jax.methods.pseudo_labels import sharpen_predictions


@struct.dataclass
class MixMatch:
    """`L = KL(d' || h(x')) + weight rampup MSE(p', h(u'))`.

    The pseudo-label `p` is the mean prediction on two weak views, with a stop-gradient. A prime
    denotes mixup across the concatenated labeled batch `(x, d)` and unlabeled batch `(u, p)`.

    Attributes:
      weight: The final weight of the consistency term.
      alpha: The parameter of mixup's `Beta(alpha, alpha)` distribution.
      ramp_until: The fraction of training over which `rampup` rises linearly from 0 to 1.
      temperature: The temperature that sharpens `p`, for classes and tags only.
    """

    tasks = ALL_TASKS

    weight: float = 10.0
    alpha: float = 0.75
    ramp_until: float = 0.4
    temperature: float = 0.5

    def plan(self) -> Plan:
        views = {
            "labeled": View("labeled"),
            "unlabeled": View("unlabeled"),
            "weak": View("unlabeled", copies=2, network="fixed"),
        }
        return Plan(views, mixup=self.alpha)

    def objective(self, step: Step) -> Objective:
        labeled, unlabeled, weak = (
            step.outputs[v].values for v in ("labeled", "unlabeled", "weak")
        )
        guesses = sharpen_predictions(step.task, step.task.link(weak).mean(0), self.temperature)
        mixed = step.mix(jnp.concatenate([step.targets, guesses]))
        targets, pseudo_labels = jnp.split(mixed, [len(labeled)])
        weight = self.weight * linear_rampup(step.progress, self.ramp_until)
        consistency = squared_error(pseudo_labels, step.task.link(unlabeled))
        terms = {
            "supervised": Term(step.task.loss(targets, labeled)),
            "consistency": Term(consistency, weight, unlabeled=True),
        }
        return Objective(terms)
