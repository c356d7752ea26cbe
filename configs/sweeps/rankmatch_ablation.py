"""RankMatch's ablation: supervised training, then with PRR, then with consistency too; and
consistency without PRR.

python -m rankmatch_jax.sweep --config=configs/sweeps/rankmatch_ablation.py --only=raf/
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    shared = {"config": ["emotion6", "flickr", "raf", "twitter"], "recipe": "paper"}
    return [
        shared | {"method": "supervised", "supervised.prr_weight": [0, 0.01]},
        shared | {"method": "rankmatch"},
        shared | {"method": "rankmatch", "rankmatch.prr_weight": 0},
    ]
