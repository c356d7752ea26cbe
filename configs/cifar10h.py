"""CIFAR-10H: about fifty votes on each of CIFAR-10's 10,000 test images.

python -m rankmatch_jax.main --config=configs/cifar10h.py --config.data.dir=cifar10h
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "cifar10h", "data.labeled_fraction": 0.1})
