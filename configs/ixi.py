"""IXI: the ages of about 580 brains in T1 scans.

python -m rankmatch_jax.main --config=configs/ixi.py --config.data.dir=ixi
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(
        variant, {"data.name": "ixi", "data.labeled_fraction": 0.2}, paper={"train.steps": 780}
    )
