"""Flags, logging and error handling for the commands."""

import argparse
import gc
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rankmatch_jax.utils.errors import UserError

LABEL_STUDIO_FORMAT = "label_studio"
# Allocations between garbage collections. At Python's default, imports trigger hundreds of them.
GC_THRESHOLD = 50_000
# Generated from the schema, since importing the schema imports JAX.
CONFIG_HELP_PATH = Path(__file__).parents[1] / "config/help.txt"


def read_config_help() -> str:
    """Returns the help on recipes, methods, backbones, shipped configs and config keys."""
    return CONFIG_HELP_PATH.read_text("utf-8")


def create_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Creates the argument parser of the command `rankmatch NAME`."""
    return argparse.ArgumentParser(
        f"rankmatch {name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def add_output_flags(parser: argparse.ArgumentParser, output_help: str) -> None:
    """Adds `--output` and `--overwrite`."""
    parser.add_argument("--output", required=True, type=Path, help=output_help)
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a file that is not an earlier output"
    )


def add_format_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `--format` and `--pre_annotate`, which select Label Studio's tasks as the output."""
    parser.add_argument(
        "--format",
        choices=("table", LABEL_STUDIO_FORMAT),
        default="table",
        help="label_studio writes tasks to OUTPUT.json, and the labeling config to OUTPUT.xml",
    )
    parser.add_argument(
        "--pre_annotate", action="store_true", help="add the predictions to Label Studio's tasks"
    )


def list_format_outputs(flags: argparse.Namespace) -> list[Path]:
    """Checks the flags of `add_format_flags`, and returns the files that the format consists of."""
    if flags.format != LABEL_STUDIO_FORMAT:
        if flags.pre_annotate:
            raise UserError(f"--pre_annotate expects --format=label_studio, not {flags.format}.")
        return [flags.output]
    if flags.output.suffix.lower() != ".json":
        raise UserError(f"--output={flags.output}: --format=label_studio expects a .json file.")
    return [flags.output, flags.output.with_suffix(".xml")]


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Parses `--config.KEY=VALUE` and `--config.KEY VALUE` by key. A bare key means "true"."""
    settings, remaining = {}, list(arguments)
    while remaining:
        flag, equals, value = remaining.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"Unknown argument '{flag}'. A setting is --config.KEY=VALUE.")
        if not equals:
            value = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        settings[flag.removeprefix("--config.")] = value
    return settings


def run_command(main: Callable[[Sequence[str]], None]) -> None:
    """Runs `main` with logging to standard error, and prints user errors without a traceback."""
    log = logging.getLogger("rankmatch_jax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    gc.set_threshold(GC_THRESHOLD)
    try:
        main(sys.argv[1:])
    except (UserError, OSError, MemoryError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes a run.", file=sys.stderr)
        sys.exit(130)
    finally:
        gc.freeze()  # Python would otherwise traverse every object at exit.
