"""The CLSS paper's table on the PDE.

python -m rankmatch_jax.sweep --config=configs/sweeps/clss_pde.py [--config.data.dir=pde]
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    return [
        {
            "config": "pde",
            "recipe": "paper",
            "method": ["supervised", "mean_teacher", "cps", "ucvme", "clss"],
            "data.num_labeled": [200, 250, 330, 500],
            "seed": list(range(10)),
        }
    ]
