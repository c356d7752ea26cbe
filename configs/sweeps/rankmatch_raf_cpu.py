"""RankMatch against supervised training on RAF-ML, at the largest size for a CPU.

python -m rankmatch_jax.sweep --config=configs/sweeps/rankmatch_raf_cpu.py --config.data.dir=raf_ml

The runs train on 10% and 40% of the labels. A further 10% gives the validation curve.
"""

from typing import Any

SETTINGS = {
    "config": "raf",
    "recipe": "paper",
    "model.backbone": "resnet18",
    "model.image_size": 112,
    "model.frozen_layers": 2,
    "train.learning_rate": 1e-3,
    "train.schedule": "trapezoid",
    "train.warmup_fraction": 0.02,
    "train.checkpoint_every": 100,
    "train.log_every": 20,
}
BUDGETS = [
    {"data.labeled_fraction": 0.2, "data.validation_fraction": 0.5, "train.steps": 600},
    {"data.labeled_fraction": 0.5, "data.validation_fraction": 0.2, "train.steps": 1000},
]
METHODS = [{"method": "supervised"}, {"method": "rankmatch", "rankmatch.weak_views": 1}]


def get_sweep() -> list[dict[str, Any]]:
    return [SETTINGS | budget | method for method in METHODS for budget in BUDGETS]
