"""A user's table of images, volumes or features, with vote counts or regression targets.

python -m rankmatch_jax.main --config=configs/custom.py --config.data.file=votes.csv
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "custom"})
