"""FER+: ten votes among eight emotions on each of 35,887 grayscale faces.

python -m rankmatch_jax.main --config=configs/ferplus.py --config.data.dir=FERPlus
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "ferplus", "data.labeled_fraction": 0.1})
