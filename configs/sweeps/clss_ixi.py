"""The CLSS paper's table on IXI.

python -m rankmatch_jax.sweep --config=configs/sweeps/clss_ixi.py --config.data.dir=ixi
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    return [
        {
            "config": "ixi",
            "recipe": "paper",
            "method": ["supervised", "mean_teacher", "cps", "ucvme", "clss"],
            "data.labeled_fraction": [0.2, 0.25, 0.333, 0.5],
            "seed": list(range(10)),
        }
    ]
