"""Twitter-LDL: votes for eight emotions on 10,045 images.

python -m rankmatch_jax.main --config=configs/twitter.py --config.data.dir=Twitter_LDL
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "twitter", "data.labeled_fraction": 0.1})
