"""Synthetic blends of handwritten digits. Needs no download, and takes under a minute.

python -m rankmatch_jax.main --config=configs/demo.py
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(
        variant,
        {
            "data.name": "demo",
            "data.labeled_fraction": 0.02,
            "model.backbone": "cnn",
            "model.image_size": 16,
            "augment.flip": False,
            "train.steps": 1500,
            "train.learning_rate": 0.003,
            "rankmatch.weak_views": 2,
        },
    )
