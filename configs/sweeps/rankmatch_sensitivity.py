"""RankMatch's studies of the PRR weight `lambda` and of the threshold `t`.

python -m rankmatch_jax.sweep --config=configs/sweeps/rankmatch_sensitivity.py --only=raf/
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    shared = {
        "config": ["emotion6", "flickr", "raf", "twitter"],
        "recipe": "paper",
        "method": "rankmatch",
    }
    return [
        shared | {"rankmatch.prr_weight": [0.005, 0.01, 0.05, 0.1], "rankmatch.threshold": 0.2},
        shared | {"rankmatch.prr_weight": 0.01, "rankmatch.threshold": [0.1, 0.2, 0.3, 0.4]},
    ]
