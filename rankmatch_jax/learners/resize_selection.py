"""Selects between stretching and padding images, by the marginal likelihood of their features."""

import dataclasses
import logging
from typing import Literal

import numpy as np

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners import augmentation_selection as selection
from rankmatch_jax.learners.probe import GaussianProcessProbe, read_features

log = logging.getLogger(__name__)


def _compute_evidence(
    samples: Samples, probe: GaussianProcessProbe | None, mode: Literal["stretch", "pad"]
) -> float:
    """Returns the log Bayes factor of the labeled `samples` of one input, resized by `mode`."""
    input_spec = samples.inputs.input_spec.replace_resize(mode)
    inputs = dataclasses.replace(samples.inputs, input_spec=input_spec)
    samples, indices = dataclasses.replace(samples, inputs=inputs), np.arange(len(samples))
    if probe is None:
        images = inputs.decode(selection.MAX_IMAGE_SIZE)[indices]
        return selection.compute_pixel_evidence(samples, images)
    probe = dataclasses.replace(probe, pool_size=0)
    features = read_features(probe.build_process(samples).featurizers, samples, indices)
    return probe.compute_log_bayes_factor(samples, indices, features.astype(np.float32))


def select_resize_mode(
    samples: Samples, probe: GaussianProcessProbe | None
) -> Literal["stretch", "pad"]:
    """Selects `model.resize` for images whose aspect ratios vary.

    Args:
      samples: Samples with image inputs. At most `MAX_LABELS` labeled rows of each are read.
      probe: Provides the encoders and the marginal likelihood. With None, features of downsampled
        images are used.

    Returns:
      "pad" if the features of padded images explain the labels clearly better, else "stretch".
    """
    log_bayes_factor = 0.0
    for name in samples.inputs.input_spec.spatial_parts:
        subset = selection.select_labeled_part(samples, name)
        if len(subset) >= selection.MIN_LABELS:
            log_bayes_factor += _compute_evidence(subset, probe, "pad")
            log_bayes_factor -= _compute_evidence(subset, probe, "stretch")
    if log_bayes_factor <= selection.LOG_BAYES_FACTOR_MARGIN:
        return "stretch"
    log.info("Selected model.resize=pad, because padded images predict the targets better.")
    return "pad"
