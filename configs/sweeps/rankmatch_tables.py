"""The RankMatch paper's main tables: every method on four datasets, at three budgets.

python -m rankmatch_jax.sweep --config=configs/sweeps/rankmatch_tables.py --only=raf/
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    network_methods = ["supervised", "rankmatch", "fixmatch", "mixmatch", "gct"]
    solvers = ["bfgs", "knn", "saldl", "sldlf", "df_ldl", "ldl_lrr", "ldl_scl"]
    return [
        {
            "config": ["emotion6", "flickr", "raf", "twitter"],
            "recipe": "paper",
            "method": network_methods + solvers,
            "data.labeled_fraction": [0.1, 0.2, 0.4],
        }
    ]
