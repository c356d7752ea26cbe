import logging
import sys

import jax
import numpy as np
import optax
import pytest

from rankmatch_jax.models.featurizers import ImageResizer
from rankmatch_jax.storage.checkpoints import CheckpointStore
from rankmatch_jax.training.recorder import Checkpoint
from rankmatch_jax.training.state import (
    TrainState,
    flatten_train_state,
    restore_train_state,
)
from rankmatch_jax.utils.errors import UserError


@pytest.fixture
def store(tmp_path):
    return CheckpointStore(tmp_path / "run [1]")


def make_checkpoint(step, value=0, state=None):
    """Any serializable object can stand for the model."""
    model = ImageResizer(size=value, decode_size=value)
    return Checkpoint(step=step, model=model, state=state or {"a/b": np.full(3, value)})


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_save_beyond_max_to_keep_deletes_oldest_steps(store):
    for step in (5, 10, 100):
        store.save(make_checkpoint(step), max_to_keep=2)
    assert list_names(store.directory) == ["10", "100"]
    store.clean_up(max_to_keep=1)
    assert list_names(store.directory) == ["100"] and store.restore_state(100) is None
    assert {"model.json", "model.safetensors"} <= set(list_names(store.get_path(100)))


def test_save_at_existing_step_replaces_it_and_later_steps(store):
    for step, value in ((1, 1), (2, 2), (1, 3)):
        store.save(make_checkpoint(step, value))
    assert store.list_steps() == [1] and store.load_model(1).size == 3
    np.testing.assert_equal(store.restore_state(1), {"a/b": [3, 3, 3]})


def test_save_with_failed_model_write_commits_nothing(store, monkeypatch):
    store.save(make_checkpoint(1))

    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store, "save_object", raise_disk_full)
    with pytest.raises(UserError, match="checkpoints/2: No space left"):
        store.save(make_checkpoint(2), max_to_keep=1)
    assert list_names(store.directory) == ["1"]


def test_restore_state_of_other_optax_chain_is_exact(store):
    optimizer = optax.MultiSteps(optax.chain(optax.clip(1), optax.lion(0.1)), 2)
    variables = {"head/params/kernel": np.ones((2, 3), "f4"), "head/params/empty": np.ones(0, "f4")}
    template = TrainState(
        step=np.int32(0),
        variables=variables,
        ema_variables=variables,
        opt_state=optimizer.init(variables),
        method_state=None,
    )
    rng = np.random.default_rng(0)
    opt_state = jax.tree.map(
        lambda x: rng.uniform(1, 9, x.shape).astype(x.dtype), template.opt_state
    )
    store.save(
        make_checkpoint(3, state=flatten_train_state(template._replace(opt_state=opt_state)))
    )
    restored = restore_train_state(template, 3, store.restore_state(3))
    jax.tree.map(np.testing.assert_array_equal, restored.opt_state, opt_state)


def test_save_without_state_and_load_model_do_not_import_orbax(store, monkeypatch):
    store.save(make_checkpoint(1, value=7))
    monkeypatch.delattr("rankmatch_jax.storage.orbax_manager")
    monkeypatch.delitem(sys.modules, "rankmatch_jax.storage.orbax_manager")
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    store.save(make_checkpoint(2, value=8)._replace(state=None))
    assert [store.load_model(step).size for step in store.list_steps()] == [7, 8]
    with pytest.raises(ImportError):
        store.restore_state(1)


def test_save_with_unconfigured_logging_leaves_it_unconfigured(store, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    store.save(make_checkpoint(1))
    store.restore_state(1)
    assert not logging.root.handlers and not logging.getLogger("absl").filters
    assert not capsys.readouterr().err
