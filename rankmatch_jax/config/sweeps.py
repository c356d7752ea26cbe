"""Expands the grids of a sweep file into the configs of its runs."""

import itertools
import re
import typing
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rankmatch_jax.config import loading, schema
from rankmatch_jax.utils.cache import hash_values
from rankmatch_jax.utils.errors import UserError

MAX_RUNS = 10_000
_PATH_KEYS = ("model.weights", *(key for key, spec in schema.KEYS.items() if spec.is_path))


def _parse_axis(key: str, text: str) -> list[str]:
    """Splits a flag's value at commas, unless `key` takes a path or a tuple."""
    is_tuple = key in schema.KEYS and typing.get_origin(schema.KEYS[key].value_type) is tuple
    return [text] if is_tuple or key in _PATH_KEYS else text.split(",")


def _shorten_path(path: Path) -> str:
    return f"{path.parent.name}_{path.name}" if path.stem == "table" else path.name


def _make_run_name(config_name: str, settings: dict[str, Any]) -> str:
    """Returns a directory name that does not change when values are added to the sweep."""
    assignments = []
    for key, value in settings.items():
        text = _shorten_path(Path(value)) if key in _PATH_KEYS and value else value
        assignments.append(f"{key.removeprefix('data.')}={text}")
    components = (Path(config_name).stem, ",".join(assignments) or "run")
    name = "/".join(re.sub(r"[^\w.,=-]", "_", component) for component in components)
    return name if len(name) < 200 else f"{name[:190]}-{hash_values([name])[:8]}"


def expand_sweep(sweep: str, settings: dict[str, str]) -> dict[str, ConfigDict]:
    """Lists the runs of a sweep.

    The file's `get_sweep()` returns a list of grids. A grid names its base config under "config",
    and maps keys to a value or to a list of values. Each combination of values is a run.

    Args:
      sweep: The name or path of the sweep file, with an optional `:key=value,...` suffix.
      settings: Comma-separated values by dotted key, which override those of every grid.

    Returns:
      Configs by directory name.
    """
    file_name, _, variant = sweep.partition(":")
    overrides = loading.parse_variant(variant) | settings
    path = loading.find_config_file(file_name, loading.CONFIG_DIRECTORY / "sweeps")
    runs = dict[str, ConfigDict]()
    for grid in loading.call_config_function(path, "get_sweep"):
        axes = {key: value if isinstance(value, list) else [value] for key, value in grid.items()}
        axes |= {key: _parse_axis(key, text) for key, text in overrides.items()}
        if "config" not in axes:
            raise UserError(f"A grid in {path} has no key 'config', which names its base config.")
        base_configs = {name: loading.get_config(name) for name in axes["config"]}
        plugin_settings = [{key: name} for key in schema.PLUGIN_KEYS for name in axes.get(key, ())]
        plugin_specs: dict[str, schema.KeySpec] = {}
        for item in (*plugin_settings, *base_configs.values()):
            plugin_specs |= schema.get_plugin_key_specs(loading.flatten_config(item))
        axes = {schema.normalize_key(key, plugin_specs): values for key, values in axes.items()}
        named_keys = {key for key in axes if len(axes[key]) > 1} | (grid.keys() - {"data.dir"})
        for values in itertools.product(*axes.values()):
            point = dict(sorted(zip(axes, values, strict=True)))
            base_name = point.pop("config")
            base_config = base_configs[base_name]
            active_specs = schema.get_plugin_key_specs(loading.flatten_config(base_config) | point)
            point = {
                key: schema.parse_value(key, value, plugin_specs)
                for key, value in point.items()
                if key in active_specs or key not in plugin_specs
            }
            name = _make_run_name(base_name, {k: v for k, v in point.items() if k in named_keys})
            config = loading.apply_overrides(base_config, point)
            if runs.setdefault(name, config) != config:
                runs[f"{name}-{hash_values([base_name, point])[:8]}"] = config
            if len(runs) > MAX_RUNS:
                raise UserError(f"The sweep {path} exceeds the limit of {MAX_RUNS:,} runs.")
    return runs
