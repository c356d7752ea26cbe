"""Pins the resolved config of every recipe, task and modality.

After an intended change of a default, `python -m tests.config.test_resolved_configs` rewrites
`resolved_configs.json`.
"""

import itertools
import json
from pathlib import Path

import pytest

from rankmatch_jax import UserError, get_config
from rankmatch_jax.config import schema
from rankmatch_jax.data.config import DataConfig, SplitConfig
from tests.helpers import build_learner

GOLDEN_PATH = Path(__file__).with_name("resolved_configs.json")
CASES = [
    "-".join(case)
    for case in itertools.product(
        ("quick", "default", "compact", "large", "paper"),
        ("distribution", "regression"),
        ("image", "volume", "vector"),
    )
]


# Every run has these keys, which the golden file omits.
COMMON_KEYS = {
    "train.keep_checkpoints",
    *schema.get_key_specs("data", DataConfig),
    *schema.get_key_specs("data", SplitConfig),
}


def resolve_case(case):
    """Returns the case's config by dotted key, or None if the recipe refuses the modality."""
    recipe, task, modality = case.split("-")
    try:
        config = build_learner(get_config("custom", recipe=recipe), task, modality)[1]
    except UserError:
        return None
    assert config.keys() >= COMMON_KEYS and config["data.task"] == task
    return json.loads(json.dumps({key: config[key] for key in config.keys() - COMMON_KEYS}))


@pytest.mark.parametrize("case", CASES)
def test_resolved_config_equals_golden_file(case):
    expected = json.loads(GOLDEN_PATH.read_text())[case]
    assert resolve_case(case) == (expected and {"seed": 1} | expected)


if __name__ == "__main__":
    lines = [f'"{case}": {json.dumps(resolve_case(case), sort_keys=True)}' for case in CASES]
    GOLDEN_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
