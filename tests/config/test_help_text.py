"""Checks `config/help.txt`, which `--help` prints, against the schema and the registries.

`python -m tests.config.test_help_text` rewrites that file.
"""

import ast
import inspect
import textwrap
import typing

from rankmatch_jax.config import components, loading, recipes, schema
from rankmatch_jax.networks import registry
from rankmatch_jax.utils import cli

LINE_WIDTH = 100
RECIPE_DESCRIPTIONS = {
    "quick": "A Gaussian-process probe on frozen features; trains no network",
    "default": "The probe as a teacher, in an ensemble with a small student network",
    "large": "A larger encoder for the probe, and a ViT with LoRA as the student; for a GPU",
    "paper": "The settings of the RankMatch and CLSS papers",
    "compact": "A small network that is distilled from the probe, and predicts without it",
}


def format_entries(title, descriptions):
    """Formats a titled list of names, with the descriptions aligned and wrapped."""
    width = max(map(len, descriptions)) + 4
    lines = [
        textwrap.fill(
            text, LINE_WIDTH, initial_indent=f"  {name}".ljust(width), subsequent_indent=" " * width
        )
        for name, text in descriptions.items()
    ]
    return "\n".join([f"{title}:", *lines])


def get_summary(docstring):
    return " ".join(docstring.partition("\n\n")[0].replace("`", "").split()).removesuffix(".")


def describe_config_files(directory):
    return {
        path.stem: get_summary(ast.get_docstring(ast.parse(path.read_text())))
        for path in sorted(directory.glob("*.py"))
    }


def describe_backbone(backbone):
    weights = backbone.weights and f"weights from {backbone.weights.partition('@')[0]}"
    return f"{type(backbone.module).__name__}, {weights or 'not pretrained'}"


def format_type(value_type):
    origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
    if origin is typing.Literal:
        return "|".join(arguments)
    if origin is tuple:
        return ",".join("..." if item is ... else format_type(item) for item in arguments)
    return "|".join(map(format_type, arguments)) if origin else value_type.__name__


def format_key(key, spec):
    default = ",".join(map(str, spec.default)) if isinstance(spec.default, tuple) else spec.default
    type_name = "path" if spec.is_path else format_type(spec.value_type)
    meaning = textwrap.indent(textwrap.fill(spec.description, LINE_WIDTH - 6), " " * 6)
    default_text = "unset" if default in (None, "") else default
    return f"  {key} ({type_name}; default: {default_text})\n{meaning}"


def format_help_text():
    recipe_names = typing.get_args(schema.KEYS["recipe"].value_type)
    sections = {
        "recipes (--config.recipe=NAME)": {n: RECIPE_DESCRIPTIONS[n] for n in recipe_names},
        "methods (--config.method=NAME, or module:Class)": {
            name: get_summary(inspect.getmodule(components.find_method_class(name)).__doc__)
            for name in (recipes.PROBE, *schema.LEARNERS)
        },
        "backbones (--config.model.backbone=NAME, or a Hugging Face name)": {
            name: describe_backbone(backbone) for name, backbone in registry.BACKBONES.items()
        },
        "shipped configs (train --config=NAME)": describe_config_files(loading.CONFIG_DIRECTORY),
        "shipped sweeps (sweep --config=NAME)": describe_config_files(
            loading.CONFIG_DIRECTORY / "sweeps"
        ),
    }
    key_lines = [
        "keys (--config.KEY=VALUE; the config file and the recipe override these defaults):",
        *(format_key(key, spec) for key, spec in schema.KEYS.items()),
    ]
    blocks = [format_entries(title, entries) for title, entries in sections.items()]
    return "\n\n".join([*blocks, "\n".join(key_lines)]) + "\n"


def test_config_help_equals_schema():
    assert cli.read_config_help() == format_help_text()


if __name__ == "__main__":
    cli.CONFIG_HELP_PATH.write_text(format_help_text(), "utf-8")
