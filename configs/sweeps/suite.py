"""The probe and the default recipe on several tables of images, beside a ridge and `supervised`.

python -m rankmatch_jax.sweep --config=configs/sweeps/suite.py [--only=model.cached]

The tables are data/suite/NAME/table.csv. With `model.cached`, `supervised` is the probe without
the unlabeled images.
"""

from typing import Any

DATASETS = [
    ("distribution", "rankmatch", ("flickr", "lidc")),
    ("regression", "clss", ("hc18", "elpv", "mall", "donkey")),
]


def get_sweep() -> list[dict[str, Any]]:
    grids = []
    for task, method, names in DATASETS:
        files = [f"data/suite/{name}/table.csv" for name in names]
        tables = {"config": "custom", "data.file": files, "data.task": task}
        probes = {"model.cached": True, "model.backbone": "siglip2_base"}
        probes |= {"data.num_labeled": [30, 100, 300], "seed": [1, 2, 3]}
        grids += [
            tables | probes | {"method": ["ridge", "supervised", "probe"]},
            tables | {"method": ["supervised", method], "data.num_labeled": 100, "seed": 1},
        ]
    return grids
