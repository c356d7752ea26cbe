"""Tests the optimizer's options against reference formulas, and that runs with them resume."""

import jax
import numpy as np
import optax
import pytest

from rankmatch_jax import load, train
from rankmatch_jax.training import loop, optimizer
from rankmatch_jax.training.config import TrainConfig
from rankmatch_jax.training.parameter_labels import ParameterLabel
from rankmatch_jax.utils.errors import UserError
from tests.helpers import make_toy_arrays, make_toy_config, make_toy_dataset

LABELS = {
    name: ParameterLabel(
        is_frozen=False,
        is_head=index is None,
        has_weight_decay=True,
        has_group_lasso=False,
        layer_index=index,
    )
    for name, index in (("layer0", 0), ("layer1", 1), ("head", None))
}
GRADIENTS = np.random.default_rng(0).normal(size=(4, 3, 2, 2)).astype(np.float32)


def run_updates(gradients, labels=LABELS, **settings):
    """Returns the `[3, 2, 2]` parameters, which start at 1, after a step for each gradient."""
    config = TrainConfig(**{"learning_rate": 0.1, "weight_decay": 0.0} | settings)
    transformation = optimizer.create_optimizer(
        optimizer.make_hyperparameters(config, 1), 1.0, labels
    )
    params = dict.fromkeys(labels, np.ones((2, 2), np.float32))
    state, update = transformation.init(params), jax.jit(transformation.update)
    for gradient in gradients:
        updates, state = update(dict(zip(labels, gradient, strict=True)), state, params)
        params = optax.apply_updates(params, updates)
    return np.stack([params[name] for name in labels])


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgd_with_weight_decay_matches_pytorch_formula(nesterov):
    expected, velocity = np.ones((3, 2, 2)), 0
    for gradient in GRADIENTS:
        gradient = gradient + 0.3 * expected
        velocity = 0.8 * velocity + gradient
        expected = expected - 0.1 * (gradient + 0.8 * velocity if nesterov else velocity)
    actual = run_updates(
        GRADIENTS, optimizer="sgd", momentum=0.8, nesterov=nesterov, weight_decay=0.3
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_optimizer_plugin_for_adam_equals_adamw():
    settings = {"weight_decay": 0.3, "l2": 0.1, "head_multiplier": 3.0}
    actual = run_updates(GRADIENTS, optimizer="optax:adam", **settings)
    np.testing.assert_allclose(actual, run_updates(GRADIENTS, **settings), atol=1e-5)


def test_clip_norm_and_layer_decay_scale_the_update():
    actual = run_updates(
        GRADIENTS[:1], optimizer="sgd", momentum=0.0, clip_norm=0.5, layer_decay=0.5
    )
    clipped = 0.5 * GRADIENTS[0] / np.linalg.norm(GRADIENTS[0])
    expected = 1 - 0.1 * clipped * np.array([0.25, 0.5, 1])[:, None, None]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_layer_decay_without_numbered_layers_raises():
    with pytest.raises(UserError, match=r"train\.layer_decay"):
        run_updates([], labels={"head": LABELS["head"]}, layer_decay=0.5)


def test_accumulate_equals_updates_with_mean_gradients():
    expected = run_updates(GRADIENTS.reshape(2, 2, 3, 2, 2).mean(1), clip_norm=1.0)
    actual = run_updates(GRADIENTS, accumulate=2, clip_norm=1.0)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_update_ema_with_accumulation_decays_once_per_update():
    ema = {"x": 1.0}
    for step in range(400, 404):
        ema = optimizer.update_ema(0.5, np.int32(step), ema, {"x": 0.0}, accumulate=4)
    assert ema["x"] == pytest.approx(0.5, rel=1e-5)


def test_cosine_schedules_with_warmup_match_references():
    steps = np.arange(101)
    expected = optax.warmup_cosine_decay_schedule(0.0, 1.0, 20, 100)(steps)
    actual = optimizer.compute_lr_scale("cosine", steps / 100, warmup_fraction=0.2)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    actual = optimizer.compute_lr_scale("partial_cosine", steps / 100)
    np.testing.assert_allclose(actual, np.cos(7 * np.pi * steps / 1600), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "lion"}, "train.optimizer=lion is unknown"),
        ({"optimizer": "optax:lions"}, "Could not load"),
        ({"optimizer": "optax:scale_by_adam"}, "takes learning_rate"),
        ({"optimizer": "optax:polyak_sgd"}, "is invalid"),
        ({"accumulate": 4, "steps": 3}, "at most train.steps=3"),
    ],
)
def test_validate_optimizer_config_with_invalid_value_raises(settings, message):
    with pytest.raises(UserError, match=message):
        optimizer.validate_optimizer_config(TrainConfig(**settings))


def make_chain(learning_rate):
    return optax.chain(optax.scale_by_lion(), optax.ema(0.5), optax.scale(-learning_rate))


def test_train_interrupted_during_accumulation_resumes_exactly(tmp_path, monkeypatch):
    options = {"optimizer": f"{__name__}:make_chain", "clip_norm": 0.5}
    options |= {"schedule": "cosine", "warmup_fraction": 0.2}
    options |= {"accumulate": 3, "layer_decay": 0.8, "steps": 12, "log_every": 4}
    options |= {"checkpoint_every": 4, "learning_rate": 0.05}
    settings = {f"train.{key}": value for key, value in options.items()} | {"model.teacher": "none"}
    config, data = make_toy_config(settings, method="supervised"), make_toy_dataset("distribution")
    train(config, tmp_path / "whole", data=data)
    record_report, recorded_steps = loop._record_report, []

    def record_and_interrupt(job, report):
        checkpoint = record_report(job, report)
        recorded_steps.append((report.step, optax.tree.get(report.state.opt_state, "mini_step")))
        if len(recorded_steps) == 1:
            raise KeyboardInterrupt
        return checkpoint

    monkeypatch.setattr(loop, "_record_report", record_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "resumed", data=data)
    train(config, tmp_path / "resumed", data=data)
    assert recorded_steps == [(4, 1), (8, 2), (12, 0)]
    x, _ = make_toy_arrays("distribution", 5)
    expected, actual = (load(tmp_path / run).predict(x) for run in ("whole", "resumed"))
    np.testing.assert_array_equal(actual, expected)
