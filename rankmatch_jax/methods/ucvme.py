"""UCVME: uncertainty-consistent variational model ensembling.

Reference: Dai et al., "Semi-supervised deep regression with uncertainty consistency and variational
model ensembling via Bayesian neural networks", AAAI 2023.
"""

from flax import struct

from rankmatch_jax.losses import gaussian_nll, squared_error
from rankmatch_jax.methods.interface import Objective, Plan, Step, Term, View, static
from rankmatch_jax.utils.field_types import Fraction


@struct.dataclass
class UCVME:
    """`L = sum_k NLL(y; f_k, mean(s)) + MSE(s_1, s_2) + weight L_u`.

    Each of two networks predicts a mean `f_k` and a log variance `s_k`. The pseudo-labels `p` and
    `q` average them over both networks and several Monte Carlo dropout passes, with a
    stop-gradient. `L_u = sum_k NLL(p; f_k, q) + MSE(q, s_k)`, with `losses.gaussian_nll` as NLL.

    Attributes:
      weight: The weight of the unlabeled terms.
      dropout: The dropout rate, in training and at inference.
      passes: The number of dropout passes per network for the pseudo-labels.
    """

    tasks = ("regression",)

    weight: float = 10.0
    dropout: Fraction = static(0.05)
    passes: int = static(5)

    def plan(self) -> Plan:
        views = {
            "labeled": View("labeled"),
            "unlabeled": View("unlabeled"),
            "ensemble": View("unlabeled", copies=self.passes, network="fixed"),
        }
        return Plan(views, networks=2, outputs=2, dropout=self.dropout, one_view=True)

    def objective(self, step: Step) -> Objective:
        means, log_variances, _ = step.outputs["labeled"]
        nll = gaussian_nll(step.targets, means, log_variances.mean(0)).sum(0)
        agreement = squared_error(log_variances[0], log_variances[1])

        means, log_variances, _ = step.outputs["unlabeled"]
        pseudo_labels = step.outputs["ensemble"].values.mean((0, 1))
        pseudo_log_variances = step.outputs["ensemble"].extra.mean((0, 1))
        pseudo_nll = gaussian_nll(pseudo_labels, means, pseudo_log_variances).sum(0)
        pseudo_agreement = squared_error(pseudo_log_variances, log_variances).sum(0)
        terms = {
            "supervised": Term(nll),
            "variance_labeled": Term(agreement),
            "consistency": Term(pseudo_nll, self.weight, unlabeled=True),
            "variance_unlabeled": Term(pseudo_agreement, self.weight, unlabeled=True),
        }
        return Objective(terms)
