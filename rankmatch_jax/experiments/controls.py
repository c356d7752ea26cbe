"""Adds a control run to a sweep for each run of a semi-supervised method."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from rankmatch_jax.config import components, schema
from rankmatch_jax.config.loading import apply_overrides, flatten_config, parse_settings
from rankmatch_jax.methods.interface import has_unlabeled_view

CONTROL_KEY = "train.unlabeled_weight"
CONTROL_SUFFIX = ",control"


def _needs_control(config: ConfigDict) -> bool:
    """Returns whether the run trains a network with unlabeled loss terms of its method."""
    values = schema.fill_defaults(parse_settings(config))
    if values["recipe"] == "quick" or values["model.cached"] or not values[CONTROL_KEY]:
        return False
    if values["method"] is None:  # The default method of each task is semi-supervised.
        return True
    trains_network = hasattr(components.find_method_class(values["method"]), "plan")
    return trains_network and has_unlabeled_view(components.build_method(values))


def _serialize_config(config: ConfigDict) -> str:
    return repr(sorted(flatten_config(config).items()))


def add_controls(runs: Mapping[str, ConfigDict]) -> dict[str, ConfigDict]:
    """Inserts after each semi-supervised run a copy with `train.unlabeled_weight=0`.

    Args:
      runs: Configs by directory name.

    Returns:
      `runs` and the controls that `runs` lacks, each named `NAME,control`.
    """
    seen_configs = {_serialize_config(config) for config in runs.values()}
    extended_runs = {}
    for name, config in runs.items():
        extended_runs[name] = config
        if _needs_control(config):
            control = apply_overrides(config, {CONTROL_KEY: 0})
            if (serialized := _serialize_config(control)) not in seen_configs:
                seen_configs.add(serialized)
                extended_runs[name + CONTROL_SUFFIX] = control
    return extended_runs
