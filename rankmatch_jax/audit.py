"""Ranks a run's labels by their label-error score, from out-of-fold predictions.

rankmatch audit --workdir=runs/ages --output=label_errors.csv
rankmatch audit --workdir=runs/ages --output=audit.json --format=label_studio
"""

import sys
from collections.abc import Sequence

from rankmatch_jax.utils import cli


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("audit", __doc__)
    parser.add_argument("--workdir", required=True, help="the run directory")
    cli.add_output_flags(parser, "the output table")
    cli.add_format_flags(parser)
    flags, override_flags = parser.parse_known_args(arguments)
    output_paths = cli.list_format_outputs(flags)

    from rankmatch_jax.experiments import labeling
    from rankmatch_jax.inference import output_files
    from rankmatch_jax.reporting import label_studio
    from rankmatch_jax.storage.run_directory import RunDirectory
    from rankmatch_jax.training import runtime
    from rankmatch_jax.utils import cache

    run, settings = RunDirectory(flags.workdir), cli.parse_overrides(override_flags)
    input_paths = output_files.list_input_paths(run.config | settings)
    for path in output_paths:
        output_files.check_output_path(path, flags.overwrite, input_paths)
    runtime.configure_runtime()
    run.remove_training_state()
    context = labeling.create_context_from_run(run, settings)
    labeling.log_differences(context)
    if flags.format == cli.LABEL_STUDIO_FORMAT:
        result = labeling.audit_labels(context)
        tasks = label_studio.build_audit_tasks(context, result, flags.output.absolute().parent)
        if flags.pre_annotate:
            label_studio.add_predictions(tasks, context.target_schema, result.predictions)
        label_studio.write_project(context, tasks, *output_paths)
    else:
        rows = labeling.build_audit_table(context, with_class_names=True)
        output_files.write_table(flags.output, rows)
        print(f"Wrote {len(rows) - 1} label-error scores to {flags.output}", file=sys.stderr)
    cache.evict_lru_entries()


if __name__ == "__main__":
    cli.run_command(main)
