"""Emotion6: votes for seven emotions on 1,980 photographs.

python -m rankmatch_jax.main --config=configs/emotion6.py --config.data.dir=Emotion6
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "emotion6", "data.labeled_fraction": 0.1})
