"""The train state, and its conversion to and from the arrays of a checkpoint."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from rankmatch_jax.networks.head import BackboneWithHead
from rankmatch_jax.networks.registry import Variables
from rankmatch_jax.training.optimizer import OptimizerHyperparameters, create_optimizer
from rankmatch_jax.training.parameter_labels import label_parameters

_format_path = functools.partial(jax.tree_util.keystr, simple=True, separator="/")


class TrainState(NamedTuple):
    """Everything that a train step updates.

    Attributes:
      step: The number of completed steps.
      variables: The parameters and batch statistics, without those of frozen layers.
      ema_variables: The exponential moving average (EMA) of `variables`.
      opt_state: The state of the optax transformation.
      method_state: The pytree that `Plan.state` creates, or None.
    """

    step: Any
    variables: Variables
    ema_variables: Variables
    opt_state: Any
    method_state: Any


def select_params(variables: Variables) -> Variables:
    """Returns the variables of the `params` collection, which receive gradients."""
    return {path: value for path, value in variables.items() if path.split("/")[1] == "params"}


@functools.partial(jax.jit, static_argnums=0)
def _init_opt_state(
    network: BackboneWithHead, hyperparameters: OptimizerHyperparameters, params: Variables
) -> Any:
    return create_optimizer(hyperparameters, 1, label_parameters(network, params)).init(params)


def create_train_state(
    network: BackboneWithHead,
    hyperparameters: OptimizerHyperparameters,
    variables: Variables,
    method_state: Any,
) -> TrainState:
    """Creates the state of step 0.

    Args:
      network: The architecture that `variables` belong to.
      hyperparameters: Those of the optimizer.
      variables: The initial trainable variables, which also initialize the EMA.
      method_state: The initial state of the method, or None.

    Returns:
      The train state, as host arrays.
    """
    state = TrainState(
        step=np.int32(0),
        variables=variables,
        ema_variables=variables,
        opt_state=_init_opt_state(network, hyperparameters, select_params(variables)),
        method_state=method_state,
    )
    return jax.device_get(state)


def flatten_train_state(state: TrainState) -> dict[str, np.ndarray]:
    """Returns the leaves of `state` by key path, such as `opt_state/adam/count`.

    The step and the EMA are omitted, because a checkpoint stores them as its step and its model.
    """
    method_leaves = jax.tree.leaves(state.method_state)
    tree = state._replace(step=None, ema_variables={}, method_state=method_leaves)
    return {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def restore_train_state(
    template: TrainState, step: int, arrays: Mapping[str, np.ndarray]
) -> TrainState:
    """Inverts `flatten_train_state`.

    Args:
      template: Provides the tree structure and the EMA. Its method state is also used if the saved
        one has other shapes, as it does when the unlabeled set changes between two phases.
      step: The step of the checkpoint.
      arrays: The result of `flatten_train_state`.

    Returns:
      The train state at `step`.
    """
    state = template._replace(step=None, ema_variables={}, method_state=None)
    state = jax.tree.map_with_path(lambda path, _: arrays[_format_path(path)], state)
    leaves, structure = jax.tree.flatten(template.method_state)
    saved_leaves = [arrays.get(f"method_state/{index}", x) for index, x in enumerate(leaves)]
    if list(map(np.shape, saved_leaves)) == list(map(np.shape, leaves)):
        leaves = saved_leaves
    return state._replace(
        step=np.int32(step),
        ema_variables=template.ema_variables,
        method_state=jax.tree.unflatten(structure, leaves),
    )
