"""Writes a page that shows the evidence for a run's predictions.

rankmatch explain --workdir=runs/raf --input=photos --output=explained

For each input, index.html shows the prediction with its interval, a heat map, the contributions of
feature columns, and the labeled samples that weigh most. heatmaps.npz has the heat maps by id.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.utils import cli
from rankmatch_jax.utils.errors import UserError, raise_issues


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("explain", __doc__)
    parser.add_argument("--workdir", required=True, help="the run directory")
    parser.add_argument("--input", required=True, type=Path, help="a directory or a file")
    cli.add_output_flags(parser, "the directory for index.html and heatmaps.npz")
    parser.add_argument(
        "--limit", type=int, default=100, help="explain at most this many inputs (default: 100)"
    )
    parser.add_argument(
        "--regions",
        type=int,
        help="occlusions of each image, each a forward pass; more give a finer map (default: 24)",
    )
    parser.add_argument("--coverage", type=float, help="that of the intervals (default: 0.9)")
    parser.add_argument(
        "--config.data.dir", dest="data_directory", help="the directory of a table's files"
    )
    flags = parser.parse_args(arguments)
    if flags.limit < 1:
        raise UserError(f"--limit={flags.limit} is invalid: expected at least 1.")
    if flags.coverage is not None and not 0 < flags.coverage < 1:
        raise UserError(f"--coverage={flags.coverage} is invalid: expected between 0 and 1.")

    from rankmatch_jax.diagnostics.attribution import DEFAULT_REGION_COUNT, MIN_REGION_COUNT
    from rankmatch_jax.experiments.explanation import Explainer
    from rankmatch_jax.inference.predictor import DEFAULT_COVERAGE, load
    from rankmatch_jax.reporting import explanation_page
    from rankmatch_jax.training import runtime

    region_count = DEFAULT_REGION_COUNT if flags.regions is None else flags.regions
    if region_count < MIN_REGION_COUNT:
        raise UserError(
            f"--regions={region_count} is invalid: expected at least {MIN_REGION_COUNT}."
        )
    explanation_page.check_output_directory(flags.output, flags.overwrite)
    runtime.configure_runtime()
    predictor = load(flags.workdir)
    inputs = predictor.read_inputs(flags.input, flags.data_directory)
    explained_count, issues = explanation_page.write_explanations(
        explainer=Explainer(predictor, region_count),
        inputs=inputs,
        directory=flags.output,
        coverage=flags.coverage or DEFAULT_COVERAGE,
        limit=flags.limit,
    )
    if explained_count:
        page_path = flags.output / explanation_page.PAGE_FILE
        hint = " Raise --limit for more." if len(inputs.ids) > flags.limit else ""
        message = f"Explained {explained_count} of {len(inputs.ids)} inputs in {page_path}.{hint}"
        print(message, file=sys.stderr)
    raise_issues(issues)


if __name__ == "__main__":
    cli.run_command(main)
