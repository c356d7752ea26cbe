"""The RankMatch paper's tables and ablation at a size for a CPU: a ResNet-18 on small images.

python -m rankmatch_jax.sweep --config=configs/sweeps/rankmatch_small.py [--only=raf/]
"""

from typing import Any

SMALL_RESNET = {"recipe": "paper", "model.backbone": "resnet18"}


def get_sweep() -> list[dict[str, Any]]:
    raf = SMALL_RESNET | {"config": "raf", "model.image_size": 64, "seed": [1, 2, 3]}
    raf |= {"train.steps": 400, "train.learning_rate": 3e-3}
    flickr = SMALL_RESNET | {"config": "flickr", "model.image_size": 112, "train.steps": 100}
    return [
        raf | {"method": ["supervised", "rankmatch", "fixmatch", "gct"]},
        raf | {"method": "mixmatch", "train.learning_rate": 1e-3},
        raf | {"method": "supervised", "supervised.prr_weight": 0.01},
        raf | {"method": "rankmatch", "rankmatch.prr_weight": 0},
        raf | {"method": "rankmatch", "data.labeled_fraction": [0.2, 0.4], "seed": 1},
        flickr | {"method": ["supervised", "rankmatch", "fixmatch", "gct", "mixmatch"]},
    ]
