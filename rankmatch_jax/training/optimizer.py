"""The optimizer, its learning rate schedules, and the exponential moving average (EMA)."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from rankmatch_jax.methods.interface import static
from rankmatch_jax.networks.registry import Variables
from rankmatch_jax.training.config import TrainConfig
from rankmatch_jax.training.parameter_labels import ParameterLabel
from rankmatch_jax.utils import plugins
from rankmatch_jax.utils.errors import UserError

TRAPEZOID_DECAY_START = 0.6

_NamedTransformation = tuple[str, optax.GradientTransformation]


@struct.dataclass
class OptimizerHyperparameters:
    """The values of these keys under `train`. All but the `static` ones are traced.

    `l2` includes `train.prior`. `clip_norm` and `layer_decay` are None if they are disabled.
    """

    learning_rate: Any
    head_multiplier: Any
    weight_decay: Any
    l2: Any
    sparsity: Any
    ema: Any
    warmup_fraction: Any = 0.0
    momentum: Any = 0.9
    clip_norm: Any = None
    layer_decay: Any = None
    optimizer: str = static("adamw")
    nesterov: bool = static(True)
    accumulate: int = static(1)


def _validate_plugin(name: str) -> None:
    """Imports the function that `train.optimizer=name` refers to, and traces one update with it."""
    expected = (
        "Expected adamw, sgd, or module:Name of a function that takes learning_rate and returns an"
        " optax.GradientTransformation, such as optax:lion."
    )
    if not plugins.is_plugin(name):
        raise UserError(f"train.optimizer={name} is unknown. {expected}")
    factory = plugins.load_plugin(name)

    def run_update(learning_rate: Array, params: Variables) -> Any:
        optimizer = factory(learning_rate=learning_rate)
        return optimizer.update(params, optimizer.init(params), params)

    try:
        jax.eval_shape(run_update, 0.1, {"kernel": jax.ShapeDtypeStruct((2, 2), jnp.float32)})
    except (TypeError, AttributeError) as error:
        raise UserError(f"train.optimizer={name} is invalid: {error}. {expected}") from error


def validate_optimizer_config(config: TrainConfig) -> None:
    """Raises `UserError` if `config` names an invalid optimizer, or would make no update."""
    if config.optimizer not in ("adamw", "sgd"):
        _validate_plugin(config.optimizer)
    if config.accumulate > config.steps:
        raise UserError(
            f"train.accumulate={config.accumulate} allows no update. Expected at most"
            f" train.steps={config.steps}."
        )


def make_hyperparameters(config: TrainConfig, labeled_count: int) -> OptimizerHyperparameters:
    """Returns the optimizer's hyperparameters for a run with `labeled_count` labeled samples."""
    return OptimizerHyperparameters(
        learning_rate=config.learning_rate,
        head_multiplier=config.head_multiplier,
        weight_decay=config.weight_decay,
        l2=config.l2 + config.prior / labeled_count,
        sparsity=config.sparsity,
        ema=config.ema,
        warmup_fraction=config.warmup_fraction,
        momentum=config.momentum,
        clip_norm=config.clip_norm or None,
        layer_decay=None if config.layer_decay == 1 else config.layer_decay,
        optimizer=config.optimizer,
        nesterov=config.nesterov,
        accumulate=config.accumulate,
    )


def compute_lr_scale(
    schedule: str, progress: Array, second_cycle_start: Any = 0.0, warmup_fraction: Any = 0.0
) -> Array:
    """Evaluates a learning rate schedule.

    As `t` runs from 0 to 1 after the warmup, `cosine` is `(1 + cos(pi t)) / 2` (Loshchilov and
    Hutter, 2017), and `partial_cosine` is `cos(7 pi t / 16)` (Sohn et al., 2020). `trapezoid` is 1
    until `progress` is `TRAPEZOID_DECAY_START`, and then falls linearly to 0.

    Args:
      schedule: The value of `train.schedule`.
      progress: The fraction of the steps that are complete, in [0, 1].
      second_cycle_start: The value of `progress` at which `two_cycles` restarts.
      warmup_fraction: Up to this value of `progress`, a linear ramp multiplies the schedule.

    Returns:
      The learning rate as a fraction of its peak.
    """
    ramp = jnp.where(progress < warmup_fraction, progress / jnp.maximum(warmup_fraction, 1e-9), 1)
    return ramp * _evaluate_schedule(schedule, progress, second_cycle_start, warmup_fraction)


def _evaluate_schedule(
    schedule: str, progress: Array, second_cycle_start: Any, decay_start: Any
) -> Array:
    angle = jnp.pi * jnp.maximum(progress - decay_start, 0) / jnp.maximum(1 - decay_start, 1e-9)
    if schedule == "cosine":
        return (1 + jnp.cos(angle)) / 2
    if schedule == "partial_cosine":
        return jnp.cos(7 / 16 * angle)
    if schedule == "trapezoid":
        return jnp.minimum((1 - progress) / (1 - TRAPEZOID_DECAY_START), 1)
    if schedule == "constant":
        return jnp.ones(())
    if schedule == "thirds":
        return 0.1 ** jnp.floor(3 * progress + 1e-6)
    if schedule == "two_cycles":
        first_progress = progress / jnp.maximum(second_cycle_start, 1e-9)
        second_progress = (progress - second_cycle_start) / jnp.maximum(
            1 - second_cycle_start, 1e-9
        )
        progress = jnp.where(second_progress < 0, first_progress, second_progress)
    resolution = 1_000_000
    return optax.cosine_onecycle_schedule(resolution, 1.0)(progress * resolution)


def _make_group_lasso(threshold: Array) -> optax.GradientTransformation:
    """Returns the proximal step `w * max(1 - threshold / |w|, 0)` on each updated kernel row."""

    def shrink_rows(update: Any, kernel: Any) -> Array:
        norms = jnp.linalg.norm(kernel + update, axis=-1, keepdims=True)
        return update - (kernel + update) * jnp.minimum(threshold / jnp.maximum(norms, 1e-12), 1)

    return optax.stateless_with_tree_map(shrink_rows)


def _make_layer_decay(
    decay: Any, labels: Mapping[str, ParameterLabel]
) -> optax.GradientTransformation:
    """Scales the update of the `n`-th layer from the top by `decay**n` (Bao et al., BEiT, 2022)."""
    indices = {path: x.layer_index for path, x in labels.items() if x.layer_index is not None}
    if not indices:
        raise UserError(
            "train.layer_decay is below 1, but model.backbone has no trainable layer to apply it"
            " to. Expected modules named layer0, layer1 and so on."
        )
    layer_count = max(indices.values()) + 1

    def scale_updates(updates: Any, params: Any) -> Variables:
        return updates | {
            path: updates[path] * decay ** (layer_count - index) for path, index in indices.items()
        }

    return optax.stateless(scale_updates)


def _list_update_rule(
    hyperparameters: OptimizerHyperparameters, learning_rate: Any, decay_mask: Mapping[str, bool]
) -> tuple[list[_NamedTransformation], Any]:
    """Returns the stages of `train.optimizer`, and the factor that scales their result."""
    name, weight_decay = hyperparameters.optimizer, hyperparameters.weight_decay
    decay = ("weight_decay", optax.add_decayed_weights(weight_decay, decay_mask))
    if name == "adamw":
        return [("adam", optax.scale_by_adam()), decay], -learning_rate
    if name == "sgd":
        momentum = optax.trace(hyperparameters.momentum, hyperparameters.nesterov)
        return [decay, ("momentum", momentum)], -learning_rate
    # A plugin's updates already include the learning rate and its sign.
    plugin = plugins.load_plugin(name)(learning_rate=learning_rate)
    decay = ("weight_decay", optax.add_decayed_weights(-learning_rate * weight_decay, decay_mask))
    return [("plugin", plugin), decay], 1.0


def create_optimizer(
    hyperparameters: OptimizerHyperparameters, lr_scale: Any, labels: Mapping[str, ParameterLabel]
) -> optax.GradientTransformation:
    """Creates the optimizer with its gradient clipping, penalties and per-layer learning rates.

    Weight decay is decoupled (Loshchilov and Hutter, 2019), except that SGD adds it to the
    gradient, as PyTorch does. Checkpoints store the state of each transformation under its name in
    the chain, so adding a stateless transformation keeps them valid.

    Args:
      hyperparameters: The structure of the state depends only on the static fields.
      lr_scale: The learning rate as a fraction of `hyperparameters.learning_rate`.
      labels: The result of `label_parameters` for the parameters to optimize.

    Returns:
      The gradient transformation of one step. With `accumulate=k`, every `k`-th step updates the
      parameters with the mean of the last `k` gradients.
    """
    learning_rate = lr_scale * hyperparameters.learning_rate
    decay_mask = {path: label.has_weight_decay for path, label in labels.items()}
    head_mask = {path: label.is_head for path, label in labels.items()}
    lasso_mask = {path: label.has_group_lasso for path, label in labels.items()}
    group_lasso = _make_group_lasso(learning_rate * hyperparameters.sparsity)
    update_rule, update_scale = _list_update_rule(hyperparameters, learning_rate, decay_mask)
    stages = [
        ("l2", optax.add_decayed_weights(hyperparameters.l2, decay_mask)),
        *update_rule,
        ("head_multiplier", optax.masked(optax.scale(hyperparameters.head_multiplier), head_mask)),
        ("learning_rate", optax.scale(update_scale)),
        ("group_lasso", optax.masked(group_lasso, lasso_mask)),
    ]
    if hyperparameters.clip_norm is not None:
        stages.insert(0, ("clip_norm", optax.clip_by_global_norm(hyperparameters.clip_norm)))
    if hyperparameters.layer_decay is not None:
        stages.append(("layer_decay", _make_layer_decay(hyperparameters.layer_decay, labels)))
    optimizer = optax.named_chain(*stages)
    if hyperparameters.accumulate == 1:
        return optimizer
    return optax.MultiSteps(optimizer, hyperparameters.accumulate).gradient_transformation()


def update_ema(
    decay: Any, step: Array, ema: Variables, variables: Variables, accumulate: int = 1
) -> Variables:
    """Computes `d * ema + (1 - d) * variables`, with `d = min(decay, (1 + step) / (10 + step))`.

    Args:
      decay: The decay after the warmup, which reduces the weight of the initial variables.
      step: The number of completed steps.
      ema: The current average.
      variables: The variables after this step.
      accumulate: The number of steps per optimizer update. `d` is the decay over one update.

    Returns:
      The updated average.
    """
    update_count = step // accumulate
    decay = jnp.minimum(decay, (1 + update_count) / (10 + update_count))
    if accumulate > 1:
        decay **= 1 / accumulate
    return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, ema, variables)
