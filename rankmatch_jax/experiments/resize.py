"""Applies `model.resize` to a new run's input spec."""

from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data.decoding.images import ResizeMode
from rankmatch_jax.data.samples import Samples
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.resize_selection import select_resize_mode


def is_resize_mode_selected(config: Settings, validated: ValidatedDataset) -> bool:
    """Returns whether the labels select `model.resize`, which takes features in both modes."""
    is_fixed = config.get("model.resize") or config["recipe"] == "paper"
    return not is_fixed and validated.has_varying_aspect_ratios


def resolve_resize_mode(
    config: Settings, validated: ValidatedDataset, samples: Samples, learner: Learner
) -> ResizeMode:
    """Returns `model.resize` if it is set, and else the labels' choice where shapes vary.

    Args:
      config: The resolved config. With `recipe=paper`, images are stretched by default.
      validated: The dataset.
      samples: Its training rows.
      learner: The unfitted learner, whose probe compares the modes.

    Returns:
      The mode for `InputSpec.replace_resize`.
    """
    if is_resize_mode_selected(config, validated):
        return select_resize_mode(samples, learner.probe)
    return config.get("model.resize") or "stretch"
