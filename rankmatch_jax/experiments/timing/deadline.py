"""A learner that ends training at a checkpoint if the run has become slower than planned."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.distillation import DistillationLearner
from rankmatch_jax.learners.learner import FitRequest, Learner
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.ensemble import TeacherStudentEnsemble
from rankmatch_jax.training.batching import ErrorHandler, RunId, map_runs, raise_error
from rankmatch_jax.training.recorder import Checkpoint, TrainingRecorder

log = logging.getLogger(__name__)


class _DeadlineExceededError(Exception):
    """Ends training. `checkpoint` is saved."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint


@dataclasses.dataclass(frozen=True)
class _DeadlineRecorder(TrainingRecorder):
    """Forwards to `recorder`, and raises `_DeadlineExceededError` after a late checkpoint."""

    recorder: TrainingRecorder
    learner: "DeadlineLearner"

    def restore_checkpoint(self) -> Checkpoint | None:
        checkpoint, ensemble = self.recorder.restore_checkpoint(), self.learner.initial_ensemble
        if checkpoint is not None or ensemble is None:
            return checkpoint
        if model := cast(DistillationLearner, self.learner.learner).pack_model(ensemble):
            self.recorder.save_checkpoint(Checkpoint(step=0, model=model))
        return Checkpoint(step=0, model=ensemble)

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        self.recorder.log_metrics(step, values)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.recorder.save_checkpoint(checkpoint)
        if 0 < checkpoint.step < self.learner.steps and self.learner.is_past_deadline():
            raise _DeadlineExceededError(checkpoint)


@dataclasses.dataclass(frozen=True)
class DeadlineLearner(Learner):
    """Wraps a learner that trains a network. `fit_batched` has the deadline, and `fit` has none.

    Attributes:
      learner: The wrapped learner.
      steps: Its `train.steps`.
      is_past_deadline: Is called after each checkpoint, by every process.
      initial_ensemble: A distillation's teacher and augmentations, if planning has fitted them.
    """

    learner: Learner
    steps: int
    is_past_deadline: Callable[[], bool]
    initial_ensemble: TeacherStudentEnsemble | None = None

    @property
    def probe(self) -> Any:
        return self.learner.probe

    def fit(self, samples: Samples) -> Model:
        return self.learner.fit(samples)

    @classmethod
    def fit_batched(
        cls, requests: Mapping[RunId, FitRequest], on_error: ErrorHandler
    ) -> dict[RunId, Model]:
        return map_runs(_fit_until_deadline, requests, on_error=on_error)


def _fit_until_deadline(request: FitRequest) -> Model:
    wrapper, samples, recorder = request
    request = FitRequest(wrapper.learner, samples, _DeadlineRecorder(recorder, wrapper))
    try:
        return wrapper.learner.fit_batched({0: request}, raise_error)[0]
    except _DeadlineExceededError as error:
        log.warning(
            "Warning: the run became slower than planned, so train.time_limit ends training at"
            " step %d of %d.",
            error.checkpoint.step,
            wrapper.steps,
        )
        return error.checkpoint.model
