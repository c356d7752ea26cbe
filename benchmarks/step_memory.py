"""Prints the device memory that a config's train step needs. It compiles the step and runs nothing.

python -m benchmarks.step_memory --config=raf:recipe=large --config.data.dir=raf_ml

On a larger GPU, set XLA_PYTHON_CLIENT_MEM_FRACTION so that JAX gets 12 GB, as on a 16 GB GPU.
"""

import json
from collections.abc import Sequence

from benchmarks.step import StepBenchmark
from rankmatch_jax import get_config
from rankmatch_jax.networks.rematerialization import get_memory_limit
from rankmatch_jax.training import loop, runtime
from rankmatch_jax.utils import cli


def measure_step_memory(job: loop.TrainingJob) -> dict[str, float]:
    """Returns the sizes in GB from XLA's memory analysis. The total omits a teacher's encoder."""
    analysis = loop.lower_train_steps(job).compile().memory_analysis()
    sizes = {
        "arguments_gb": analysis.argument_size_in_bytes,
        "outputs_gb": analysis.output_size_in_bytes - analysis.alias_size_in_bytes,
        "temporaries_gb": analysis.temp_size_in_bytes,
    }
    sizes |= {"total_gb": sum(sizes.values()), "limit_gb": get_memory_limit()}
    return {name: round(size / 1e9, 2) for name, size in sizes.items()}


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("step_memory", __doc__)
    parser.add_argument("--config", default="demo")
    flags, overrides = parser.parse_known_args(arguments)
    runtime.configure_runtime()
    config = get_config(flags.config, cli.parse_overrides(overrides))
    print(json.dumps(measure_step_memory(StepBenchmark([config], 20, 1).job), indent=2))


if __name__ == "__main__":
    cli.run_command(main)
