"""The default values that each recipe sets, as tables by recipe, task and modality.

A table maps a pattern `(recipe, task, modality)` to settings. In a pattern, `*` matches any name
and `a|b` either name. Later entries override earlier ones, and the user's settings override all.
The task `distribution` also stands for classification and multi-label tasks. Volumes have
the modality `slices` if a pretrained 2D backbone reads them, and else `volume`.
"""

from typing import Any

from rankmatch_jax.config import schema
from rankmatch_jax.models.volumes import VOLUME_DECODE_SIZE

DefaultsTable = dict[tuple[str, str, str], dict[str, Any]]

PROBE = "probe"
COMPACT = "compact"
DEFAULT_ENCODER = "siglip2_base"

# With many labels, a student's `train.max_steps` is raised to cover this many labeled epochs.
MIN_LABELED_EPOCHS = 12
MAX_STUDENT_STEPS = 4000
# A compact student reads every unlabeled image, and its teacher's reference set at most this many.
MAX_COMPACT_REFERENCE_COUNT = 3000
# The default `data.pool_size` of `quick` and `default`, for which each image costs an encoder pass.
POOL_SIZE_PER_LABEL, MIN_POOL_SIZE = 5, 500

_CLSS_PAPER_OPTIMIZER = {
    "train.unlabeled_batch_size": 8,
    "train.schedule": "thirds",
    "train.weight_decay": 0.0,
    "train.l2": 1e-3,
    "train.ema": 0.0,
}
_VOLUME_BACKBONE = {"model.backbone": "resnet18", "model.weights": "none"}

# The probe without a student.
PROBE_DEFAULTS: DefaultsTable = {
    ("*", "*", "*"): {"data.compress_targets": True},
    ("*", "*", "image|slices"): {"model.backbone": DEFAULT_ENCODER, "model.cached": True},
    ("*", "*", "volume"): _VOLUME_BACKBONE | {"model.cached": True},
}

# Learners other than the probe that read the features of a frozen encoder.
BASELINE_DEFAULTS: DefaultsTable = {
    ("*", "*", "image"): {"model.backbone": "siglip_base", "model.cached": True},
    ("*", "*", "volume|slices"): _VOLUME_BACKBONE | {"model.cached": True},
}

# Solvers, in addition to `BASELINE_DEFAULTS`.
SOLVER_DEFAULTS: DefaultsTable = {("paper", "*", "image"): {"model.backbone": "resnet50"}}

# A network, with or without a teacher.
NETWORK_DEFAULTS: DefaultsTable = {
    ("*", "distribution", "*"): {"train.distillation": 3.0},
    ("*", "regression", "*"): {"mixmatch.weight": 0.1},  # As in RankUp's benchmark.
    ("*", "*", "volume"): _VOLUME_BACKBONE | {"model.image_size": 130, "train.batch_size": 16},
    ("paper", "*", "image"): {"model.backbone": "resnet50"},
    ("paper", "distribution", "*"): {"train.supervised_fraction": 0.1},
    ("paper", "distribution", "image"): {"augment.labeled": "strong"},
    ("paper", "regression", "image|volume"): _CLSS_PAPER_OPTIMIZER,
    ("paper", "regression", "image"): {"train.learning_rate": 5e-4, "augment.shift": 12 / 224},
    ("paper", "regression", "volume"): {"train.learning_rate": 1e-3, "ucvme.weight": 1.0},
    ("paper", "regression", "vector"): {
        "model.init_std": 1e-3,
        "train.steps": 100_000,
        "train.batch_size": 0,
        "train.unlabeled_batch_size": 10,
        "train.learning_rate": 1e-3,
        "train.schedule": "constant",
        "train.ema": 0.0,
        "augment.enabled": False,
        "clss.contrast_weight": 1e-3,
        "clss.feature_rank_weight": 1e-3,
        "clss.prediction_rank_weight": 1e-3,
        "clss.contrast_rows": 10,
        "cps.weight": 5e-4,
        "ucvme.weight": 5e-4,
    },
    ("default|compact|large", "*", "image|slices"): {
        "model.teacher": DEFAULT_ENCODER,
        "train.batch_size": 16,
        "train.unlabeled_batch_size": 48,
        "train.learning_rate": 2e-3,
        "train.weight_decay": 0.05,
        "train.ema": 0.99,
        "train.epochs": 20.0,
        "train.min_steps": 200,
        "train.max_steps": 800,
        "rankmatch.weak_views": 1,
        "rankmatch.prr_weight": 0.05,
        "clss.contrast_weight": 0.1,
        "clss.feature_rank_weight": 1e-3,
        "clss.prediction_rank_weight": 1e-3,
        "ucvme.weight": 1.0,  # With the paper's 10, a short run underfits the labels.
        "data.compress_targets": True,
    },
    ("default", "*", "image|slices"): {"model.backbone": "resnet18", "model.image_size": 96},
    ("compact", "*", "image|slices"): {
        "model.backbone": "resnet18",
        "model.image_size": 128,
        "train.learning_rate": 1e-3,
        "train.schedule": "trapezoid",
        "train.warmup_fraction": 0.02,
        "train.epochs": 100.0,
        "train.min_steps": 600,
        "train.max_steps": 20_000,
    },
    # As the teacher's.
    ("default|compact", "*", "slices"): {"model.image_size": VOLUME_DECODE_SIZE},
    ("large", "*", "image|slices"): {
        "model.teacher": "siglip2_large",
        "model.backbone": DEFAULT_ENCODER,
    },
    ("default|compact|large", "*", "slices"): {"train.unlabeled_batch_size": 16},
    ("default|compact|large", "*", "volume"): {"train.learning_rate": 1e-3, "train.min_steps": 500},
    ("default|compact|large", "*", "vector"): {"model.teacher": PROBE},
    ("default|compact|large", "distribution", "vector"): {
        "model.hidden": (256,),
        "train.learning_rate": 1e-3,
        "train.prior": 6.0,
        "train.epochs": 25.0,
        "train.min_steps": 1000,
        "train.max_steps": 10_000,
    },
    ("default|compact|large", "regression", "vector"): {
        "train.learning_rate": 3e-3,
        "train.sparsity": 1.0,
        "train.unlabeled_batch_size": 16,
        "train.min_steps": 5000,
        "train.max_steps": 20_000,
        "augment.noise": 0.0,
        "augment.drop": 0.1,
        "cps.weight": 5e-4,
        "ucvme.weight": 5e-4,
        "clss.contrast_weight": 1e-3,
        "clss.feature_rank_weight": 1e-4,
        "clss.prediction_rank_weight": 1e-4,
    },
}

# A network with a teacher, in addition to `NETWORK_DEFAULTS`.
STUDENT_DEFAULTS: DefaultsTable = {
    ("*", "*", "*"): {"data.compress_targets": True},
    ("*", "*", "image|slices"): {"train.keep_checkpoints": 1},
    ("default", "*", "image|slices"): {"model.frozen_layers": 2},
    ("default|large", "*", "image|slices"): {"train.stop_rejected_student": True},
    ("compact", "*", "image|slices"): {"train.min_improvement": 0.005},
    ("*", "*", "slices"): {"augment.flip": False},
}

# A ViT needs a lower learning rate than a ResNet, and a pretrained ViT a lower one again.
TRANSFORMER_DEFAULTS: DefaultsTable = {
    ("default|compact|large", "*", "*"): {"train.learning_rate": 3e-4}
}
PRETRAINED_TRANSFORMER_DEFAULTS: DefaultsTable = {
    ("default|compact|large", "*", "*"): {
        "train.learning_rate": 3e-5,
        "train.head_multiplier": 30.0,
    },
    ("large", "*", "*"): {"model.lora_rank": 16},
}

# A ViT with adapters, or else a pretrained ViT with trained blocks, in addition to the above.
LORA_DEFAULTS: DefaultsTable = {
    ("default|compact|large", "*", "*"): {
        "train.learning_rate": 5e-4,
        "train.head_multiplier": 1.0,
        "train.schedule": "cosine",
        "train.warmup_fraction": 0.1,
        "train.clip_norm": 1.0,
    },
}
FINE_TUNING_DEFAULTS: DefaultsTable = {("large", "*", "*"): {"train.layer_decay": 0.8}}


def look_up_defaults(table: DefaultsTable, recipe: str, task: str, modality: str) -> dict[str, Any]:
    """Merges the entries of a table that match a run.

    Args:
      table: One of this module's tables.
      recipe: The value of `recipe`.
      task: The value of `data.task`.
      modality: The modality of the inputs.

    Returns:
      Values by dotted key.

    Raises:
      UserError: If a matching entry has an unknown key or an invalid value.
    """
    defaults: dict[str, Any] = {}
    for patterns, settings in table.items():
        pairs = zip(patterns, (recipe, task, modality), strict=True)
        if all(pattern == "*" or name in pattern.split("|") for pattern, name in pairs):
            defaults |= settings
    return {key: schema.parse_value(key, value) for key, value in defaults.items()}
