"""Times a config's train step: images per second, input wait, augmentation and FLOP/s.

python -m benchmarks.step --config=raf:recipe=paper --config.data.dir=raf_ml
"""

import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from ml_collections import ConfigDict

from rankmatch_jax import get_config
from rankmatch_jax.config.loading import apply_overrides
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.experiments.experiment import create_experiment
from rankmatch_jax.learners.network import TrainingPhase
from rankmatch_jax.networks.layers import get_compute_dtype
from rankmatch_jax.training import loop, runtime
from rankmatch_jax.training.step import train_step
from rankmatch_jax.training.views import make_views
from rankmatch_jax.utils import cli


def time_calls(function: Callable[[], Any], calls: int, windows: int) -> dict[str, Any]:
    """Returns the seconds per call in each window, and the compile time of a warmup window."""
    times = []
    for _ in range(windows + 1):
        start_time = time.perf_counter()
        for _ in range(calls):
            result = function()
        jax.block_until_ready(result)
        times.append(time.perf_counter() - start_time)
    return _separate_compile_time(times, calls)


def _separate_compile_time(times: Sequence[float], calls: int) -> dict[str, Any]:
    compile_seconds = max(times[0] - float(np.median(times[1:])), 0)
    return {"seconds": [t / calls for t in times[1:]], "compile_seconds": compile_seconds}


def measure_matmul_flops(dtype: Any) -> float:
    """Measures the FLOP/s of a large square matrix product with float32 accumulation."""
    on_cpu = jax.default_backend() == "cpu"
    size = 2048 if on_cpu else 8192
    a = jax.random.normal(jax.random.key(0), (size, size), dtype)
    dot = jax.jit(lambda a: jnp.dot(a, a, preferred_element_type=jnp.float32 if on_cpu else None))
    return 2 * size**3 / min(time_calls(lambda: dot(a), 5, 3)["seconds"])


def count_matmul_flops(jaxpr: Any) -> float:
    """Counts the FLOPs of the matrix products and convolutions in `jaxpr`."""
    total = 0.0
    for equation in jaxpr.eqns:
        params = equation.params
        shapes = [getattr(v.aval, "shape", ()) for v in equation.invars]
        if equation.primitive.name == "dot_general":
            contracted_size = np.prod(
                [shapes[0][axis] for axis in params["dimension_numbers"][0][0]]
            )
            total += 2.0 * equation.outvars[0].aval.size * contracted_size
        elif equation.primitive.name == "conv_general_dilated":
            kernel = np.prod(shapes[1]) / shapes[1][params["dimension_numbers"].rhs_spec[0]]
            total += 2.0 * equation.outvars[0].aval.size * kernel / np.prod(params["lhs_dilation"])
        total += params.get("length", 1) * sum(map(count_matmul_flops, jaxprs_in_params(params)))
    return total


class StepBenchmark:
    """Runs the training loop of one or more configs, without run directories."""

    def __init__(
        self, configs: Sequence[ConfigDict], steps: int, windows: int, data: Dataset | None = None
    ) -> None:
        overrides = {
            "train.steps": steps * (windows + 1),
            "train.log_every": steps,
            "train.checkpoint_every": steps * 1000,
            "train.supervised_fraction": 0,
            "model.teacher": "none",
        }
        self.steps, self.windows = steps, windows
        experiments = [
            create_experiment(apply_overrides(config, overrides), Path(os.devnull, "none"), data)
            for config in configs
        ]
        self.jobs = [x.learner.create_job(TrainingPhase(x.learner, x.samples)) for x in experiments]
        self.job = self.jobs[0]
        self.precision = experiments[0].config.get("model.precision", "float32")
        batch = jax.tree.map(lambda x: x[0], self.job.sampler.get_batches(0, 1))
        self.batch = batch.map_inputs(self.job.inputs.__getitem__)

    def time_training(self) -> dict[str, Any]:
        """Returns the seconds per step in each window, the compile time and the input wait."""
        timings = [reports[0].timing for reports in loop.iterate_training(self.jobs)]
        times = [self.steps / timing["steps_per_second"] for timing in timings]
        input_wait = float(np.mean([timing["input_wait"] for timing in timings[1:]]))
        return _separate_compile_time(times, self.steps) | {"input_wait": input_wait}

    def time_augmentation(self) -> dict[str, Any]:
        """Times the construction of the method's views alone."""
        config, views = self.job.step_config, self.job.step_inputs.method.plan().views
        sources = jax.device_put({"labeled": self.batch.labeled, "unlabeled": self.batch.unlabeled})

        @jax.jit
        def augment(seed: int, x: Any) -> jax.Array:
            key = jax.random.key(seed)
            return make_views(config.augment_config, config.input_spec, views, key, x)

        seeds = itertools.count()
        return time_calls(lambda: augment(next(seeds), sources), self.steps, self.windows)

    def count_flops(self) -> float:
        """Counts the FLOPs of one step's matrix products, after dead code elimination."""
        trace, job = jax.make_jaxpr(train_step, static_argnums=0), self.job
        jaxpr = trace(job.step_config, job.step_inputs, job.state, self.batch).jaxpr
        return count_matmul_flops(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])

    def profile_step(self) -> dict[str, Any]:
        """Returns the timings, the throughput and the fraction of the peak FLOP/s."""
        result = self.time_training()
        seconds = float(np.median(result["seconds"]))
        augmentation_seconds = float(np.median(self.time_augmentation()["seconds"]))
        image_count = sum(
            len(x) for x in (self.batch.labeled, self.batch.unlabeled) if x is not None
        )
        peak_flops = measure_matmul_flops(get_compute_dtype(self.precision))
        flops = self.count_flops() / seconds
        return result | {
            "images_per_second": image_count / seconds,
            "augmentation_share": augmentation_seconds / seconds,
            "gflops": flops / 1e9,
            "matmul_gflops": peak_flops / 1e9,
            "matmul_share": flops / peak_flops,
        }


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("step", __doc__)
    parser.add_argument("--config", default="demo")
    parser.add_argument("--steps", type=int, default=20, help="steps in each of 3 timing windows")
    flags, overrides = parser.parse_known_args(arguments)
    runtime.configure_runtime()
    benchmark = StepBenchmark(
        [get_config(flags.config, cli.parse_overrides(overrides))], flags.steps, 3
    )
    print(json.dumps(benchmark.profile_step(), indent=2))


if __name__ == "__main__":
    cli.run_command(main)
