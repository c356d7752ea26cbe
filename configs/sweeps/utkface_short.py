"""All six regression methods on UTKFace under one short budget: ResNet-18, with no teacher.

python -m rankmatch_jax.sweep --config=configs/sweeps/utkface_short.py --config.data.dir=utkface
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    model = {"model.backbone": "resnet18", "model.image_size": 64, "model.frozen_layers": 2}
    shared = {"config": "utkface", "train.steps": 300, "train.unlabeled_batch_size": 16} | model
    return [
        shared | {"method": ["supervised", "clss", "rankup"], "seed": [1, 2, 3]},
        shared | {"method": ["mean_teacher", "cps", "ucvme"], "seed": 1},
    ]
