"""Runs a grid of configs, and writes its report. The same command resumes it.

rankmatch sweep --config=configs/sweeps/demo.py --workdir=runs/demo_sweep

--config.KEY=VALUE sets a key in every run, and --config.KEY=A,B makes it an axis of the grid.
Each semi-supervised run gets a control: the same run with train.unlabeled_weight=0.
"""

import collections
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.utils import cli
from rankmatch_jax.utils.errors import UserError


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("sweep", __doc__)
    parser.epilog = cli.read_config_help()
    parser.add_argument("--config", required=True, help="path or name of a sweep file")
    parser.add_argument("--workdir", type=Path, help="sweep directory (default: runs/sweep-NAME)")
    parser.add_argument("--only", action="append", default=[], help="filter run names by substring")
    parser.add_argument("--dry_run", action="store_true", help="list the runs and exit")
    parser.add_argument("--together", type=int, help="maximum number of runs per vmapped program")
    parser.add_argument("--no_controls", action="store_true", help="add no control runs")
    flags, override_arguments = parser.parse_known_args(arguments)

    from rankmatch_jax.config.sweeps import expand_sweep
    from rankmatch_jax.experiments.controls import add_controls
    from rankmatch_jax.experiments.sweep import check_names, run_sweep

    runs = expand_sweep(flags.config, cli.parse_overrides(override_arguments))
    runs = runs if flags.no_controls else add_controls(runs)
    runs = {name: run for name, run in runs.items() if all(text in name for text in flags.only)}
    if not runs:
        raise UserError(f"No run matches --only={flags.only}. --dry_run without --only lists them.")
    for config in runs.values():
        check_names(config)
    if flags.dry_run:
        print(*runs, sep="\n")
        return

    from rankmatch_jax.reporting.page import write_report
    from rankmatch_jax.training import runtime

    runtime.configure_runtime()
    workdir = flags.workdir or Path("runs", f"sweep-{Path(flags.config.partition(':')[0]).stem}")
    result = run_sweep(runs, workdir, flags.together)
    print(
        f"{len(result.finished)} finished, {len(result.skipped)} skipped as finished before,"
        f" {len(result.locked)} left to other workers, {len(result.failed)} failed."
    )
    if result.finished or result.skipped:
        print(f"The report is {write_report(workdir)}")
    names_by_error = collections.defaultdict(list)
    for path, error in result.failed.items():
        names_by_error[error].append(f"  {path.parent.name}/{path.name}")
    if names_by_error:
        lines = [line for error, names in names_by_error.items() for line in (*names, error)]
        raise UserError("\n".join(["These runs failed:", *lines]))


if __name__ == "__main__":
    cli.run_command(main)
