"""Flickr-LDL: votes for eight emotions on 11,150 photographs.

python -m rankmatch_jax.main --config=configs/flickr.py --config.data.dir=Flickr_LDL
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "flickr", "data.labeled_fraction": 0.1})
