"""The interface between a method and the train step.

A method is a `flax.struct.dataclass` of hyperparameters with `plan` and `objective`. Float fields
are traced, so changing them does not trigger recompilation. Declare other fields with `static`.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import jax.numpy as jnp
from flax import struct
from jax import Array

from rankmatch_jax.tasks import TASKS, Task

ALL_TASKS = tuple(TASKS)


def static(default: Any) -> Any:
    """Declares a field that changes the compiled program, such as a count or a flag."""
    return struct.field(pytree_node=False, default=default)


class View(NamedTuple):
    """The spec of one augmented view of a batch and its forward pass.

    Attributes:
      source: The batch to augment.
      augment: The augmentation strength.
      copies: If set, the number of independently augmented copies, stacked on a leading axis.
      network: "student" is the trained network, "fixed" is the same network with a stop-gradient,
        and "average" is its exponential moving average (EMA). These three use batch statistics in
        BatchNorm. "inference" is the EMA with running statistics, as used for prediction.
    """

    source: Literal["labeled", "unlabeled"]
    augment: Literal["weak", "strong"] = "weak"
    copies: int | None = None
    network: Literal["student", "fixed", "average", "inference"] = "student"


class Plan(NamedTuple):
    """The spec of the forward passes that a method needs.

    Attributes:
      views: The views, by their key in `Step.outputs`.
      networks: The number of networks. If it is above 1, outputs have a leading network axis, and
        the prediction is the mean over the networks.
      own_views: Whether each network gets an independent random augmentation.
      outputs: The number of head outputs per target. The first is the prediction.
      dropout: The Monte Carlo dropout rate. If it is positive, inference averages several passes.
      mixup: If set, the student's inputs are mixed with weights from `Beta(mixup, mixup)`.
      ema: If set, the EMA decay, which overrides `train.ema`.
      unit_targets: Whether regression targets are scaled to [0, 1] instead of standardized.
      state: If set, maps the labeled targets and the unlabeled row count to the initial state.
      one_view: Whether all views of a batch share one weak augmentation, so only dropout varies.
    """

    views: Mapping[str, View]
    networks: int = 1
    own_views: bool = False
    outputs: int = 1
    dropout: float = 0.0
    mixup: float | None = None
    ema: float | None = None
    unit_targets: bool = False
    state: Callable[[Array, int], Any] | None = None
    one_view: bool = False


class Output(NamedTuple):
    """The network's outputs on one view. The leading axes are the networks and copies, if any.

    Attributes:
      values: Logits or scaled regression targets, `[..., batch, targets]`.
      extra: The other head outputs, `[..., batch, (Plan.outputs - 1) * targets]`.
      features: The input of the linear head, `[..., batch, feature_dim]`.
    """

    values: Array
    extra: Array
    features: Array


class Step(NamedTuple):
    """The inputs of a method's loss at one training step.

    Attributes:
      outputs: The network's outputs, by view name.
      key: A PRNG key for the method.
      targets: The targets of the labeled batch, `[batch, targets]`.
      task: Provides `loss` and `link` to methods that support several tasks.
      number: The number of completed steps.
      progress: The completed fraction of training, from 0 to 1.
      rows: The index of each unlabeled sample in the unlabeled set, `[unlabeled_batch]`.
      state: The `Objective.state` of the previous step.
      mix: Under `Plan.mixup`, mixes rows like the student's concatenated inputs.
      guesses: The teacher's predictions, `[unlabeled_batch, targets]`, if the run has a teacher.
      is_known: False where a target is missing, `[batch, targets]`. There `targets` holds the
        student's prediction, so that `task.loss` has no gradient.
    """

    outputs: Mapping[str, Output]
    key: Array
    targets: Array
    task: Task
    number: Array
    progress: Array
    rows: Array
    state: Any
    mix: Callable[[Array], Array]
    guesses: Any = None
    is_known: Any = True


class Term(NamedTuple):
    """A loss term, `weight * mean(value)`. `unlabeled` terms are 0 in the supervised phase."""

    value: Array
    weight: float | Array = 1.0
    unlabeled: bool = False


class Objective(NamedTuple):
    """The loss terms by name, additional scalars to log, and the method's next state."""

    terms: Mapping[str, Term]
    logs: Mapping[str, Array] = {}
    state: Any = None


class Method(Protocol):
    """A training method. `tasks` lists the values of `data.task` that it supports.

    "distribution" implies "classification". A method that uses only `Step.task.loss` and
    `Step.task.link` on the outputs can list `ALL_TASKS`.
    """

    tasks: ClassVar[tuple[str, ...]]

    def plan(self) -> Plan:
        """Returns the spec of the forward passes."""

    def objective(self, step: Step) -> Objective:
        """Computes the loss terms from the outputs of those passes."""


def has_unlabeled_view(method: Method) -> bool:
    """Returns whether the plan of `method` reads the unlabeled batch."""
    return any(view.source == "unlabeled" for view in method.plan().views.values())


def linear_rampup(progress: Array, until: float | Array) -> Array:
    """Returns `min(progress / until, 1)`."""
    return jnp.minimum(progress / jnp.maximum(until, 1e-9), 1)
