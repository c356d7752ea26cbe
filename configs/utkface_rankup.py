"""RankUp's published UTKFace protocol: WRN-28-2 from scratch at 40 px, with 250 labels.

python -m rankmatch_jax.main --config=configs/utkface_rankup.py --config.data.dir=utkface

The values are those of config/classic_cv/rankuprda in github.com/pm25/Semi-Supervised-Regression.
docs/datasets.md lists the differences. Its 262,144 steps need a GPU.
"""

from ml_collections import ConfigDict

from rankmatch_jax.config.loading import define


def get_config(variant: str = "") -> ConfigDict:
    settings = {
        "data.name": "utkface",
        "data.labeled_fraction": 0.01319,
        "recipe": "paper",
        "method": "rankup",
    }
    protocol = {
        "model.backbone": "wrn_28_2",
        "model.image_size": 40,
        "train.steps": 262_144,
        "train.batch_size": 32,
        "train.unlabeled_batch_size": 224,
        "train.optimizer": "sgd",
        "train.momentum": 0.9,
        "train.nesterov": True,
        "train.learning_rate": 0.01,
        "train.schedule": "partial_cosine",
        "train.weight_decay": 1e-3,
        "train.l2": 0.0,
        "train.ema": 0.999,
        "augment.shift": 0.125,
        "augment.operations": 3,
        "rankup.ranking_weight": 0.2,
        "rankup.alignment_weight": 1.0,
        "rankup.confidence": 0.95,
        "rankup.ramp_until": 0.4,
        "rankup.align_every": 1024,
        "rankup.in_batch": False,
    }
    return define(variant, settings, paper=protocol)
