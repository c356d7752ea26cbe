"""Writes DIR/report.html for a run, or for a directory of runs: a sweep, or rounds of labeling.

rankmatch report --workdir=DIR

Its tables also go to DIR/report as CSV, Markdown and LaTeX, and its figures as PDF.
"""

from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.utils import cli


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("report", __doc__)
    parser.add_argument("--workdir", required=True, type=Path, help="a run, or a directory of runs")
    parser.add_argument("--baseline", help="compare every method of a sweep with this method")
    flags = parser.parse_args(arguments)

    from rankmatch_jax.reporting.page import write_report

    print(write_report(flags.workdir, baseline=flags.baseline))


if __name__ == "__main__":
    cli.run_command(main)
