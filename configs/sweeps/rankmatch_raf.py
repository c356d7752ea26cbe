"""RankMatch against supervised training on RAF-ML, with the paper's network, size and length.

python -m rankmatch_jax.sweep --config=configs/sweeps/rankmatch_raf.py --config.data.dir=raf_ml
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    paper = {"config": "raf", "recipe": "paper", "method": ["supervised", "rankmatch"]}
    return [paper | {"data.labeled_fraction": [0.1, 0.4]}]
