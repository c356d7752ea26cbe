"""RAF-ML: votes for six emotions on 4,908 faces.

python -m rankmatch_jax.main --config=configs/raf.py --config.data.dir=raf_ml
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "raf", "data.labeled_fraction": 0.1})
