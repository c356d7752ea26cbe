"""Semi-supervised training methods, one per module.

In their formulas, `d` is a label distribution, `y` a regression target, `h` a predicted
distribution, `f` a predicted value, and `sg` the stop-gradient operator. Where a method
supports further tasks, `Task.loss` replaces KL or MSE, and `Task.link` gives `h` or `f`.
"""

from rankmatch_jax.methods.clss import CLSS
from rankmatch_jax.methods.cps import CPS
from rankmatch_jax.methods.fixmatch import FixMatch
from rankmatch_jax.methods.gct import GCT
from rankmatch_jax.methods.interface import (
    ALL_TASKS,
    Method,
    Objective,
    Plan,
    Step,
    Term,
    View,
    static,
)
from rankmatch_jax.methods.mean_teacher import MeanTeacher
from rankmatch_jax.methods.mixmatch import MixMatch
from rankmatch_jax.methods.rankmatch import RankMatch
from rankmatch_jax.methods.rankup import RankUp
from rankmatch_jax.methods.supervised import Supervised
from rankmatch_jax.methods.ucvme import UCVME

__all__ = ["ALL_TASKS", "METHODS", "Method", "Objective", "Plan", "Step", "Term", "View", "static"]

METHODS: dict[str, type] = {
    "supervised": Supervised,
    "rankmatch": RankMatch,
    "fixmatch": FixMatch,
    "mixmatch": MixMatch,
    "gct": GCT,
    "clss": CLSS,
    "mean_teacher": MeanTeacher,
    "cps": CPS,
    "ucvme": UCVME,
    "rankup": RankUp,
}
