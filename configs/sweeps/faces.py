"""The default recipe against supervised training with the same backbones, on RAF-ML and UTKFace.

python -m rankmatch_jax.sweep --config=configs/sweeps/faces.py [--only=raf/]
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    raf = {
        "config": "raf",
        "method": ["rankmatch", "supervised"],
        "data.labeled_fraction": [0.1, 0.4],
    }
    utkface = {"config": "utkface", "method": ["clss", "supervised"], "data.num_labeled": [50, 250]}
    return [grid | {"seed": [1, 2, 3]} for grid in (raf, utkface)]
