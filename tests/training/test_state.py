import jax
import numpy as np
import optax
import pytest

from rankmatch_jax.training.state import (
    TrainState,
    flatten_train_state,
    restore_train_state,
)

VARIABLES = {"head/params/linear/kernel": np.ones((3, 2), np.float32)}


def make_state(optimizer, method_state):
    return TrainState(np.int32(0), VARIABLES, VARIABLES, optimizer.init(VARIABLES), method_state)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.sgd(0.1, momentum=0.9),
        optax.adafactor(0.1),
        optax.MultiSteps(optax.chain(optax.adam(0.1), optax.ema(0.9)), 2),
    ],
)
def test_restore_train_state_for_any_optimizer_recovers_every_leaf(optimizer):
    template = make_state(optimizer, {"bank": np.zeros(4)})
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: rng.integers(1, 99, x.shape).astype(x.dtype), template)
    state = state._replace(ema_variables=VARIABLES)
    restored = restore_train_state(template, state.step, flatten_train_state(state))
    jax.tree.map(np.testing.assert_array_equal, restored, state)


def test_restore_train_state_with_resized_method_state_reinitializes_it():
    saved = make_state(optax.sgd(0.1), np.ones(4))
    template = saved._replace(method_state=np.zeros(5))
    restored = restore_train_state(template, 3, flatten_train_state(saved))
    np.testing.assert_array_equal(restored.method_state, np.zeros(5))
