"""The config sections `train` and `augment`, which docs/configs.md describes key by key."""

import dataclasses
from typing import Literal

from rankmatch_jax.utils.field_types import Fraction, NonNegativeInt

Schedule = Literal[
    "one_cycle", "two_cycles", "constant", "thirds", "cosine", "partial_cosine", "trapezoid"
]


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    steps: int = 1
    batch_size: NonNegativeInt = 32
    unlabeled_batch_size: int = 32
    learning_rate: float = 1e-4
    head_multiplier: float = 1.0
    layer_decay: Fraction = 1.0
    schedule: Schedule = "one_cycle"
    warmup_fraction: Fraction = 0.0
    optimizer: str = "adamw"
    momentum: Fraction = 0.9
    nesterov: bool = True
    clip_norm: float = 0.0
    accumulate: int = 1
    weight_decay: float = 0.01
    l2: float = 0.0
    prior: float = 0.0
    sparsity: float = 0.0
    ema: Fraction = 0.98
    supervised_fraction: Fraction = 0.0
    log_every: int = 1
    checkpoint_every: int = 1
    unlabeled_weight: float = 1.0


@dataclasses.dataclass(frozen=True)
class AugmentConfig:
    enabled: bool = True
    labeled: Literal["weak", "strong"] = "weak"
    flip: bool = True
    shift: Fraction = 0.125
    operations: NonNegativeInt = 2
    color: bool = True
    geometry: bool = True
    cutout: bool = True
    noise: float = 0.1
    drop: Fraction = 0.5
