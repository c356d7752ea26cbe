"""Selects samples to label by active learning, and writes them as a table with blank targets.

rankmatch suggest --input=photos --config.data.targets=age --output=first.csv
rankmatch suggest --workdir=runs/ages --count=50 --output=next.csv
rankmatch suggest --workdir=runs/ages --output=tasks.json --format=label_studio

For images and volumes, OUTPUT.html is a contact sheet of the selected samples.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from rankmatch_jax.utils import cli
from rankmatch_jax.utils.errors import UserError


def main(arguments: Sequence[str]) -> None:
    parser = cli.create_parser("suggest", __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--workdir", help="a run directory, whose labels inform the selection")
    source.add_argument("--input", type=Path, help="an input directory or table, with no run")
    parser.add_argument("--count", type=int, default=50, help="the number of samples to select")
    cli.add_output_flags(parser, "the output table")
    cli.add_format_flags(parser)
    flags, override_flags = parser.parse_known_args(arguments)
    settings, output_paths = cli.parse_overrides(override_flags), cli.list_format_outputs(flags)
    if flags.pre_annotate and not flags.workdir:
        raise UserError("--pre_annotate expects a trained run: pass --workdir in place of --input.")
    if flags.output.suffix.lower() == ".html":
        raise UserError(f"--output={flags.output} expects a table; .html is its contact sheet.")

    from rankmatch_jax.experiments import labeling
    from rankmatch_jax.inference import output_files
    from rankmatch_jax.models.batching import predict_dataset
    from rankmatch_jax.reporting import contact_sheet, label_studio
    from rankmatch_jax.storage.run_directory import RunDirectory
    from rankmatch_jax.training import runtime
    from rankmatch_jax.utils import cache

    run = RunDirectory(flags.workdir) if flags.workdir else None
    input_paths = output_files.list_input_paths((run.config if run else {}) | settings)
    for path in output_paths:
        output_files.check_output_path(path, flags.overwrite, [flags.input, *input_paths])
    runtime.configure_runtime()
    if run:
        run.remove_training_state()
        context = labeling.create_context_from_run(run, settings)
        labeling.log_differences(context)
    else:
        context = labeling.create_context_from_inputs(flags.input, settings)
    if flags.format == cli.LABEL_STUDIO_FORMAT:
        label_studio.check_target_schema(context.target_schema)
    sheet_path = flags.output.with_suffix(".html") if context.input_spec.is_spatial else None
    if sheet_path:
        contact_sheet.check_sheet_path(sheet_path, flags.overwrite)

    table_directory = flags.output.absolute().parent
    indices = labeling.select_rows_to_label(context, flags.count, table_directory)
    columns = labeling.build_sample_columns(context, indices, table_directory)
    if flags.format == cli.LABEL_STUDIO_FORMAT:
        tasks = label_studio.build_suggestion_tasks(context, indices, table_directory)
        if run and flags.pre_annotate:
            predictions = predict_dataset(run.load_model(), context.get_inputs(indices))
            label_studio.add_predictions(tasks, context.target_schema, predictions)
        label_studio.write_project(context, tasks, *output_paths)
    else:
        rows = labeling.build_suggestion_table(columns, context.target_schema)
        output_files.write_table(flags.output, rows)
        print(f"Wrote {len(indices)} samples to label to {flags.output}", file=sys.stderr)
    if sheet_path:
        title = flags.output.name
        contact_sheet.write_contact_sheet(sheet_path, title, context.get_inputs(indices), columns)
        print(f"Their contact sheet is {sheet_path}", file=sys.stderr)
    cache.evict_lru_entries()


if __name__ == "__main__":
    cli.run_command(main)
