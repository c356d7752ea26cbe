"""Scales the unlabeled loss terms of any method by `train.unlabeled_weight`."""

from flax import struct

from rankmatch_jax.methods.interface import ALL_TASKS, Method, Objective, Plan, Step


@struct.dataclass
class UnlabeledScaling:
    """Multiplies the weight of each term with `unlabeled=True`.

    With `weight=0` this is the method's control: it has the same views, networks, random draws and
    labeled terms. `weight` is traced, so a run and its control share one compiled step.
    """

    tasks = ALL_TASKS

    method: Method
    weight: float

    def plan(self) -> Plan:
        return self.method.plan()

    def objective(self, step: Step) -> Objective:
        objective = self.method.objective(step)
        terms = {
            name: term._replace(weight=self.weight * term.weight) if term.unlabeled else term
            for name, term in objective.terms.items()
        }
        return objective._replace(terms=terms)
