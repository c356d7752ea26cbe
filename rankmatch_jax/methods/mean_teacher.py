"""Mean Teacher.

Reference: Tarvainen and Valpola, "Mean teachers are better role models", NeurIPS 2017.
"""

from flax import struct

from rankmatch_jax.methods.interface import (
    ALL_TASKS,
    Objective,
    Plan,
    Step,
    Term,
    View,
    linear_rampup,
)
from rankmatch_jax.utils.field_types import Fraction


@struct.dataclass
class MeanTeacher:
    """`L = MSE(y, f) + weight rampup MSE(sg(f_EMA(weak')), f(weak))`.

    The teacher is the exponential moving average (EMA) of the student's weights. It predicts
    pseudo-labels, with a stop-gradient, on an independent weak view.

    Attributes:
      weight: The final weight of the consistency term.
      ramp_until: The fraction of training over which `rampup` rises linearly from 0 to 1.
      decay: The EMA decay, which overrides `train.ema`.
    """

    tasks = ALL_TASKS

    weight: float = 0.1
    ramp_until: float = 0.4
    decay: Fraction = 0.99

    def plan(self) -> Plan:
        views = {
            "labeled": View("labeled"),
            "student": View("unlabeled"),
            "teacher": View("unlabeled", network="average"),
        }
        return Plan(views, ema=self.decay)

    def objective(self, step: Step) -> Objective:
        labeled, student, teacher = (step.outputs[v] for v in ("labeled", "student", "teacher"))
        weight = self.weight * linear_rampup(step.progress, self.ramp_until)
        consistency = step.task.loss(step.task.link(teacher.values), student.values)
        terms = {
            "supervised": Term(step.task.loss(step.targets, labeled.values)),
            "consistency": Term(consistency, weight, unlabeled=True),
        }
        return Objective(terms)
