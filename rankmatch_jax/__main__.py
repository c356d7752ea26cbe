"""The `rankmatch` console script, which passes its arguments to the module of a command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rankmatch_jax.utils import cli
from rankmatch_jax.utils.errors import look_up_option


class Command(NamedTuple):
    """A subcommand: the module of this package that defines its `main`, and its line of help."""

    module_name: str
    summary: str


COMMANDS = {
    "train": Command("main", "Train a model or resume its run, and print its test metrics"),
    "evaluate": Command("evaluate", "Score a run on its test set or on another table"),
    "predict": Command("predict", "Write predictions or embeddings for new inputs"),
    "suggest": Command("suggest", "Select the samples to label next"),
    "audit": Command("audit", "Rank labels by how likely they are to be wrong"),
    "explain": Command("explain", "Write a page that shows the evidence for predictions"),
    "export": Command("export", "Write a model as an ONNX graph"),
    "sweep": Command("sweep", "Run a grid of configs"),
    "report": Command("report", "Write the report on a run, a sweep or rounds of labeling"),
}


def _create_parser() -> argparse.ArgumentParser:
    command_lines = [f"  {name:10}{command.summary}" for name, command in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        "rankmatch",
        usage="rankmatch [--help] [--version] COMMAND [FLAGS]",
        description="\n".join(["commands (COMMAND --help lists the flags):", *command_lines]),
        epilog=cli.read_config_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    return parser


def main(arguments: Sequence[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        command = look_up_option("command", arguments[0], COMMANDS)
        importlib.import_module(f"rankmatch_jax.{command.module_name}").main(arguments[1:])
        return
    parser = _create_parser()
    if not parser.parse_known_args(arguments[:1])[0].version:
        parser.error(f"expected a command as the first argument: {', '.join(COMMANDS)}")
    from importlib import metadata

    print(f"rankmatch {metadata.version('rankmatch-jax')}")


def run_console_script() -> None:
    """Runs `main`. As under `python -m`, plugins can be imported from the current directory."""
    sys.path.append(os.getcwd())  # Last, so that a file there never shadows an installed module.
    cli.run_command(main)


if __name__ == "__main__":
    cli.run_command(main)
