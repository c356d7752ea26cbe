"""UTKFace: the ages of 23,708 faces. The fraction gives 250 labels.

python -m rankmatch_jax.main --config=configs/utkface.py --config.data.dir=utkface
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "utkface", "data.labeled_fraction": 0.01319})
