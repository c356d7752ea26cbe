import re

import jax
import numpy as np
import optax
import pytest

from benchmarks.step import StepBenchmark, count_matmul_flops
from rankmatch_jax import get_config
from rankmatch_jax.training import optimizer
from rankmatch_jax.training.parameter_labels import ParameterLabel
from rankmatch_jax.training.step import _make_mixup_fn, train_step
from tests.helpers import SMALL_CNN, require_pretrained

RESNET = {"model.backbone": "resnet18", "model.weights": "none", "model.image_size": 32}


def make_benchmark(name="demo", settings=SMALL_CNN, **overrides):
    return StepBenchmark([get_config(name, settings, **overrides)], steps=1, windows=9)


def get_step_arguments(benchmark):
    return (
        benchmark.job.step_config,
        benchmark.job.step_inputs,
        benchmark.job.state,
        benchmark.batch,
    )


def test_compute_lr_scale_at_known_points_matches_schedule():
    one_cycle = [optimizer.compute_lr_scale("one_cycle", p) for p in np.linspace(0, 1, 101)]
    assert (np.argmax(one_cycle), max(one_cycle)) == (30, pytest.approx(1))
    assert one_cycle[0] == pytest.approx(1 / 25) and one_cycle[-1] < 1e-4
    thirds = [optimizer.compute_lr_scale("thirds", step / 30) for step in (9, 10, 19, 20)]
    two_cycles = [optimizer.compute_lr_scale("two_cycles", p, 0.2) for p in (0.06, 0.2, 0.44)]
    np.testing.assert_allclose(two_cycles, [1, 1 / 25, 1], rtol=1e-3)
    np.testing.assert_allclose(thirds, [1, 0.1, 0.1, 0.01], rtol=1e-5)


def test_optimizer_with_all_penalties_matches_numpy_reference():
    rng, names = np.random.default_rng(0), ("first", "head", "bias")
    params = {name: rng.normal(size=(3, 2)).astype(np.float32) for name in names}
    params["first"] *= np.float32([[0.01], [3], [3]])
    labels = {
        name: ParameterLabel(
            is_frozen=False,
            is_head=name == "head",
            has_weight_decay=name != "bias",
            has_group_lasso=name == "first",
        )
        for name in names
    }
    hyperparameters = optimizer.OptimizerHyperparameters(
        learning_rate=0.1, head_multiplier=2, weight_decay=0.3, l2=0.7, sparsity=4.0, ema=0
    )
    adamw = optimizer.create_optimizer(hyperparameters, 0.5, labels)
    state, expected, moments = adamw.init(params), dict(params), dict.fromkeys(names, (0, 0))
    for step in (1, 2, 3):
        gradients = {name: rng.normal(size=(3, 2)).astype(np.float32) for name in names}
        updates, state = adamw.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        for name, p in expected.items():
            g = gradients[name] + 0.7 * p * (name != "bias")
            m, v = moments[name] = (
                0.9 * moments[name][0] + 0.1 * g,
                0.999 * moments[name][1] + 0.001 * g**2,
            )
            direction = m / (1 - 0.9**step) / np.sqrt(v / (1 - 0.999**step)) + 0.3 * p * (
                name != "bias"
            )
            p = p - 0.05 * (2 if name == "head" else 1) * direction
            expected[name] = (
                p * np.maximum(1 - 0.2 / np.linalg.norm(p, axis=1, keepdims=True), 0)
                if name == "first"
                else p
            )
    assert not expected["first"][0].any() and expected["first"].any()
    for name in names:
        np.testing.assert_allclose(params[name], expected[name], atol=1e-5)


def test_mixup_on_repeated_calls_uses_same_weights():
    mix = _make_mixup_fn(0.75, jax.random.key(0))
    weights = np.asarray(mix(jax.numpy.eye(16)))
    x = np.random.default_rng(0).normal(size=(16, 2, 3))
    assert np.diag(weights).min() >= 0.5 and np.diag(weights).mean() < 0.95
    np.testing.assert_allclose(mix(jax.numpy.array(x)), np.tensordot(weights, x, 1), atol=1e-5)


def test_train_step_after_warmup_updates_ema_of_params_and_batch_stats():
    config, inputs, state, batch = get_step_arguments(
        make_benchmark(settings=RESNET | {"train.batch_size": 4})
    )
    state = state._replace(step=np.int32(10_000))
    next_state, _ = jax.jit(train_step, static_argnums=0)(
        config, inputs._replace(total_steps=30_000), state, batch
    )
    for path in ("backbone/batch_stats/layer2/0_1/bn/mean", "head/params/linear/kernel"):
        old, new = state.ema_variables[path], next_state.variables[path]
        assert not np.allclose(old, new)
        np.testing.assert_allclose(
            next_state.ema_variables[path], 0.99 * old + 0.01 * new, atol=1e-6
        )


def test_train_step_before_unlabeled_start_masks_unlabeled_terms():
    config, inputs, state, batch = get_step_arguments(make_benchmark())
    step = jax.jit(train_step, static_argnums=0)
    first, second = (
        step(config, inputs._replace(unlabeled_start_step=start_step), state, batch)[1]
        for start_step in (1, 0)
    )
    assert first["loss/consistency"] == 0 < second["loss/consistency"]
    assert first["loss"] == pytest.approx(
        first["loss/supervised"] + 0.05 * first["loss/prr_labeled"]
    )


def test_train_step_at_second_cycle_resets_optimizer():
    config, inputs, state, batch = get_step_arguments(
        make_benchmark(settings=SMALL_CNN | {"train.schedule": "two_cycles"})
    )
    step, counts = jax.jit(train_step, static_argnums=0), []
    for _ in range(4):
        state = step(config, inputs._replace(unlabeled_start_step=2), state, batch)[0]
        counts.append(int(optax.tree.get(state.opt_state, "count")))
    assert counts == [1, 2, 1, 2]


def test_train_step_with_ucvme_uses_one_view_for_all_passes(monkeypatch):
    monkeypatch.setattr("rankmatch_jax.data.readers.pde.FUNCTION_COUNT", 200)

    def compute_passes(noise):
        settings = {
            "ucvme.dropout": 0,
            "ucvme.passes": 3,
            "augment.noise": noise,
            "model.teacher": "none",
        }
        config, inputs, state, batch = get_step_arguments(
            make_benchmark("pde", settings, method="ucvme")
        )
        outputs = []

        class Spy(type(inputs.method.method)):
            def objective(self, step):
                jax.debug.callback(outputs.append, step.outputs["ensemble"].values)
                return super().objective(step)

        inputs = inputs._replace(method=Spy(dropout=0, passes=3))
        jax.jit(lambda state, batch: train_step(config, inputs, state, batch))(state, batch)
        jax.effects_barrier()
        return np.asarray(outputs[0])

    plain, noisy = compute_passes(0), compute_passes(1)
    assert not np.allclose(plain, noisy)
    np.testing.assert_allclose(noisy[:, 0], noisy[:, 2], atol=1e-6)


# Winograd's tile size depends on the batch size, which makes FLOPs nonlinear in it.
@pytest.mark.usefixtures("direct_convolutions")
def test_train_step_for_weak_views_and_frozen_layers_skips_backward_pass():
    def count_flops(**settings):
        return make_benchmark(
            settings=RESNET | {"model.weights": require_pretrained("resnet18").weights} | settings
        ).count_flops()

    base = make_benchmark(settings=RESNET)
    config, inputs, state, batch = get_step_arguments(base)
    x = batch.unlabeled.astype(np.float32)
    forward_flops = count_matmul_flops(
        jax.make_jaxpr(
            lambda: config.network.apply(state.variables, {}, x, jax.random.key(0), True)
        )().jaxpr
    )
    assert count_flops(**{"rankmatch.weak_views": 3}) - base.count_flops() == pytest.approx(
        forward_flops
    )
    assert count_flops(**{"model.frozen_layers": 5}) < 1.01 * forward_flops * (3 + 16 / 48)


@pytest.mark.parametrize(
    ("name", "settings"), [("demo", RESNET), ("pde", {"data.variant": "path"})]
)
def test_train_step_lowered_for_cuda_has_no_host_callbacks(name, settings, monkeypatch):
    monkeypatch.setattr("rankmatch_jax.networks.cpu_kernels.cpu_ops.is_cpu_backend", lambda: False)
    if jax.default_backend() == "cpu":  # The CUDA rule for `eigh` comes with JAX's CUDA build.
        monkeypatch.setattr("jax.numpy.linalg.eigh", lambda matrix: (matrix[0], matrix))
    traced = jax.jit(train_step, static_argnums=0).trace(
        *get_step_arguments(make_benchmark(name, settings))
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.dot_general" in text and not re.search("callback|infeed|outfeed", text)


def test_profile_step_for_small_cnn_reports_throughput():
    profile = make_benchmark().profile_step()
    assert profile["images_per_second"] > 0 and 0 <= profile["input_wait"] < 1
