"""The learner interface: a learner fits a model to samples."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.models.base import Model
from rankmatch_jax.training.batching import ErrorHandler, RunId, map_runs
from rankmatch_jax.training.recorder import Checkpoint, TrainingRecorder


class FitRequest(NamedTuple):
    """The arguments of one run in `Learner.fit_batched`."""

    learner: Any
    samples: Samples
    recorder: TrainingRecorder = TrainingRecorder()


class Learner:
    """The base class of learners. A subclass is a frozen dataclass that defines `fit`.

    Attributes:
      tasks: The supported values of `data.task`.
    """

    tasks: ClassVar[tuple[str, ...]] = ("distribution", "regression")

    def fit(self, samples: Samples) -> Model:
        """Returns a model fitted to the labeled and unlabeled rows of `samples`."""
        raise NotImplementedError(f"{type(self).__name__} must define fit(samples).")

    @classmethod
    def fit_batched(
        cls, requests: Mapping[RunId, FitRequest], on_error: ErrorHandler
    ) -> dict[RunId, Model]:
        """Fits several runs, and saves each final model through its recorder.

        Learners that train networks override this to resume from checkpoints and to vmap runs.

        Args:
          requests: By run id. Every learner is an instance of this class.
          on_error: Called with the id and the exception of each run that fails.

        Returns:
          The models by run id, without the runs that failed.
        """

        def fit_and_save(request: FitRequest) -> Model:
            model = request.learner.fit(request.samples)
            request.recorder.save_checkpoint(Checkpoint(step=0, model=model, logs={"fitted": 1}))
            return model

        return map_runs(fit_and_save, requests, on_error=on_error)

    @property
    def probe(self) -> Any:
        """The learner's `GaussianProcessProbe`, which diagnostics refit in seconds, or None."""
        return None
