"""Pins the split of version 0.5.0, so that results stay comparable across versions."""

import numpy as np
import pytest

from rankmatch_jax import from_arrays
from rankmatch_jax.data.config import SplitConfig
from rankmatch_jax.data.splits import assign_splits

ROW_COUNT = 48
GROUPS = [f"patient{index // 3}" for index in range(ROW_COUNT)]


def format_split(groups, seed, **settings):
    """Returns a letter per row: labeled, validation, test, unlabeled (.) or unused (-)."""
    values = np.arange(ROW_COUNT, dtype=float)
    dataset = from_arrays(values[:, None], values, groups=groups)
    assignment = assign_splits(dataset, np.arange(ROW_COUNT), SplitConfig(**settings), seed)
    letters = {"labeled": "L", "validation": "V", "test": "T", "unlabeled": ".", "unused": "-"}
    return "".join(letters[split] for split in assignment.splits)


@pytest.mark.parametrize(
    ("groups", "seed", "settings", "expected"),
    [
        (None, 1, {"num_labeled": 12}, "..T.LLTL.L....L..TTLL..TL....T....T......L.LL.LT"),
        (
            None,
            2,
            {"num_labeled": 12, "validation_fraction": 0.25},
            "..T.LLT..L.......TT..L.TLLV..T....TV...LLLV....T",
        ),
        (
            None,
            1,
            {"labeled_fraction": 0.5, "development": True},
            "T.-LLL-L.LT...TLT--TLLL-L.L..-L.T.-.L...LT.LT.L-",
        ),
        (GROUPS, 1, {"labeled_fraction": 0.5}, "TTTLLLLL.L....LTTT.LLLL.TTT..L..L...L..TTT.LL.LL"),
        (GROUPS, 1, {"folds": 4, "fold": 1}, "TTTLLLLLLLLLLLLTTTLLLTTTLLLLLLLLLTTTLLLLLLLLLLLL"),
    ],
)
def test_split_equals_golden_split(groups, seed, settings, expected):
    assert format_split(groups, seed, **settings) == expected
