"""The CLSS paper's table on AgeDB-DIR.

python -m rankmatch_jax.sweep --config=configs/sweeps/clss_agedb.py --config.data.dir=agedb
"""

from typing import Any


def get_sweep() -> list[dict[str, Any]]:
    return [
        {
            "config": "agedb",
            "recipe": "paper",
            "method": ["supervised", "mean_teacher", "cps", "ucvme", "clss"],
            "data.num_labeled": [407, 488, 610, 814],
            "seed": list(range(10)),
        }
    ]
