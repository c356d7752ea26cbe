"""CLSS against `supervised` by the paper's recipe, on the PDE whose target depends on every input.

python -m rankmatch_jax.sweep --config=configs/sweeps/pde_path.py
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    shared = {"config": "pde", "recipe": "paper", "data.variant": "path", "data.num_labeled": 200}
    return [shared | {"method": ["supervised", "clss"], "seed": list(range(10))}]
