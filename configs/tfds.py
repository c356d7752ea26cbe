"""Any labeled data set that tensorflow-datasets has prepared, with its own splits.

python -m rankmatch_jax.main --config=configs/tfds.py --config.data.dir=tensorflow_datasets/cifar10
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(variant, {"data.name": "tfds"})
