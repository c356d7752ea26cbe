"""Writes a run's predictions for new inputs: `id`, then a column per target.

python -m rankmatch_jax.predict --workdir=runs/raf --input=photos --output=predictions.csv

The input is a directory, an image or volume file, or a table of file names. For a model on
feature vectors it is a table with the feature columns, or a .mat, .npz or .npy file.
"""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.utils import cli
from rankmatch_jax.utils.errors import UserError, raise_issues


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("predict", __doc__)
    parser.add_argument("--workdir", required=True, help="the run directory")
    parser.add_argument("--input", required=True, type=Path, help="a directory or a file")
    cli.add_output_flags(parser, "the table to write: .csv, .tsv, .xlsx, .parquet, .json or .jsonl")
    parser.add_argument(
        "--student_only", action="store_true", help="predict without the teacher, for speed"
    )
    parser.add_argument(
        "--coverage",
        type=float,
        help="add prediction intervals or sets with this coverage, such as 0.9",
    )
    parser.add_argument(
        "--features", type=Path, help="an .npz file for the inputs' ids and embeddings"
    )
    parser.add_argument(
        "--cache", action="store_true", help="read and write frozen features in the disk cache"
    )
    parser.add_argument(
        "--config.data.dir", dest="data_directory", help="the directory of a table's files"
    )
    flags = parser.parse_args(arguments)
    if flags.output.resolve() == flags.input.resolve():
        raise UserError(f"--output must name a file other than the input, not {flags.output}.")
    if flags.features and (
        flags.features.suffix != ".npz"
        or flags.features.resolve() in (flags.input.resolve(), flags.output.resolve())
    ):
        raise UserError(
            f"--features={flags.features}: expected an .npz file other than --input and --output."
        )

    import numpy as np

    from rankmatch_jax import load
    from rankmatch_jax.inference import output_files
    from rankmatch_jax.inference.prediction_table import build_prediction_table, write_predictions
    from rankmatch_jax.inference.predictor import Predictions
    from rankmatch_jax.training import runtime
    from rankmatch_jax.utils import cache

    # By default SIGTERM ends the process at once, which would leave the temporary output behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    runtime.configure_runtime()
    predictor = load(flags.workdir).student if flags.student_only else load(flags.workdir)
    input_paths = output_files.list_input_paths(predictor.run.config)
    output_files.check_output_path(flags.output, flags.overwrite, input_paths)
    if flags.features:
        output_files.check_output_path(flags.features, flags.overwrite, input_paths, "--features")
    predictor.run.remove_training_state()
    # Fails before predicting if the run cannot give --coverage.
    empty_values = np.empty((0, len(predictor.target_names)))
    build_prediction_table(predictor, Predictions([], empty_values, None, []), flags.coverage)
    inputs = predictor.read_inputs(flags.input, flags.data_directory)
    summary = write_predictions(
        predictor, inputs, flags.output, flags.features, flags.coverage, flags.cache
    )
    if flags.cache:
        cache.evict_lru_entries()
    if count := summary.row_count:
        messages = [f"Wrote {count} of {len(inputs.ids)} predictions to {flags.output}"]
        if dimension := summary.embedding_dim:
            messages.append(f"Wrote their embeddings of length {dimension} to {flags.features}")
        if flags.coverage is not None:
            messages.append(predictor.describe_coverage(flags.coverage))
        if summary.ood_count is not None:
            examples = ", ".join(name for _, name in summary.ood_examples)
            if other_count := summary.ood_count - len(summary.ood_examples):
                examples += f" and {other_count:,} more"
            messages.append(
                f"{summary.ood_count} of {count} inputs are unfamiliar (out of distribution)"
                f"{examples and f': {examples}'}."
            )
        print("\n".join(messages), file=sys.stderr)
    raise_issues([summary.issues[index] for index in sorted(summary.issues)])


if __name__ == "__main__":
    cli.run_command(main)
