"""Parsing of the config key `data.window`."""

import dataclasses
import math

from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.decoding.input_spec import SpatialSpec
from rankmatch_jax.data.decoding.raw_image import Window
from rankmatch_jax.utils.errors import UserError


def _parse_window(setting: str) -> Window | None:
    if setting.strip().lower() == "raw":
        return None
    try:
        center, width = map(float, setting.strip("()[] ").split(","))
    except ValueError:
        center = width = math.nan
    if not (math.isfinite(center) and 0 < width < math.inf):
        raise UserError(
            f"data.window is '{setting}'. Expected 'raw', or CENTER,WIDTH with a positive"
            " width, such as 40,80."
        )
    return center - width / 2, center + width / 2


def apply_window_setting(dataset: Dataset, setting: str | None) -> Dataset:
    """Applies `data.window` to a dataset's input spec.

    Args:
      dataset: a reader's result.
      setting: None, "raw", or "CENTER,WIDTH" in the files' units, such as "40,80".

    Returns:
      `dataset` with the updated `input_spec`.

    Raises:
      UserError: `setting` is malformed, or the inputs are feature vectors.
    """
    if setting is None:
        return dataset
    if not dataset.input_spec.is_spatial:
        raise UserError(f"data.window is '{setting}', but the inputs are not images or volumes.")
    window = _parse_window(setting)
    input_spec = dataset.input_spec.map_parts(
        lambda _, part: part.override_window(window) if isinstance(part, SpatialSpec) else part
    )
    return dataclasses.replace(dataset, input_spec=input_spec)
