"""The probe on slices and voxels of IXI's scans, with a fifth and with half of the labels.

python -m rankmatch_jax.sweep --config=configs/sweeps/ixi.py --config.data.dir=ixi
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    return [
        {"config": "ixi", "recipe": "quick", "data.labeled_fraction": [0.2, 0.5], "seed": [1, 2, 3]}
    ]
