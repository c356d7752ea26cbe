"""The CLSS paper's five methods on IXI with a fifth of the labels, at a size for a CPU.

python -m rankmatch_jax.sweep --config=configs/sweeps/clss_ixi_small.py --config.data.dir=ixi
"""

from typing import Any

SETTINGS = {
    "config": "ixi",
    "recipe": "paper",
    "model.backbone": "cnn",
    "model.image_size": 16,
    "train.learning_rate": 3e-4,
    # Augmentation would undo the registration of the scans, on which this network depends.
    "augment.enabled": False,
    "seed": [1, 2, 3],
}


def get_sweep() -> list[dict[str, Any]]:
    return [
        SETTINGS | {"method": ["supervised", "mean_teacher", "cps", "ucvme"]},
        # With the paper's weight of 1, the ordinal entropy loss can collapse the features to 0.
        SETTINGS | {"method": "clss", "clss.contrast_weight": 0.1},
    ]
