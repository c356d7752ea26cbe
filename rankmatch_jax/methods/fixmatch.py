"""FixMatch, and FixMatch-LDL, its adaptation to label distributions.

Reference: Sohn et al., "FixMatch: simplifying semi-supervised learning with consistency and
confidence", NeurIPS 2020.
"""

import jax.numpy as jnp
from flax import struct

from rankmatch_jax.losses import entropy
from rankmatch_jax.methods.interface import Objective, Plan, Step, Term, View
from rankmatch_jax.methods.pseudo_labels import harden_predictions
from rankmatch_jax.seriation import positions
from rankmatch_jax.utils.field_types import Fraction


@struct.dataclass
class FixMatch:
    """`L = KL(d || h) + weight mask KL(p || h(strong))`, with pseudo-label `p = sg(h(weak))`.

    For classes and tags, `p` is a hard label, and `mask` selects those whose probability reaches
    `confidence`. That would reject almost every label distribution, so there `p` is soft, and
    `mask` selects the pseudo-labels with the lowest entropy in each batch.

    Attributes:
      weight: The weight of the consistency term.
      keep: The fraction of the unlabeled batch that `mask` selects, for label distributions.
      confidence: The threshold of `mask`, for classes and tags.
    """

    tasks = ("distribution", "classification", "multilabel")

    weight: float = 1.0
    keep: Fraction = 0.5
    confidence: Fraction = 0.95

    def plan(self) -> Plan:
        views = {
            "labeled": View("labeled"),
            "weak": View("unlabeled", network="fixed"),
            "strong": View("unlabeled", "strong"),
        }
        return Plan(views)

    def objective(self, step: Step) -> Objective:
        labeled, weak, strong = (step.outputs[v].values for v in ("labeled", "weak", "strong"))
        task, predictions = step.task, step.task.link(weak)
        pseudo_labels = harden_predictions(task, predictions)
        if task.is_distribution:
            if task.is_categorical:
                is_confident = predictions.max(-1) >= self.confidence
            else:
                is_confident = positions(entropy(predictions)) < self.keep * len(predictions)
            consistency = is_confident * task.loss(pseudo_labels, strong)
        else:  # Each tag has its own mask. The loss ignores NaN.
            is_confident = jnp.maximum(predictions, 1 - predictions) >= self.confidence
            consistency = task.loss(jnp.where(is_confident, pseudo_labels, jnp.nan), strong)
        terms = {
            "supervised": Term(task.loss(step.targets, labeled)),
            "consistency": Term(consistency, self.weight, unlabeled=True),
        }
        return Objective(terms, logs={"kept": is_confident.mean()})
