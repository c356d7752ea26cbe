"""The interface through which a learner logs metrics and saves checkpoints."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rankmatch_jax.models.base import Model


class Checkpoint(NamedTuple):
    """A snapshot of a run.

    Attributes:
      step: The number of completed training steps.
      model: The complete model at `step`.
      state: The result of `flatten_train_state`; None if training cannot resume from `step`.
      logs: The training metrics to log at `step`.
    """

    step: int
    model: Model
    state: Mapping[str, np.ndarray] | None = None
    logs: Mapping[str, float] = {}


class TrainingRecorder:
    """Receives the metrics and checkpoints of one run. This base class discards them."""

    def restore_checkpoint(self) -> Checkpoint | None:
        """Returns the checkpoint to resume from, or None for a new run."""
        return None

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Records the training metrics of `step`."""

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Records `checkpoint` and its metrics, replacing any checkpoint of the same step."""
