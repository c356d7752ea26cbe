"""Adds knowledge distillation from a fixed teacher to any method."""

import jax.numpy as jnp
from flax import struct

from rankmatch_jax.methods.interface import ALL_TASKS, Method, Objective, Plan, Step, Term


@struct.dataclass
class DistillationMethod:
    """`L = L_method + weight mean_v task.loss(teacher_predictions, student(v))`.

    `v` ranges over the student's unlabeled views. Under mixup, the teacher's predictions are mixed
    like the inputs.

    Reference: Hinton et al., "Distilling the knowledge in a neural network", 2015.

    Attributes:
      method: The method that defines the views and `L_method`.
      weight: The distillation weight.
    """

    tasks = ALL_TASKS

    method: Method
    weight: float

    def plan(self) -> Plan:
        return self.method.plan()

    def objective(self, step: Step) -> Objective:
        objective = self.method.objective(step)
        mixed_targets = step.mix(jnp.concatenate([step.targets, step.guesses]))
        losses = [
            step.task.loss(mixed_targets[len(step.targets) :], step.outputs[name].values).mean()
            for name, view in self.plan().views.items()
            if (view.source, view.network) == ("unlabeled", "student")
        ]
        teacher_term = Term(jnp.array(losses or 0.0), self.weight, unlabeled=True)
        return objective._replace(terms={**objective.terms, "teacher": teacher_term})
