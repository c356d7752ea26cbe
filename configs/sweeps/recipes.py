"""The recipes on the suite and on faces, with `compact` and `large` also without unlabeled images.

python -m rankmatch_jax.sweep --config=configs/sweeps/recipes.py --no_controls [--only=raf/]

The data is in data/raf, data/utkface and data/suite/NAME/table.csv. The whole sweep needs a GPU.
"""

from typing import Any

SUITE = {"distribution": ("flickr", "lidc"), "regression": ("hc18", "elpv", "mall", "donkey")}
VARIANTS: list[dict[str, Any]] = [
    {"recipe": ["quick", "default", "compact", "large"]},
    # The steps are fixed, so that each pair differs only in the unlabeled images.
    {"recipe": ["compact", "large"], "train.steps": 800, "data.pool_size": [0, 3000]},
    {"recipe": "compact", "method": "supervised"},
]


def get_sweep() -> list[dict[str, Any]]:
    datasets: list[dict[str, Any]] = [{"config": ["raf", "utkface"]}]
    for task, names in SUITE.items():
        files = [f"data/suite/{name}/table.csv" for name in names]
        datasets.append(
            {"config": "custom", "data.file": files, "data.task": task, "data.num_labeled": 100}
        )
    return [dataset | variant for dataset in datasets for variant in VARIANTS]
