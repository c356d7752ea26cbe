"""The default recipe on the PDE, with and without CLSS.

python -m rankmatch_jax.sweep --config=configs/sweeps/pde.py [--config.data.dir=pde]
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    return [
        {
            "config": "pde",
            "method": ["supervised", "clss"],
            "data.num_labeled": [200, 250, 330, 500],
            "seed": [0, 1, 2],
        }
    ]
