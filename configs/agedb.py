"""AgeDB-DIR: the ages of 16,488 faces. The fraction gives 407 labels.

python -m rankmatch_jax.main --config=configs/agedb.py --config.data.dir=agedb
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(
        variant,
        {"data.name": "agedb", "data.labeled_fraction": 0.03334},
        paper={"train.steps": 2280},
    )
