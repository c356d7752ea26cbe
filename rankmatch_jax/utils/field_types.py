"""Annotations for config fields, which declare the valid values of a key.

A plain `int` is at least 1, and a plain `float` at least 0.
"""

import math
from typing import Annotated, NamedTuple


class Range(NamedTuple):
    low: float
    high: float = math.inf


NonNegativeInt = Annotated[int, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
PathString = Annotated[str, "a file or a directory"]
