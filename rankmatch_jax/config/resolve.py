"""Resolves the user's settings into the complete config of a run.

A key takes the first of: the user's value, the config file's, a value derived from other keys, the
recipe's, and the schema's default. The result has exactly the keys that affect the run. In this
module, `settings` are the keys that are set explicitly, and `values` has a value for every key.
"""

import math
import types
from collections.abc import Collection
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from rankmatch_jax.config import loading, recipes, schema
from rankmatch_jax.config.components import (
    NO_COMPONENTS,
    USER_PROVIDED,
    DatasetInfo,
    UserComponents,
    build_method,
    find_backbone,
    find_method_class,
    find_teacher_backbones,
)
from rankmatch_jax.config.recipes import COMPACT, PROBE
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data.config import DataConfig, SplitConfig
from rankmatch_jax.learners.augmentation_selection import STRONG_AUGMENTATIONS, WEAK_AUGMENTATIONS
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.learners.solvers.base import Solver
from rankmatch_jax.methods import Method
from rankmatch_jax.methods.interface import has_unlabeled_view
from rankmatch_jax.networks import registry
from rankmatch_jax.networks.registry import Backbone
from rankmatch_jax.networks.vit import ViT
from rankmatch_jax.tasks import DISTRIBUTION, TASKS
from rankmatch_jax.training.config import TrainConfig
from rankmatch_jax.utils import plugins
from rankmatch_jax.utils.errors import UserError

_RUN_KEYS = (
    "recipe",
    "seed",
    "train.keep_checkpoints",
    "train.time_limit",
    *schema.get_key_specs("data", DataConfig),
    *schema.get_key_specs("data", SplitConfig),
)
_SPATIAL_KEYS = ("model.cached", "model.image_size", "data.memory_gb", "augment.flip")
_NETWORK_KEYS_BY_MODALITY = {
    "vector": ("data.scale_inputs", "augment.noise", "augment.drop"),
    "volume": _SPATIAL_KEYS,
    "image": (
        *_SPATIAL_KEYS,
        *(f"augment.{name}" for name in ("shift", "operations", *STRONG_AUGMENTATIONS)),
    ),
}
_KEY_BY_BACKBONE_FIELD = {
    "hidden": "model.hidden",
    "frozen_layer_count": "model.frozen_layers",
}


def _select_keys(values: Settings, *keys: str) -> dict[str, Any]:
    return {key: values[key] for key in keys}


def _select_section(values: Settings, name: str, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Returns the keys of the method or plugin `name`, except the fields in `exclude`."""
    is_plugin = plugins.is_plugin(name)
    cls = plugins.load_plugin(name) if is_plugin else schema.LEARNERS.get(name)
    keys = schema.get_key_specs(plugins.get_config_prefix(name), cls, is_plugin)
    return {key: values[key] for key in keys if key.rpartition(".")[2] not in exclude}


def _defaults_to_slices(settings: Settings) -> bool:
    """Returns whether volumes take the defaults of a pretrained 2D backbone, or of a 3D network."""
    has_own_weights = "model.weights" in settings or "model.teacher_weights" in settings
    if has_own_weights or settings.get("recipe") == "paper":
        return False
    name = settings.get("model.backbone")
    if name in registry.BACKBONES:
        is_frozen = settings.get("recipe") == "quick" or settings.get("model.cached", False)
        return is_frozen or isinstance(registry.BACKBONES[name].module, ViT)
    return name is None or not (name == USER_PROVIDED or plugins.is_plugin(name))


def _get_recipe_defaults(
    table: recipes.DefaultsTable, settings: Settings, info: DatasetInfo
) -> dict[str, Any]:
    recipe = schema.get_value(settings, "recipe")
    # Every task that predicts probabilities takes the defaults of label distributions.
    task = info.task if info.task.is_regression else DISTRIBUTION
    is_sliced = info.is_volume and _defaults_to_slices(settings)
    modality = "slices" if is_sliced else info.modality
    return recipes.look_up_defaults(table, recipe, task.name, modality)


def _get_pool_defaults(settings: Settings, info: DatasetInfo) -> dict[str, Any]:
    """Returns the recipe's `data.pool_size` for a probe, if that depends on the data."""
    recipe = schema.get_value(settings, "recipe")
    if recipe == COMPACT:
        return {"data.pool_size": info.labeled_count + info.unlabeled_count}
    if info.is_vector or recipe not in ("quick", "default"):
        return {}
    size = max(recipes.POOL_SIZE_PER_LABEL * info.labeled_count, recipes.MIN_POOL_SIZE)
    return {"data.pool_size": min(size, schema.KEYS["data.pool_size"].default)}


def _resolve_encoder(settings: Settings, values: Settings) -> dict[str, Any]:
    """Returns the keys of `model.backbone` as a frozen encoder, with its revision pinned."""
    backbone = registry.find_backbone(values["model.backbone"], values["model.weights"])
    return _select_keys(values, "model.backbone", "model.precision") | {
        "model.weights": backbone.weights or "none",
        "model.image_size": settings.get("model.image_size", backbone.image_size),
    }


def _resolve_teacher(values: Settings) -> dict[str, Any]:
    weights = find_teacher_backbones(values)[0].weights or "none"
    return _select_keys(values, "model.teacher", "model.precision") | {
        "model.teacher_weights": weights
    }


def _list_probe_keys(info: DatasetInfo, uses_unlabeled: bool) -> list[str]:
    keys = ["model.neighbors", "data.pool_size"] if uses_unlabeled else []
    if not info.is_vector:
        keys.append("model.grid_weight")
    if info.task.is_regression:
        keys += ["probe.loss", "data.compress_targets"]
    elif info.task.is_distribution and not info.is_vector:
        keys.append("probe.text")
    return keys


def _resolve_probe(settings: Settings, info: DatasetInfo, method_name: str) -> dict[str, Any]:
    """Resolves the probe alone. With `method=supervised` it uses no unlabeled samples."""
    defaults = _get_recipe_defaults(recipes.PROBE_DEFAULTS, settings, info)
    values = schema.fill_defaults(settings, defaults | _get_pool_defaults(settings, info))
    is_supervised = method_name == "supervised"
    config = _select_keys(values, "model.cached", *_list_probe_keys(info, not is_supervised))
    config["method"] = method_name if is_supervised else PROBE
    if info.is_vector:
        return config
    if values["model.teacher"] != "none":
        return config | _resolve_teacher(values)
    return config | _resolve_encoder(settings, values)


def _resolve_solver(settings: Settings, info: DatasetInfo, cls: type[Solver]) -> dict[str, Any]:
    """Resolves a solver. Its tuned parameter is None if cross-validation is to choose it."""
    values = schema.fill_defaults(
        settings,
        _get_recipe_defaults(recipes.BASELINE_DEFAULTS, settings, info)
        | _get_recipe_defaults(recipes.SOLVER_DEFAULTS, settings, info),
    )
    config = _select_section(values, values["method"])
    tuned_key = f"{plugins.get_config_prefix(values['method'])}.{cls.tuned_parameter}"
    if values["recipe"] != "paper" and tuned_key not in settings:
        config[tuned_key] = None
    if info.is_vector:
        return config
    if not values["model.cached"]:
        raise UserError(
            f"method={values['method']} reads frozen features, so model.cached=False is invalid."
            " Expected model.cached=True."
        )
    config |= _select_keys(values, "model.cached", "data.pool_size")
    return config | _resolve_encoder(settings, values)


def _resolve_other_learner(settings: Settings, info: DatasetInfo, cls: type) -> dict[str, Any]:
    """Resolves the ridge or a plugin learner, whose `encoder` and `seed` come from the run."""
    defaults = _get_recipe_defaults(recipes.BASELINE_DEFAULTS, settings, info)
    values = schema.fill_defaults(settings, defaults)
    config = _select_section(values, values["method"], exclude=("seed", "encoder"))
    if info.is_vector or "encoder" not in schema.list_field_names(cls):
        return config
    if settings.get("model.cached"):  # The features of an encoder are always cached.
        config["model.cached"] = True
    return config | _resolve_encoder(settings, values)


def _merge_network_defaults(settings: Settings, info: DatasetInfo) -> dict[str, Any]:
    """Returns the recipe's defaults for a network and, if it has a teacher, for a student."""
    defaults = _get_recipe_defaults(recipes.NETWORK_DEFAULTS, settings, info)
    # By default, a backbone that the user names or initializes randomly has no teacher.
    is_custom = "model.backbone" in settings or settings.get("model.weights") == "none"
    is_compact = settings.get("recipe") == COMPACT
    # A compact network keeps its teacher, unless it is the baseline on the labels alone.
    if settings["method"] == "supervised" if is_compact else is_custom:
        defaults["model.teacher"] = "none"
    if schema.get_value({**defaults, **settings}, "model.teacher") != "none":
        defaults |= _get_recipe_defaults(recipes.STUDENT_DEFAULTS, settings, info)
        defaults |= _get_pool_defaults(settings, info)
    if is_custom:
        defaults.pop("model.frozen_layers", None)
    if "train.epochs" in settings:
        for key in ("train.steps", "train.min_steps", "train.max_steps"):
            defaults.pop(key, None)
    if "train.steps" in settings:
        defaults.pop("train.min_improvement", None)
        defaults.pop("train.stop_rejected_student", None)
    if "train.checkpoint_every" in settings:
        defaults.pop("train.keep_checkpoints", None)
    return defaults


def _resolve_backbone(values: Settings, backbone: Backbone) -> dict[str, Any]:
    keys = [key for field, key in _KEY_BY_BACKBONE_FIELD.items() if backbone.has_field(field)]
    config = _select_keys(values, "model.backbone", "model.init", "model.init_std", *keys)
    if isinstance(backbone.module, ViT) or values["model.lora_rank"]:
        config["model.lora_rank"] = values["model.lora_rank"]
    if plugins.is_plugin(backbone.name):
        return config | _select_section(values, backbone.name)
    if backbone.name == USER_PROVIDED:
        return config
    if backbone.has_field("precision"):
        config["model.precision"] = values["model.precision"]
    return config | {"model.weights": backbone.weights or "none"}


def _resolve_schedule(settings: Settings, defaults: Settings, info: DatasetInfo) -> dict[str, Any]:
    """Returns the keys that are derived from the batch size and the number of samples."""
    explicit = {**defaults, **settings}
    values = schema.fill_defaults(explicit)
    batch_size = values["train.batch_size"]
    unlabeled_batch_size = explicit.get("train.unlabeled_batch_size", batch_size or 32)
    config = {"train.unlabeled_batch_size": unlabeled_batch_size}
    steps = explicit.get("train.steps")
    if steps is None:
        max_steps, unlabeled_count = values["train.max_steps"], info.unlabeled_count
        if values["recipe"] == COMPACT and values["method"] == "supervised":
            unlabeled_count = 0
        if values["model.teacher"] != "none" and not info.is_vector:
            unlabeled_count = min(unlabeled_count, values["data.pool_size"])
            is_length_set = "train.max_steps" in settings or "train.epochs" in settings
            if info.is_image and batch_size and not is_length_set:
                labeled_steps = recipes.MIN_LABELED_EPOCHS * info.labeled_count // batch_size
                labeled_steps = min(labeled_steps, recipes.MAX_STUDENT_STEPS)
                max_steps = max(defaults.get("train.max_steps", 1), labeled_steps)
        # An epoch is one pass over the unlabeled or the labeled samples, whichever is longer.
        steps_per_epoch = max(
            unlabeled_count / unlabeled_batch_size,
            info.labeled_count / (batch_size or info.labeled_count or 1),
        )
        steps = math.ceil(values["train.epochs"] * steps_per_epoch)
        if steps > 1000:  # A multiple of 100 divides into equal logging intervals.
            steps = round(steps, -2)
        steps = min(max(steps, values["train.min_steps"]), max_steps)
        config |= _select_keys(values, "train.epochs", "train.min_steps")
        config["train.max_steps"] = max_steps
    log_every = explicit.get("train.log_every", max(steps // 100, 1))
    checkpoint_every = log_every * (50 if info.is_vector else 10)
    return config | {
        "train.steps": steps,
        "train.log_every": log_every,
        "train.checkpoint_every": explicit.get("train.checkpoint_every", checkpoint_every),
    }


def _list_network_keys(info: DatasetInfo, method: Method, backbone: Backbone) -> list[str]:
    keys = [*schema.get_key_specs("train", TrainConfig), *_NETWORK_KEYS_BY_MODALITY[info.modality]]
    keys += ["train.keep_checkpoints", "model.teacher", "augment.enabled", "augment.labeled"]
    if info.task.is_regression:
        keys += ["data.scale_targets", "data.compress_targets"]
    if not backbone.has_field("hidden"):
        keys.remove("train.sparsity")
    if not has_unlabeled_view(method):
        keys.remove("train.unlabeled_weight")
    return keys


def _list_active_augmentation_keys(config: Settings, method: Method) -> list[str]:
    """Returns the keys of the image or volume augmentations that training would apply."""
    strengths = {view.augment for view in method.plan().views.values()}
    names: tuple[str, ...] = WEAK_AUGMENTATIONS
    if "strong" in (*strengths, config["augment.labeled"]):
        names += STRONG_AUGMENTATIONS
    keys = [f"augment.{name}" for name in names]
    return [key for key in keys if config["augment.enabled"] and config.get(key)]


def _resolve_network(
    settings: Settings, info: DatasetInfo, components: UserComponents
) -> dict[str, Any]:
    """Resolves a network and its teacher. An augmentation is None if the labels select it."""
    defaults = _merge_network_defaults(settings, info)
    values = schema.fill_defaults(settings, defaults)
    method, backbone = build_method(values, components), find_backbone(values, components)
    if method.plan().mixup is not None:  # Mixup replaces the strong view.
        defaults["augment.labeled"] = "weak"
    if isinstance(backbone.module, ViT):
        defaults["model.image_size"] = backbone.image_size
        defaults |= _get_recipe_defaults(recipes.TRANSFORMER_DEFAULTS, settings, info)
        if backbone.weights:
            table = recipes.PRETRAINED_TRANSFORMER_DEFAULTS
            defaults |= _get_recipe_defaults(table, settings, info)
        values = schema.fill_defaults(settings, defaults)
        if values["model.lora_rank"]:
            defaults |= _get_recipe_defaults(recipes.LORA_DEFAULTS, settings, info)
        elif backbone.weights and values["model.frozen_layers"] <= backbone.module.depth:
            defaults |= _get_recipe_defaults(recipes.FINE_TUNING_DEFAULTS, settings, info)
    values = schema.fill_defaults(settings, defaults)

    config = _select_keys(values, *_list_network_keys(info, method, backbone))
    config |= _select_section(values, values["method"])
    config |= _resolve_backbone(values, backbone)
    config |= _resolve_schedule(settings, defaults, info)
    unused_keys = ["fixmatch.confidence", "mixmatch.temperature"]
    if info.task.is_categorical:
        unused_keys = ["fixmatch.keep"]
    if values["train.optimizer"] != "sgd":
        unused_keys += ["train.momentum", "train.nesterov"]
    config = {key: value for key, value in config.items() if key not in unused_keys}
    selects_augmentations = values["recipe"] != "paper"
    if values["model.teacher"] != "none":
        selects_augmentations = info.is_image
        probe_keys = _list_probe_keys(info, has_unlabeled_view(method))
        keys = ["model.student_share", "train.stop_rejected_student"]
        if values["recipe"] == COMPACT:
            keys = ["train.min_improvement"]
        config |= _select_keys(values, "train.distillation", *keys, *probe_keys)
        if not info.is_vector:
            config |= _select_keys(values, "data.pool_size") | _resolve_teacher(values)
    if selects_augmentations:
        active_keys = _list_active_augmentation_keys(config, method)
        config |= {key: None for key in active_keys if key not in {**defaults, **settings}}
    return config


def _resolve_learner(
    settings: Settings, info: DatasetInfo, components: UserComponents
) -> dict[str, Any]:
    is_probe_only = settings.get("recipe") == "quick" or (
        not info.is_vector and settings.get("model.cached")
    )
    name = settings.get("method", PROBE if is_probe_only else info.task.default_method)
    settings, cls = {**settings, "method": name}, find_method_class(name, components)
    if not info.task.is_supported_by(getattr(cls, "tasks", TASKS)):
        learners: Settings = schema.LEARNERS
        supported = [key for key, cls in learners.items() if info.task.is_supported_by(cls.tasks)]
        raise UserError(
            f"method={name} does not support data.task={info.task.name}. Choose from:"
            f" {', '.join(supported)}."
        )
    if isinstance(components.method, Learner):
        config = {}
    elif issubclass(cls, Solver):
        config = _resolve_solver(settings, info, cls)
    elif issubclass(cls, Learner) and cls is not GaussianProcessProbe:
        config = _resolve_other_learner(settings, info, cls)
    elif is_probe_only or cls is GaussianProcessProbe:
        config = _resolve_probe(settings, info, name)
    else:
        config = _resolve_network(settings, info, components)
    return {"method": name} | config


def resolve_settings(
    settings: Settings, dataset_info: DatasetInfo, components: UserComponents = NO_COMPONENTS
) -> Settings:
    """Computes the value of every key that affects a run. It modifies none of its arguments.

    Args:
      settings: The explicit settings, from `loading.parse_settings`.
      dataset_info: The task, the modality and the sample counts of the training set.
      components: The objects that were passed in place of `method` or `model.backbone`.

    Returns:
      A read-only mapping by dotted key, which a run stores as `config.json`.
    """
    values = schema.fill_defaults(settings)
    config = _select_keys(values, *_RUN_KEYS) | {"data.task": dataset_info.task.name}
    if dataset_info.is_image:
        config["model.resize"] = values["model.resize"]
    if plugins.is_plugin(values["data.name"]):
        config |= _select_section(values, values["data.name"])
    return types.MappingProxyType(config | _resolve_learner(settings, dataset_info, components))


def resolve_config(config: ConfigDict | Settings, dataset_info: DatasetInfo) -> FrozenConfigDict:
    """Returns the complete config that `train` would use, as an immutable `ConfigDict`.

    Args:
      config: A config from `get_config`, or values by dotted key.
      dataset_info: The task, the modality and the sample counts of the training set.

    Returns:
      The keys that affect the run. None marks a value that is chosen from the labels, or unset.
    """
    resolved = resolve_settings(loading.parse_settings(config), dataset_info)
    return FrozenConfigDict(loading.unflatten_config(resolved))
