"""The type, range, default and description of every config key."""

import ast
import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from rankmatch_jax.config.descriptions import KEY_DESCRIPTIONS
from rankmatch_jax.data.config import DataConfig, SplitConfig
from rankmatch_jax.learners.network import PreprocessingConfig
from rankmatch_jax.learners.ridge import RidgeLearner
from rankmatch_jax.learners.solvers import SOLVERS
from rankmatch_jax.methods import METHODS
from rankmatch_jax.networks.layers import Precision
from rankmatch_jax.training.config import AugmentConfig, TrainConfig
from rankmatch_jax.utils import plugins
from rankmatch_jax.utils.errors import UserError, make_unknown_name_error
from rankmatch_jax.utils.field_types import Fraction, NonNegativeInt, PathString, Range

T = TypeVar("T")
Settings = Mapping[str, Any]  # Values by dotted key.


@dataclasses.dataclass(frozen=True)
class RunConfig:
    method: str | None = None
    recipe: Literal["quick", "default", "compact", "large", "paper"] = "default"
    seed: NonNegativeInt = 1


@dataclasses.dataclass(frozen=True)
class UnlabeledSetConfig:
    pool_size: NonNegativeInt = 3000


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The keys under `model`, which select the backbone, the teacher and their settings."""

    backbone: str = "mlp"
    weights: str | None = None
    init: PathString | None = None
    image_size: tuple[int, ...] | int = 224
    resize: Literal["stretch", "pad", "crop"] | None = None
    frozen_layers: NonNegativeInt = 0
    lora_rank: NonNegativeInt = 0
    cached: bool = False
    grid_weight: float = 1.0
    neighbors: NonNegativeInt = 30
    teacher: str = "none"
    teacher_weights: str | None = None
    student_share: Fraction | None = None
    hidden: tuple[int, ...] = (100, 100)
    init_std: float | None = None
    precision: Precision = "auto"


@dataclasses.dataclass(frozen=True)
class ProbeConfig:
    text: bool = True
    loss: Literal["absolute", "squared"] = "absolute"


@dataclasses.dataclass(frozen=True)
class TrainOptionsConfig:
    """The keys under `train` that are not fields of `TrainConfig`."""

    epochs: float = 30.0
    min_steps: int = 1
    max_steps: int = 10_000_000
    distillation: float = 1.0
    min_improvement: Fraction = 0.0
    stop_rejected_student: bool = False
    keep_checkpoints: int = 2
    time_limit: float | None = None


class KeySpec(NamedTuple):
    """A key's type and default, the range of its numbers, whether it is a path, and its meaning."""

    value_type: Any
    default: Any
    limits: Range | None = None
    is_path: bool = False
    description: str = ""


def _make_key_spec(annotation: Any, default: Any, is_plugin: bool) -> KeySpec | None:
    """Returns the spec of a dataclass field, or None if its type cannot be parsed from text."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    value_type, metadata = annotation, None
    if typing.get_origin(annotation) is Annotated:
        value_type, metadata = typing.get_args(annotation)
    is_tuple = typing.get_origin(value_type) is tuple
    item_type = typing.get_args(value_type)[0] if is_tuple else value_type
    if item_type not in (int, float, bool, str) and typing.get_origin(item_type) is not Literal:
        return None
    default_limits = None if is_plugin else {int: Range(1), float: Range(0)}.get(item_type)
    return KeySpec(
        value_type=value_type,
        default=default,
        limits=metadata if isinstance(metadata, Range) else default_limits,
        is_path=isinstance(metadata, str),
    )


def _list_fields(cls: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


def list_field_names(cls: type) -> list[str]:
    """Returns the names of the fields of `cls`; none if it is not a dataclass."""
    return [field.name for field in _list_fields(cls)]


def get_key_specs(section: str, cls: Any, is_plugin: bool = False) -> dict[str, KeySpec]:
    """Derives config keys from the fields of a dataclass.

    Args:
      section: The prefix of the keys, such as `train`; empty for top-level keys.
      cls: The dataclass. Any other object has no keys.
      is_plugin: If true, numbers have no implicit range, and Linen's own fields are skipped.

    Returns:
      Specs by dotted key.
    """
    specs = {}
    for field in _list_fields(cls):
        default = None if field.default is dataclasses.MISSING else field.default
        annotation = type(default) if isinstance(field.type, str) else field.type
        spec = _make_key_spec(annotation, default, is_plugin)
        if spec and not (is_plugin and field.name in ("parent", "name")):
            specs[f"{section}.{field.name}".lstrip(".")] = spec
    return specs


# The values of `method` other than "probe": network methods, solvers and other learners.
LEARNERS: dict[str, type] = METHODS | SOLVERS | {"ridge": RidgeLearner}
SECTIONS: dict[str, tuple[type, ...]] = {
    "": (RunConfig,),
    "data": (DataConfig, SplitConfig, PreprocessingConfig, UnlabeledSetConfig),
    "model": (ModelConfig,),
    "probe": (ProbeConfig,),
    "train": (TrainConfig, TrainOptionsConfig),
    "augment": (AugmentConfig,),
} | {name: (learner,) for name, learner in LEARNERS.items()}
KEYS = {
    key: spec._replace(description=KEY_DESCRIPTIONS.get(key, ""))
    for section, classes in SECTIONS.items()
    for cls in classes
    for key, spec in get_key_specs(section, cls).items()
}
# The keys whose value can be a plugin, written as `module:Name`.
PLUGIN_KEYS = ("method", "model.backbone", "data.name")


def get_plugin_key_specs(settings: Settings) -> dict[str, KeySpec]:
    """Returns the specs of the keys of the plugins that `settings` names."""
    specs: dict[str, KeySpec] = {}
    for name in filter(plugins.is_plugin, (settings.get(key, "") for key in PLUGIN_KEYS)):
        section = plugins.get_config_prefix(name)
        specs |= get_key_specs(section, plugins.load_plugin(name), is_plugin=True)
    return specs


def get_value(settings: Settings, key: str) -> Any:
    """Returns the value of `key` in `settings`, or else its default in the schema."""
    return settings.get(key, KEYS[key].default)


def fill_defaults(settings: Settings, defaults: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Returns a value for every key: from `settings`, else `defaults`, else the schema."""
    specs = KEYS | get_plugin_key_specs(settings)
    return {key: spec.default for key, spec in specs.items()} | {**defaults, **settings}


def build_dataclass(cls: type[T], section: str, settings: Settings, **fields: Any) -> T:
    """Builds a dataclass from the keys of one section.

    Args:
      cls: The dataclass.
      section: The prefix of its keys.
      settings: Values by dotted key. A field whose key is absent or None keeps its default.
      **fields: Field values that override `settings`.

    Returns:
      The instance.
    """
    for field in _list_fields(cls):
        key = f"{section}.{field.name}"
        if key in settings and (settings[key] is not None or field.default is dataclasses.MISSING):
            fields.setdefault(field.name, settings[key])
    return cls(**fields)


def normalize_key(key: str, plugin_specs: Mapping[str, KeySpec]) -> str:
    """Converts a plugin's `ClassName.field` to `class_name.field`. Other keys are unchanged."""
    section, _, field = key.rpartition(".")
    normalized_key = f"{plugins.get_config_prefix(section)}.{field}"
    return normalized_key if normalized_key in plugin_specs else key


def _convert_value(value: Any, value_type: Any) -> Any:
    if typing.get_origin(value_type) is tuple:
        if isinstance(value, str):
            is_literal = value.startswith(("(", "[")) and value.endswith((")", "]"))
            value = ast.literal_eval(value) if is_literal else filter(None, value.split(","))
        items = [value] if isinstance(value, str | numbers.Real) else value
        return tuple(_convert_value(item, typing.get_args(value_type)[0]) for item in items)
    if value_type is bool:
        return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]
    if value_type not in (int, float):
        return (str(value) if isinstance(value, int | float) else os.fspath(value)).strip()
    number = float(value)
    if not math.isfinite(number) or value_type(number) != number or isinstance(value, bool):
        raise ValueError(value)
    return value_type(number)


def _normalize_image_size(sides: tuple[int, ...]) -> int | tuple[int, ...]:
    """Returns the side of a square, or `(height, width)`."""
    if len(sides) not in (1, 2):
        raise UserError(f"model.image_size is {sides}. Expected one number, or HEIGHT,WIDTH.")
    return sides[0] if len(set(sides)) == 1 else sides


def find_key_spec(key: str, plugin_specs: Mapping[str, KeySpec]) -> KeySpec:
    """Returns the spec of `key`, or raises a `UserError` that suggests the nearest key."""
    spec = plugin_specs.get(key) or KEYS.get(key)
    if spec is None:
        all_keys = [*KEYS, *plugin_specs]
        suffix_matches = [candidate for candidate in all_keys if candidate.endswith(f".{key}")]
        raise make_unknown_name_error("config key", key, suffix_matches or all_keys)
    return spec


def parse_value(key: str, value: Any, plugin_specs: Mapping[str, KeySpec] = {}) -> Any:
    """Converts a value to the type of its key, and checks its range.

    Args:
      key: The dotted key.
      value: Text from the command line, or a Python value.
      plugin_specs: The specs of the keys that plugins add.

    Returns:
      The converted value, or None if the key is unset.
    """
    spec = find_key_spec(key, plugin_specs)
    value_type, limits = spec.value_type, spec.limits
    is_none_text = isinstance(value, str) and value == "None" and value_type != tuple[str, ...]
    if value is None or is_none_text:
        return None
    if key in ("data.image_column", "data.image_pattern") and isinstance(value, list | tuple):
        value = ",".join(map(str, value))  # One header may contain a comma, so these stay text.
    try:
        converted = _convert_value(value, value_type)
    except (ValueError, TypeError, KeyError, SyntaxError):
        type_name = "int, or HEIGHT,WIDTH" if key == "model.image_size" else value_type.__name__
        raise UserError(f"{key} must be of type {type_name}, not {value!r}.") from None
    if typing.get_origin(value_type) is Literal and converted not in typing.get_args(value_type):
        raise make_unknown_name_error(key, converted, typing.get_args(value_type))
    for number in converted if isinstance(converted, tuple) else [converted]:
        if limits and number < limits.low:
            raise UserError(f"{key} must be at least {limits.low}, not {number}.")
        if limits and number > limits.high:
            raise UserError(f"{key} must be between {limits.low} and {limits.high}, not {number}.")
    return _normalize_image_size(converted) if key == "model.image_size" else converted
