"""All twelve distribution methods on one set of feature vectors.

python -m rankmatch_jax.sweep --config=configs/sweeps/features.py --config.data.file=FILE
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    network_methods = ["supervised", "rankmatch", "fixmatch", "mixmatch", "gct"]
    solvers = ["bfgs", "knn", "saldl", "sldlf", "df_ldl", "ldl_lrr", "ldl_scl"]
    return [
        {
            "config": "features",
            "method": network_methods + solvers,
            "data.labeled_fraction": [0.1, 0.2, 0.4],
            "seed": [1, 2, 3],
        }
    ]
