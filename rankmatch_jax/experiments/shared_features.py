"""Divides the frozen features that a run lacks among its processes, which then exchange them."""

import logging

import jax
import numpy as np
from jax.experimental import multihost_utils

from rankmatch_jax.data.samples import Inputs, Samples
from rankmatch_jax.data.splits import SplitAssignment
from rankmatch_jax.learners.distillation import DistillationLearner
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone, build_spatial_featurizers
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.models.base import Featurizer
from rankmatch_jax.training import runtime
from rankmatch_jax.utils.cache import DiskCache

_EXCHANGE_ROW_COUNT = 64  # The number of rows that each process sends in one collective.

log = logging.getLogger(__name__)


def _gather_cached_mask(disk_cache: DiskCache, inputs: Inputs) -> np.ndarray:
    """Returns the `[processes, rows]` mask of the entries that each process has."""
    is_cached = np.array([disk_cache.touch(digest) for digest in inputs.digests], np.uint8)
    return multihost_utils.process_allgather(is_cached).astype(bool)


def _exchange_features(featurizer: Featurizer, disk_cache: DiskCache, inputs: Inputs) -> None:
    """Copies each entry that some processes lack from the first process that has it."""
    is_cached, process = _gather_cached_mask(disk_cache, inputs), jax.process_index()
    is_needed, senders = is_cached.any(0) & ~is_cached.all(0), is_cached.argmax(0)
    sent_indices = [np.flatnonzero(is_needed & (senders == p)) for p in range(len(is_cached))]
    for start in range(0, max(map(len, sent_indices)), _EXCHANGE_ROW_COUNT):
        chunks = [indices[start : start + _EXCHANGE_ROW_COUNT] for indices in sent_indices]
        row_count = len(chunks[process])
        features = featurizer.featurize(inputs[chunks[process]])[np.arange(row_count)]
        padded = np.pad(features.view(np.uint8), [(0, _EXCHANGE_ROW_COUNT - row_count), (0, 0)])
        for chunk, entries in zip(chunks, multihost_utils.process_allgather(padded), strict=True):
            for index, entry in zip(chunk, entries, strict=False):
                if not is_cached[process, index]:
                    disk_cache.put(inputs.digests[index], entry.tobytes())


def share_features(featurizer: Featurizer, inputs: Inputs) -> None:
    """Puts the features of `inputs` in every process's cache. Each row is computed at most once.

    This is a collective: all processes must call it with the same arguments. Their caches may be
    one directory or several, in any state.

    Args:
      featurizer: A featurizer whose outputs are cached.
      inputs: The images or volumes of one input.
    """
    disk_cache = featurizer.open_cache(inputs.input_spec)
    assert disk_cache is not None
    inputs = inputs[np.unique(inputs.digests, return_index=True)[1]]
    missing_indices = np.flatnonzero(~_gather_cached_mask(disk_cache, inputs).any(0))
    own_inputs = inputs[missing_indices[jax.process_index() :: jax.process_count()]]
    if len(own_inputs):
        log.info("This process encodes %d of %d inputs.", len(own_inputs), len(missing_indices))
    featurizer.featurize(own_inputs)
    runtime.synchronize_processes("features_computed")
    _exchange_features(featurizer, disk_cache, inputs)


def _find_encoded_rows(
    learner: Learner, samples: Samples
) -> tuple[tuple[FrozenBackbone, ...], np.ndarray]:
    """Returns the frozen backbones of `learner`, and the indices of the rows that they may read."""
    max_unlabeled = getattr(learner, "max_unlabeled", 0)
    indices = np.union1d(
        samples.labeled, samples.subsample_indices(samples.unlabeled, max_unlabeled)
    )
    if isinstance(learner, DistillationLearner):
        backbones, teacher_indices = _find_encoded_rows(learner.teacher, samples)
        return backbones, np.union1d(indices, teacher_indices)
    if probe := learner.probe:
        return probe.encoders, np.union1d(indices, probe.select_reference_set(samples))
    encoder = getattr(learner, "encoder", None)
    return (encoder,) if isinstance(encoder, FrozenBackbone) else (), indices


def share_run_features(
    learner: Learner, samples: Samples, inputs: Inputs, assignment: SplitAssignment
) -> None:
    """Calls `share_features` for the training, validation and test rows that a run may encode.

    All processes call it before fitting, so that no later step needs a collective. A process
    computes any further row alone.

    Args:
      learner: The unfitted learner.
      samples: The labeled and unlabeled rows.
      inputs: The inputs of the whole dataset.
      assignment: The split of each of `inputs`.
    """
    backbones, sample_indices = _find_encoded_rows(learner, samples)
    indices = assignment.get_indices("labeled", "unlabeled")[sample_indices]
    if not isinstance(learner, DistillationLearner) or learner.keeps_teacher:
        indices = np.union1d(indices, assignment.get_indices("validation", "test"))
    inputs = inputs[indices]
    for name, part in inputs.input_spec.spatial_parts.items():
        for featurizer in build_spatial_featurizers(backbones, part):
            share_features(featurizer, inputs.get_part(name))
