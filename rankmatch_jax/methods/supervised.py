"""The supervised baseline, which uses only labeled samples."""

from flax import struct

from rankmatch_jax.methods.interface import ALL_TASKS, Objective, Plan, Step, Term, View
from rankmatch_jax.methods.rankmatch import compute_labeled_prr


@struct.dataclass
class Supervised:
    """`L = task.loss + prr_weight PRR_l`. The PRR term does not apply to regression.

    Attributes:
      prr_weight: The weight of `losses.prr_labeled`, for the ablation in the RankMatch paper.
      threshold: The gap between two classes above which the PRR loss counts the pair.
    """

    tasks = ALL_TASKS

    prr_weight: float = 0.0
    threshold: float = 0.2

    def plan(self) -> Plan:
        return Plan({"labeled": View("labeled")})

    def objective(self, step: Step) -> Objective:
        values = step.outputs["labeled"].values
        terms = {"supervised": Term(step.task.loss(step.targets, values))}
        if not step.task.is_regression:
            ranking = compute_labeled_prr(step, self.threshold)
            terms["prr_labeled"] = Term(ranking, self.prr_weight)
        return Objective(terms)
