"""Feature vectors in a .mat or .npz file, as `features` and `labels`.

python -m rankmatch_jax.main --config=configs/features.py --config.data.file=SJAFFE.mat
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "features", "data.labeled_fraction": 0.1})
