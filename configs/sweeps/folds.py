"""Ten-fold cross-validation with all labels, the standard protocol of the solvers.

python -m rankmatch_jax.sweep --config=configs/sweeps/folds.py --config.data.file=SJAFFE.mat
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    return [
        {
            "config": "features",
            "method": ["bfgs", "knn"],
            "data.labeled_fraction": 1,
            "data.folds": 10,
            "data.fold": list(range(10)),
        }
    ]
