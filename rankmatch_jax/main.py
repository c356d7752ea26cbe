"""Trains a model, or resumes its run, and prints its test metrics.

rankmatch train --config=configs/raf.py:method=fixmatch --config.data.dir=raf_ml
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.experiments.timing.start_time import record_start_time
from rankmatch_jax.utils import cli


def get_default_workdir(config: str, settings: dict[str, str]) -> Path:
    """Returns a directory under `runs` named after the config, so that a rerun resumes."""
    from rankmatch_jax.config.loading import parse_variant
    from rankmatch_jax.utils.cache import hash_values

    file_name, _, variant = config.partition(":")
    overrides = sorted((parse_variant(variant) | settings).items())
    named_values = [value for key, value in overrides if key in ("method", "recipe")]
    suffix = [hash_values(overrides)[:6]] if len(overrides) > len(named_values) else []
    name = "-".join([Path(file_name).stem, *named_values, *suffix])
    return Path("runs", re.sub(r"[^\w.-]", "_", name))


@record_start_time()
def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("train", __doc__)
    parser.epilog = cli.read_config_help()
    parser.add_argument("--config", default="demo", help="config path or name[:key=value,...]")
    parser.add_argument("--workdir", type=Path, help="run directory (default: under runs/)")
    parser.add_argument("--dry_run", action="store_true", help="print the data summary and exit")
    flags, override_arguments = parser.parse_known_args(arguments)
    settings = cli.parse_overrides(override_arguments)

    from rankmatch_jax import get_config, train
    from rankmatch_jax.experiments.experiment import create_experiment
    from rankmatch_jax.reporting import summary
    from rankmatch_jax.training import runtime

    config = get_config(flags.config, settings)
    workdir = flags.workdir or get_default_workdir(flags.config, settings)
    if flags.dry_run:
        print(create_experiment(config, Path(os.devnull, "none")).describe_data())
        return
    runtime.initialize_distributed()
    runtime.configure_runtime()
    if results := train(config, workdir):
        print(*summary.format_terminal_summary(results), f"The run is in {workdir}", sep="\n")


if __name__ == "__main__":
    cli.run_command(main)
