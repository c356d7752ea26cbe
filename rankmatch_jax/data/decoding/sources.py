"""The types of undecoded inputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

Modality = Literal["image", "volume", "vector"]


class LazyRecord(NamedTuple):
    """An image in a container file, read on demand as pixels or as encoded bytes."""

    read: Callable[[], np.ndarray | bytes]


ImageSource = Path | np.ndarray | LazyRecord
