"""Prints a run's test metrics as one JSON object, and logs their confidence intervals.

python -m rankmatch_jax.evaluate --workdir=runs/demo [--config.data.dir=NEW_DATA_DIRECTORY]
"""

import json
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.utils import cli


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("evaluate", __doc__)
    parser.add_argument("--workdir", required=True, help="the run directory")
    parser.add_argument("--input", type=Path, help="a labeled table to score (default: test set)")
    parser.add_argument("--step", type=int, help="the step of a checkpoint (default: the latest)")
    flags, override_flags = parser.parse_known_args(arguments)

    from rankmatch_jax import score_run
    from rankmatch_jax.training import runtime

    runtime.configure_runtime()
    settings = cli.parse_overrides(override_flags)
    print(json.dumps(score_run(flags.workdir, settings, step=flags.step, table=flags.input)))


if __name__ == "__main__":
    cli.run_command(main)
