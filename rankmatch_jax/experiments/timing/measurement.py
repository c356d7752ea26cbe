"""Measures the speed of the machine, of featurizers and of the train step.

Every measurement is that of process 0, so that all processes derive the same plan.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.experiments.shared_features import share_features
from rankmatch_jax.learners.network import TrainingPhase
from rankmatch_jax.models.encoder import find_encoder
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.networks.layers import get_compute_dtype
from rankmatch_jax.training import loop

# The duration of `_run_host_benchmark` on one core of a 2 GHz Xeon, for which costs are given.
REFERENCE_BENCHMARK_SECONDS = 0.0045
MIN_MEASURED_SECONDS = 1.5
MEASURED_BATCH_COUNTS = (1, 1, 4, 16)  # The first call compiles, and is not counted.


def broadcast_value(value: Any) -> Any:
    """Returns the number or array `value` of process 0, in every process."""
    if jax.process_count() == 1:
        return value
    array = np.asarray(multihost_utils.broadcast_one_to_all(np.asarray(value)))
    return array if array.ndim else array.item()


def measure_elapsed(start_time: float) -> float:
    """Returns the seconds since the `time.monotonic` value `start_time`, in process 0."""
    return broadcast_value(time.monotonic() - start_time)


def _measure_call(function: Callable[[], Any], min_seconds: float) -> float:
    """Returns the mean seconds of the calls after the first, which last at least `min_seconds`."""
    function()
    start_time, call_count, seconds = time.monotonic(), 0, 0.0
    while seconds < min_seconds:
        function()
        call_count, seconds = call_count + 1, measure_elapsed(start_time)
    return seconds / call_count


class MachineSpeed(NamedTuple):
    """The speed of a machine. The defaults are those of one core of a 2 GHz Xeon.

    Attributes:
      flops_per_second: Of a large matrix product on one device.
      host_slowdown: The duration of NumPy and Python code, relative to that core.
    """

    flops_per_second: float = 6.5e10
    host_slowdown: float = 1.0


def _run_host_benchmark() -> None:
    matrix = np.random.default_rng(0).normal(size=(128, 128))
    np.exp(-np.abs(matrix @ matrix))
    sum(index * index for index in range(30_000))


def measure_machine_speed(seconds: float) -> MachineSpeed:
    """Runs two benchmarks, which take `seconds` together."""
    size = 512 if cpu_ops.is_cpu_backend() else 4096
    matrix = jax.device_put(np.ones((size, size), get_compute_dtype("auto")))
    product_seconds = _measure_call(
        lambda: jnp.dot(matrix, matrix, preferred_element_type=jnp.float32).block_until_ready(),
        seconds / 2,
    )
    host_seconds = _measure_call(_run_host_benchmark, seconds / 2)
    return MachineSpeed(
        flops_per_second=2 * size**3 / product_seconds,
        host_slowdown=host_seconds / REFERENCE_BENCHMARK_SECONDS,
    )


class NetworkSize(NamedTuple):
    """The operations of a backbone's forward pass on one input, and the size of its variables."""

    flop_count: int = 0
    parameter_count: int = 0


def _count_flops(jaxpr: Any) -> int:
    """Counts the multiplications and additions in the matrix products and convolutions."""
    count = 0
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            shape, dimensions = equation.invars[1].aval.shape, parameters["dimension_numbers"]
            axes = dimensions[0][1] if name == "dot_general" else dimensions.rhs_spec[1:]
            count += 2 * equation.outvars[0].aval.size * math.prod(shape[axis] for axis in axes)
        nested_count = sum(_count_flops(x) for x in parameters.values() if hasattr(x, "eqns"))
        count += parameters.get("length", 1) * nested_count
    return count


@functools.lru_cache(maxsize=16)
def compute_network_size(module: nn.Module, input_shape: tuple[int, ...]) -> NetworkSize:
    """Traces a backbone on one input of `input_shape`. It compiles nothing."""

    def initialize_module() -> Any:
        return module.init_with_output(jax.random.key(0), jnp.zeros((1, *input_shape)), train=False)

    with cpu_ops.use_standard_ops():
        jaxpr, (_, variables) = jax.make_jaxpr(initialize_module, return_shape=True)()
    parameter_count = sum(x.size for x in jax.tree.leaves(variables))
    return NetworkSize(flop_count=_count_flops(jaxpr), parameter_count=parameter_count)


class FeatureTimer:
    """Fills the cache of one featurizer, and measures its speed on the rows that it computes.

    Args:
      featurizer: A featurizer whose outputs are cached.
      inputs: Its inputs.
      indices: The rows of `inputs` that the run may need, `[rows]`.

    Attributes:
      is_uncached: Whether each row of `inputs` is in `indices` and not in the cache.
      row_seconds: The latest measurement; None before the first.
    """

    def __init__(self, featurizer: Any, inputs: Inputs, indices: np.ndarray) -> None:
        self.featurizer, self.inputs = featurizer, inputs
        self.row_seconds: float | None = None
        disk_cache = featurizer.featurize(inputs[indices[:0]]).disk_cache
        is_uncached = np.zeros(len(inputs), bool)
        is_uncached[indices] = [not disk_cache.touch(inputs.digests[i]) for i in indices]
        self.is_uncached = np.array(broadcast_value(is_uncached))

    def select_uncached(self, indices: np.ndarray) -> np.ndarray:
        """Returns the rows of `indices` that are not in the cache, in their order."""
        return indices[self.is_uncached[indices]]

    def compute_rows(self, indices: np.ndarray) -> float:
        """Computes and caches the uncached rows `indices`, and returns the seconds that it took."""
        start_time = time.monotonic()
        if jax.process_count() > 1 and find_encoder(self.featurizer):
            share_features(self.featurizer, self.inputs[indices])
        else:
            self.featurizer.featurize(self.inputs[indices])
        self.is_uncached[indices] = False
        seconds = measure_elapsed(start_time)
        self.row_seconds = seconds / len(indices)
        return seconds

    def measure_speed(self, indices: np.ndarray) -> None:
        """Computes the first uncached rows of `indices`, until a measurement is long enough."""
        measurements, batch_size = [], self.featurizer.get_batch_size(self.inputs.input_spec)
        for batch_count in MEASURED_BATCH_COUNTS:
            row_count = batch_count * batch_size * jax.process_count()
            uncached = self.select_uncached(indices)
            if len(uncached) < row_count:
                break
            # A single row would compile a program for another batch size.
            rows = uncached if len(uncached) == row_count + 1 else uncached[:row_count]
            seconds = self.compute_rows(rows)
            measurements.append(seconds / len(rows))
            if len(measurements) > 1 and seconds > MIN_MEASURED_SECONDS:
                break
        self.row_seconds = measurements[-1] if len(measurements) > 1 else None


class StepTiming(NamedTuple):
    """The duration of one train step, and the number of steps in a call of its program."""

    seconds: float
    steps_per_dispatch: int


def measure_step(phase: TrainingPhase, min_seconds: float) -> StepTiming:
    """Trains a discarded copy of `phase` for `min_seconds`. Training reuses the compiled step."""
    job = phase.learner.create_job(phase)
    step_count = loop.get_steps_per_dispatch(job)
    stop_step = step_count * 2**20
    train_config = dataclasses.replace(
        job.train_config, log_every=step_count, checkpoint_every=stop_step
    )
    job = dataclasses.replace(job, train_config=train_config, stop_step=stop_step)
    reports = loop.iterate_training([job])
    seconds = _measure_call(lambda: next(reports), min_seconds)
    return StepTiming(seconds=seconds / step_count, steps_per_dispatch=step_count)
