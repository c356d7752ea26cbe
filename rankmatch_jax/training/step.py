"""The train step: augmentation, forward passes, the method's loss, the update and the EMA."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding

from rankmatch_jax.data.decoding.input_spec import InputSpec
from rankmatch_jax.methods.interface import Method, Output, Plan, Step
from rankmatch_jax.networks.head import BackboneWithHead
from rankmatch_jax.networks.registry import Variables
from rankmatch_jax.tasks import Task
from rankmatch_jax.training.config import AugmentConfig
from rankmatch_jax.training.optimizer import (
    OptimizerHyperparameters,
    compute_lr_scale,
    create_optimizer,
    update_ema,
)
from rankmatch_jax.training.parameter_labels import label_parameters
from rankmatch_jax.training.sampler import Batch
from rankmatch_jax.training.state import TrainState, select_params
from rankmatch_jax.training.views import augment_batch, make_views, split_outputs


@dataclasses.dataclass(frozen=True)
class StaticStepConfig:
    """The static arguments of the step. `sharding` partitions a batch; None replicates it."""

    network: BackboneWithHead
    task: Task
    input_spec: InputSpec
    augment_config: AugmentConfig
    schedule: str
    sharding: NamedSharding | None = None


class StepInputs(NamedTuple):
    """The constants of a run. They are traced, so other values reuse the compiled step."""

    seed: Any
    total_steps: Any
    unlabeled_start_step: Any
    method: Method
    hyperparameters: OptimizerHyperparameters
    frozen_variables: Variables


def _make_mixup_fn(alpha: Any, key: Array) -> Callable[[Array], Array]:
    """Returns mixup along the first axis. Every call uses the same permutation and weights."""

    def apply_mixup(x: Array) -> Array:
        permutation_key, weight_key = jax.random.split(key)
        weights = jax.random.beta(weight_key, alpha, alpha, (len(x),) + (1,) * (x.ndim - 1))
        weights = jnp.maximum(weights, 1 - weights)
        return weights * x + (1 - weights) * x[jax.random.permutation(permutation_key, len(x))]

    return apply_mixup if alpha is not None else lambda x: x


def _run_forward_pass(
    config: StaticStepConfig,
    plan: Plan,
    sources: dict[str, Any],
    frozen_variables: Variables,
    network_name: str,
    variables: Variables,
    key: Array,
    mixup_fn: Callable[[Array], Array] = lambda x: x,
) -> tuple[dict[str, Output], Variables]:
    """Returns the outputs of the views whose `network` is `network_name`, and batch statistics."""
    views = {name: view for name, view in plan.views.items() if view.network == network_name}
    if not views:
        return {}, {}

    def make_inputs(key: Array) -> Any:
        x = make_views(config.augment_config, config.input_spec, views, key, sources)
        x = jax.tree.map(lambda array: mixup_fn(array.astype(jnp.float32)), x)
        return jax.lax.with_sharding_constraint(x, config.sharding) if config.sharding else x

    view_key, dropout_key = jax.random.split(key)
    has_member_axis = plan.own_views and plan.networks > 1
    if has_member_axis:
        x = jax.vmap(make_inputs)(jax.random.split(view_key, plan.networks))
    else:
        x = make_inputs(view_key)
    train = network_name != "inference"
    output, batch_stats = config.network.apply(
        variables, frozen_variables, x, dropout_key, train, has_member_axis
    )
    return split_outputs(views, sources, output), batch_stats


def _impute_missing_targets(
    task: Task, targets: Array, plan: Plan, outputs: dict[str, Output]
) -> Array:
    """Replaces each NaN target by the student's prediction, so that its gradient is zero."""
    for name, output in outputs.items():
        if plan.views[name].source == "labeled":
            predictions = task.link(output.values).reshape(-1, *targets.shape).mean(0)
            return jnp.where(jnp.isnan(targets), jax.lax.stop_gradient(predictions), targets)
    return targets


def train_step(
    config: StaticStepConfig, inputs: StepInputs, state: TrainState, batch: Batch
) -> tuple[TrainState, dict[str, Array]]:
    """Runs one optimizer step on the objective of `inputs.method`.

    Args:
      config: The static arguments.
      inputs: The constants of the run.
      state: The state before the step.
      batch: Inputs, `[batch, *input_shape]`, and scaled targets, `[batch, targets]`.

    Returns:
      The next state, and scalar logs: `loss`, `loss/<term>`, `learning_rate` and the method's own.
    """
    plan, progress = inputs.method.plan(), state.step / inputs.total_steps
    # The offset separates these keys from those of the initial variables.
    root_key = jax.random.fold_in(jax.random.key(inputs.seed), 2**16)
    step_keys = jax.random.split(jax.random.fold_in(root_key, state.step), 5)
    input_key, fixed_key, ema_key, student_key, method_key = step_keys
    sources = {"labeled": batch.labeled}
    if batch.unlabeled is not None:
        sources["unlabeled"] = batch.unlabeled
    if plan.one_view:
        for index, (name, x) in enumerate(sources.items()):
            key = jax.random.fold_in(input_key, index)
            sources[name] = augment_batch(config.augment_config, config.input_spec, "weak", key, x)
        config = dataclasses.replace(config, augment_config=AugmentConfig(enabled=False))
    uses_unlabeled = state.step >= inputs.unlabeled_start_step
    mixup_fn = _make_mixup_fn(plan.mixup, input_key)

    # These passes are outside the loss, so they have no gradient and store no activations.
    forward = functools.partial(_run_forward_pass, config, plan, sources, inputs.frozen_variables)
    constant_outputs, _ = forward("fixed", state.variables, fixed_key)
    constant_outputs |= forward("average", state.ema_variables, ema_key)[0]
    constant_outputs |= forward("inference", state.ema_variables, ema_key)[0]

    def compute_loss(params: Variables) -> tuple[Array, Any]:
        outputs, batch_stats = forward("student", state.variables | params, student_key, mixup_fn)
        objective = inputs.method.objective(
            Step(
                outputs=outputs | constant_outputs,
                key=method_key,
                targets=_impute_missing_targets(config.task, batch.targets, plan, outputs),
                task=config.task,
                number=state.step,
                progress=progress,
                rows=batch.unlabeled_indices,
                state=state.method_state,
                mix=mixup_fn,
                guesses=batch.teacher_predictions,
                is_known=~jnp.isnan(batch.targets),
            )
        )
        loss, logs = jnp.zeros(()), dict(objective.logs)
        for name, term in objective.terms.items():
            is_active = uses_unlabeled if term.unlabeled else True
            logs[f"loss/{name}"] = is_active * jnp.mean(term.value)
            loss += term.weight * logs[f"loss/{name}"]
        return loss, (batch_stats, objective.state, logs | {"loss": loss})

    params, opt_state = select_params(state.variables), state.opt_state
    gradients, (batch_stats, method_state, logs) = jax.grad(compute_loss, has_aux=True)(params)
    unlabeled_start = inputs.unlabeled_start_step / inputs.total_steps
    hyperparameters = inputs.hyperparameters
    lr_scale = compute_lr_scale(
        config.schedule, progress, unlabeled_start, hyperparameters.warmup_fraction
    )
    labels = label_parameters(config.network, params)
    optimizer = create_optimizer(hyperparameters, lr_scale, labels)
    if config.schedule == "two_cycles":
        is_restart = state.step == inputs.unlabeled_start_step
        opt_state = optax.tree.where(is_restart, optimizer.init(params), opt_state)
    updates, opt_state = optimizer.update(gradients, opt_state, params)
    variables = state.variables | optax.apply_updates(params, updates) | batch_stats
    ema_decay = hyperparameters.ema if plan.ema is None else plan.ema
    next_state = TrainState(
        step=state.step + 1,
        variables=variables,
        ema_variables=update_ema(
            ema_decay, state.step, state.ema_variables, variables, hyperparameters.accumulate
        ),
        opt_state=opt_state,
        method_state=optax.tree.where(uses_unlabeled, method_state, state.method_state),
    )
    return next_state, logs | {"learning_rate": lr_scale * hyperparameters.learning_rate}
