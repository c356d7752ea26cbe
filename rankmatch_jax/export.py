"""Writes a run's model as one ONNX graph, which needs neither JAX nor this package.

python -m rankmatch_jax.export --workdir=runs/ages --output=exported [--student_only] [--quantize]

--quantize reads the training data. If that has moved, add --config.data.file=NEW_TABLE or
--config.data.dir=NEW_DATA_DIRECTORY.
"""

import logging
import sys
from collections.abc import Sequence

from rankmatch_jax.utils import cli


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("export", __doc__)
    parser.add_argument("--workdir", required=True, help="the run directory")
    cli.add_output_flags(
        parser, "the directory for model.onnx, model.json and the preprocessing code"
    )
    parser.add_argument(
        "--student_only", action="store_true", help="export the student without its teacher"
    )
    parser.add_argument(
        "--quantize", action="store_true", help="compute the backbones in 8-bit integers"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.01,
        help="the relative increase in error that --quantize accepts (default: %(default)s)",
    )
    flags, override_flags = parser.parse_known_args(arguments)
    settings = cli.parse_overrides(override_flags)

    from rankmatch_jax.experiments.export import export_run

    logging.getLogger("jax2onnx").setLevel(logging.ERROR)
    byte_count, _, options = export_run(
        flags.workdir,
        flags.output,
        settings,
        student_only=flags.student_only,
        quantize=flags.quantize,
        tolerance=flags.tolerance,
        overwrite=flags.overwrite,
    )
    size = f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.0f} kB"
    print(f"Exported the model to {flags.output}. Its graph has {size}.", file=sys.stderr)
    if options:
        print(f"For a smaller graph: {'; '.join(options)}.", file=sys.stderr)


if __name__ == "__main__":
    cli.run_command(main)
