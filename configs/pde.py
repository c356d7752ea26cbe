"""The stochastic PDE of the CLSS paper. It is generated, unless data.dir names the paper's files.

python -m rankmatch_jax.main --config=configs/pde.py
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    return define(
        variant,
        {"data.name": "pde", "data.labeled_fraction": 0.2},
        paper={"data.scale_inputs": False, "data.scale_targets": False},
    )
