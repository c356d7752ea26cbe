"""Builds learners from a resolved config, which these functions only read."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rankmatch_jax.config import resolve, schema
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
from rankmatch_jax.config.recipes import (
    COMPACT,
    DEFAULT_ENCODER,
    MAX_COMPACT_REFERENCE_COUNT,
    PROBE,
)
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.learners.augmentation_selection import STRONG_AUGMENTATIONS, WEAK_AUGMENTATIONS
from rankmatch_jax.learners.compact import CompactLearner
from rankmatch_jax.learners.distillation import DistillationLearner
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.network import NetworkLearner, PreprocessingConfig
from rankmatch_jax.learners.probe import GaussianProcessProbe
from rankmatch_jax.learners.solvers.base import Solver
from rankmatch_jax.learners.solvers.learner import SolverLearner
from rankmatch_jax.methods.interface import has_unlabeled_view
from rankmatch_jax.models.featurizers import ImageResizer
from rankmatch_jax.networks.registry import Backbone
from rankmatch_jax.networks.resnet import ResNet
from rankmatch_jax.networks.vit import ViT
from rankmatch_jax.training.config import AugmentConfig, TrainConfig
from rankmatch_jax.training.optimizer import validate_optimizer_config
from rankmatch_jax.utils import plugins
from rankmatch_jax.utils.errors import UserError

_PROBE_KEY_BY_FIELD = {
    "neighbor_count": "model.neighbors",
    "grid_weight": "model.grid_weight",
    "use_text_prior": "probe.text",
    "loss": "probe.loss",
    "compress_targets": "data.compress_targets",
}

log = logging.getLogger(__name__)


def _validate_input(backbone: Backbone, info: DatasetInfo, size: Any) -> None:
    """Raises `UserError` if `backbone` cannot read the inputs at `size`, an int or a pair."""
    modality = info.modality
    if isinstance(size, tuple) and info.is_volume:
        raise UserError(
            f"model.image_size is {size}. Expected one number for volumes: their longest side."
        )
    if info.is_volume and isinstance(backbone.module, ViT):  # It reads slices.
        modality = "image"
    for side in np.atleast_1d(size).tolist():
        backbone.validate_input(modality, side)


def _compute_teacher_size(backbone: Backbone, student_size: Any) -> Any:
    """Returns a size with the area that `backbone` expects and the shape of `student_size`."""
    if not isinstance(student_size, tuple):
        return backbone.image_size
    patch_size = getattr(backbone.module, "patch_size", 1)
    scale = backbone.image_size / math.sqrt(math.prod(student_size)) / patch_size
    return tuple(max(round(side * scale), 1) * patch_size for side in student_size)


def _build_encoders(config: Settings, info: DatasetInfo) -> tuple[FrozenBackbone, ...]:
    """Returns the frozen encoders of `model.teacher`, or else that of `model.backbone`."""
    if info.is_vector:
        return ()
    if config.get("model.teacher", "none") != "none":
        backbones = find_teacher_backbones(config)
        sizes = [_compute_teacher_size(b, config.get("model.image_size")) for b in backbones]
    else:
        backbones, sizes = [find_backbone(config, NO_COMPONENTS)], [config["model.image_size"]]
    encoders = []
    for backbone, size in zip(backbones, sizes, strict=True):
        _validate_input(backbone, info, size)
        encoders.append(FrozenBackbone(backbone=backbone, image_size=size))
    return tuple(encoders)


def build_probe(
    config: Settings, encoders: tuple[FrozenBackbone, ...], pool_size: int
) -> GaussianProcessProbe:
    """Builds an unfitted Gaussian-process probe.

    Args:
      config: A resolved config. Fields whose keys are absent keep their defaults.
      encoders: The frozen encoders; none for vectors.
      pool_size: The size of the reference set; 0 uses the labeled samples alone.

    Returns:
      The probe.
    """
    fields = {field: config[key] for field, key in _PROBE_KEY_BY_FIELD.items() if key in config}
    if config.get("recipe") == COMPACT:
        pool_size = min(pool_size, MAX_COMPACT_REFERENCE_COUNT)
    return GaussianProcessProbe(encoders=encoders, pool_size=pool_size, **fields)


def build_diagnostic_probe(settings: Settings, dataset_info: DatasetInfo) -> GaussianProcessProbe:
    """Builds the probe of `suggest` and `audit` for a run with these explicit settings."""
    is_backbone_frozen = settings.get("model.cached") or (
        settings.get("recipe") in (None, "quick")
        and "method" not in settings
        and settings.get("model.backbone") not in ("cnn", "mlp", USER_PROVIDED)
    )
    network_keys = ("model.backbone", "model.weights", "model.image_size")
    probe_settings = {
        key: value
        for key, value in settings.items()
        if key.startswith(("model.", "probe."))
        and value is not None
        and (is_backbone_frozen or key not in network_keys)
    }
    probe_settings["method"] = PROBE
    if settings.get("recipe") == COMPACT:  # It limits the reference set.
        probe_settings["recipe"] = COMPACT
    # Active learning needs unlabeled samples, so 0 is ignored.
    default_pool_size = schema.KEYS["data.pool_size"].default
    probe_settings["data.pool_size"] = settings.get("data.pool_size") or default_pool_size
    config = resolve.resolve_settings(probe_settings, dataset_info)
    return build_probe(config, _build_encoders(config, dataset_info), config["data.pool_size"])


def _validate_lora_rank(config: Settings, backbone: Backbone) -> None:
    """Raises `UserError` if `model.lora_rank` is positive, and does not apply to `backbone`."""
    rank, module = config.get("model.lora_rank"), backbone.module
    if not rank:
        return
    if not isinstance(module, ViT) or backbone.name == USER_PROVIDED:
        raise UserError(
            f"model.lora_rank={rank} needs a pretrained ViT, but model.backbone={backbone.name} is"
            f" a {type(module).__name__}. Expected a backbone such as {DEFAULT_ENCODER}, or"
            " model.lora_rank=0."
        )
    if backbone.weights is None and config["model.init"] is None:
        raise UserError(
            f"model.lora_rank={rank} needs model.weights or model.init, but"
            f" model.backbone={backbone.name} is initialized randomly."
        )


def _build_backbone(config: Settings, info: DatasetInfo, components: UserComponents) -> Backbone:
    backbone = find_backbone(config, components)
    _validate_lora_rank(config, backbone)
    _validate_input(backbone, info, config.get("model.image_size", 0))
    if backbone.has_field("hidden"):
        return backbone.replace_fields(
            hidden=config["model.hidden"], init_std=config["model.init_std"]
        )
    if not backbone.has_field("frozen_layer_count"):
        return backbone
    frozen_count, layer_count = config["model.frozen_layers"], backbone.module.depth + 1  # type: ignore[attr-defined]
    if frozen_count > layer_count:
        raise UserError(
            f"model.frozen_layers={frozen_count} exceeds the {layer_count} layers of"
            f" model.backbone={backbone.name}."
        )
    if frozen_count and backbone.weights is None and config["model.init"] is None:
        raise UserError(
            f"model.frozen_layers={frozen_count} needs model.weights or model.init, but"
            f" model.backbone={backbone.name} is initialized randomly."
        )
    return backbone.replace_fields(frozen_layer_count=frozen_count)


def _is_2d(backbone: Backbone) -> bool:
    """Returns whether `backbone` is a ViT, or a ResNet with pretrained 2D weights."""
    if isinstance(backbone.module, ResNet) and backbone.weights:
        return not FrozenBackbone(backbone=backbone, image_size=backbone.image_size).is_3d
    return isinstance(backbone.module, ViT)


def _build_network_learner(
    config: Settings, info: DatasetInfo, components: UserComponents
) -> NetworkLearner | DistillationLearner:
    has_teacher = config["model.teacher"] != "none"
    encoders = _build_encoders(config, info) if has_teacher else ()
    resizer = None
    if not info.is_vector:
        size = config["model.image_size"]
        # A student shares the decoded images of its teacher's first encoder.
        decode_size = size
        if encoders and info.is_image:
            decode_size = max(size, encoders[0].image_size, key=np.prod)
        resizer = ImageResizer(size=size, decode_size=decode_size)
    checked_augmentations = tuple(
        name
        for name in WEAK_AUGMENTATIONS + STRONG_AUGMENTATIONS
        if config.get(f"augment.{name}", False) is None
    )
    backbone = _build_backbone(config, info, components)
    train_config = schema.build_dataclass(TrainConfig, "train", config)
    validate_optimizer_config(train_config)
    network = NetworkLearner(
        method=build_method(config, components),
        backbone=backbone,
        slice_volumes=info.is_volume and _is_2d(backbone),
        lora_rank=config.get("model.lora_rank", 0),
        train_config=train_config,
        augment_config=schema.build_dataclass(AugmentConfig, "augment", config),
        preprocessing=schema.build_dataclass(PreprocessingConfig, "data", config),
        resizer=resizer,
        seed=config["seed"],
        head_init_std=config["model.init_std"],
        load_initial_model=components.load_initial_model if config["model.init"] else None,
        checked_augmentations=() if has_teacher else checked_augmentations,
    )
    if not has_teacher:
        return network
    pool_size = config["data.pool_size"] if has_unlabeled_view(network.method) else 0
    create_learner: Callable[..., DistillationLearner] = functools.partial(
        DistillationLearner,
        student_weight=config.get("model.student_share"),
        stop_rejected_student=config.get("train.stop_rejected_student", False),
    )
    if config["recipe"] == COMPACT:
        create_learner = functools.partial(
            CompactLearner, min_improvement=config["train.min_improvement"]
        )
    return create_learner(
        teacher=build_probe(config, encoders, pool_size),
        student=network,
        distillation_weight=config["train.distillation"],
        max_unlabeled=config["data.pool_size"] if encoders else info.unlabeled_count,
        checked_augmentations=checked_augmentations,
    )


def build_learner(
    config: Settings, dataset_info: DatasetInfo, components: UserComponents = NO_COMPONENTS
) -> Learner:
    """Builds the learner of a run.

    Args:
      config: The result of `resolve.resolve_settings`.
      dataset_info: The dataset for which `config` was resolved.
      components: The objects that were passed in place of `method` or `model.backbone`.

    Returns:
      The unfitted learner.
    """
    if isinstance(components.method, Learner):
        return components.method
    cls = find_method_class(config["method"], components)
    section = plugins.get_config_prefix(config["method"])
    if issubclass(cls, Solver):
        return SolverLearner(
            solver=build_method(config, components),
            encoder=next(iter(_build_encoders(config, dataset_info)), None),
            tune=config.get(f"{section}.{cls.tuned_parameter}", False) is None,
            seed=config["seed"],
            max_unlabeled=config.get("data.pool_size", 0),
        )
    if issubclass(cls, Learner) and cls is not GaussianProcessProbe:
        field_names = schema.list_field_names(cls)
        fields: dict[str, Any] = {"seed": config["seed"]} if "seed" in field_names else {}
        if "encoder" in field_names:
            fields["encoder"] = next(iter(_build_encoders(config, dataset_info)), None)
        return schema.build_dataclass(cls, section, config, **fields)
    if "train.steps" in config:
        return _build_network_learner(config, dataset_info, components)
    encoders = _build_encoders(config, dataset_info)
    return build_probe(config, encoders, config.get("data.pool_size", 0))


def warn_if_method_is_unused(settings: Settings, config: Settings) -> None:
    """Logs a warning if the explicit `settings` name a method that `config` has replaced."""
    if settings.get("method", config["method"]) != config["method"]:
        log.warning(
            "Warning: method=%s is unused, since %s trains no network. The run fits the probe"
            " alone, and is recorded as method=probe.",
            settings["method"],
            "recipe=quick" if config["recipe"] == "quick" else "model.cached=True",
        )
