"""Loads config files, and applies variants and overrides to them."""

import json
import os
import re
import runpy
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from rankmatch_jax.config import schema
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.utils.errors import UserError, look_up_option

# Holds the config file's settings as JSON, to distinguish them from the user's overrides.
FILE_SETTINGS_KEY = "defined"

# Recipes set these keys. A stored config that lacks one was trained with the schema's default.
_OPTIONAL_STORED_KEYS = (
    "model.lora_rank",
    "train.layer_decay",
    "train.warmup_fraction",
    "train.clip_norm",
)

# A wheel has the configs inside the package, and a checkout has them beside it.
CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
if not CONFIG_DIRECTORY.is_dir():
    CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def flatten_config(config: ConfigDict | Settings) -> dict[str, Any]:
    """Returns the values of a nested config by dotted key."""
    nested = config.to_dict() if isinstance(config, ConfigDict) else dict(config)
    return traverse_util.flatten_dict(nested, sep=".")


def unflatten_config(settings: Settings) -> ConfigDict:
    """Returns a locked, nested config from values by dotted key. Types are checked on parsing."""
    return ConfigDict(traverse_util.unflatten_dict(dict(settings), sep="."), type_safe=False).lock()


def apply_overrides(config: ConfigDict, overrides: Settings) -> ConfigDict:
    """Returns a copy of `config` with the parsed values of `overrides`."""
    flat_config = flatten_config(config)
    plugin_specs = schema.get_plugin_key_specs({**flat_config, **overrides})
    for name, value in overrides.items():
        key = schema.normalize_key(name, plugin_specs)
        flat_config[key] = schema.parse_value(key, value, plugin_specs)
    return unflatten_config(dict.fromkeys(plugin_specs) | flat_config)


def _parse_values(settings: Settings, plugin_specs: dict[str, schema.KeySpec]) -> dict[str, Any]:
    """Parses the keys that are set, except `recipes.*`, and makes paths absolute."""
    parsed = {}
    for key, raw_value in settings.items():
        if raw_value is None or key == FILE_SETTINGS_KEY or key.startswith("recipes."):
            continue
        value = schema.parse_value(key, raw_value, plugin_specs)
        if value is not None:
            is_path = schema.find_key_spec(key, plugin_specs).is_path
            parsed[key] = os.path.abspath(os.path.expanduser(value)) if is_path else value
    return parsed


def list_user_keys(config: ConfigDict | Settings) -> list[str]:
    """Returns the keys that are set to a value other than the config file's."""
    flat_config = flatten_config(config)
    plugin_specs = schema.get_plugin_key_specs(flat_config)
    settings = _parse_values(flat_config, plugin_specs)
    file_settings = json.loads(flat_config.get(FILE_SETTINGS_KEY, "{}"))
    file_settings = _parse_values({key: file_settings.get(key) for key in settings}, plugin_specs)
    return sorted(key for key, value in settings.items() if file_settings.get(key) != value)


def parse_settings(config: ConfigDict | Settings) -> dict[str, Any]:
    """Returns the keys that the user or the config file sets, with their parsed values."""
    flat_config = flatten_config(config)
    settings = _parse_values(flat_config, schema.get_plugin_key_specs(flat_config))
    prefix = f"recipes.{schema.get_value(settings, 'recipe')}."
    for key, value in flat_config.items():
        if key.startswith(prefix) and value is not None:
            settings.setdefault(key.removeprefix(prefix), value)
    if "train.epochs" in settings:  # The user's epochs override the config file's steps.
        user_keys = list_user_keys(config)
        if "train.epochs" in user_keys and "train.steps" not in user_keys:
            settings.pop("train.steps", None)
    return settings


def parse_stored_settings(config: Settings) -> dict[str, Any]:
    """Parses a run's `config.json`. Keys that are newer than the run get no value from a recipe."""
    return {key: schema.KEYS[key].default for key in _OPTIONAL_STORED_KEYS} | parse_settings(config)


def parse_variant(variant: str) -> dict[str, str]:
    """Splits text such as `method=fixmatch,data.targets=a,b` into values by key."""
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*[\w.]+=)", variant) if pair]
    for key, separator, _ in pairs:
        if not separator:
            raise UserError(f"'{key}' after the config's name is not of the form key=value.")
    return {key.strip(): value for key, _, value in pairs}


def define(variant: str, settings: Settings, **recipes: Settings) -> ConfigDict:
    """Builds the return value of a config file's `get_config`.

    Args:
      variant: The text after the colon in `--config=file.py:key=value,key=value`.
      settings: Values by dotted key.
      **recipes: Additional values by recipe name, such as a paper's settings for this dataset.

    Returns:
      A locked config with every key. `resolve_config` fills in the keys that are None.
    """
    base: dict[str, Any] = dict.fromkeys(schema.KEYS)
    base[FILE_SETTINGS_KEY] = json.dumps(settings, default=str)
    for name, recipe_settings in recipes.items():
        recipe = schema.parse_value("recipe", name)
        for key, value in recipe_settings.items():
            base[f"recipes.{recipe}.{key}"] = schema.parse_value(key, value)
    return apply_overrides(unflatten_config(base), {**settings, **parse_variant(variant)})


def find_config_file(name: str, directory: Path) -> Path:
    """Returns the file at the path `name`, or else the file of that name in `directory`."""
    path = Path(name)
    if path.is_file():
        return path
    if path.parent.name not in ("", directory.name):
        raise UserError(f"The config file {name} does not exist.")
    return look_up_option("config", path.stem, {file.stem: file for file in directory.glob("*.py")})


def call_config_function(path: Path, function_name: str) -> Any:
    """Runs the Python file at `path`, and calls one of its functions without arguments."""
    namespace = runpy.run_path(str(path)) if path.suffix == ".py" else {}
    if function_name not in namespace:
        raise UserError(f"{path} is not a Python file that defines {function_name}().")
    return namespace[function_name]()


def get_config(name: str, settings: Settings | None = None, **overrides: Any) -> ConfigDict:
    """Loads a config, as in `get_config("raf", {"data.dir": "raf_ml"}, method="fixmatch")`.

    Args:
      name: The name of a shipped config or a path, with an optional `:key=value,...` suffix.
      settings: Values by dotted key, which override the config file's.
      **overrides: Values of top-level keys, which override `settings`.

    Returns:
      A locked config, in which the keys that the recipe decides are None.
    """
    file_name, _, variant = str(name).partition(":")
    config = call_config_function(find_config_file(file_name, CONFIG_DIRECTORY), "get_config")
    return apply_overrides(config, {**parse_variant(variant), **(settings or {}), **overrides})
