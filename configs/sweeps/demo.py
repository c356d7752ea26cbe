"""RankMatch against supervised training on the demo. Needs no download.

python -m rankmatch_jax.sweep --config=configs/sweeps/demo.py
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    return [
        {
            "config": "demo",
            "method": ["supervised", "rankmatch"],
            "data.labeled_fraction": [0.02, 0.05],
            "seed": [1, 2, 3],
            "train.steps": 600,
        }
    ]
