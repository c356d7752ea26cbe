"""Distills a teacher into a small network until its development error levels off."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, cast

import numpy as np

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.distillation import (
    HOLDOUT_STEP_FRACTION,
    DistillationLearner,
    DistillationRun,
    compute_holdout_steps,
    evaluate_holdout,
    make_holdout_phase,
    start_distillation,
)
from rankmatch_jax.learners.ensemble_weight import compute_disagreement
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.learners.network import TrainingPhase, train_phases
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.ensemble import Holdout, TeacherStudentEnsemble
from rankmatch_jax.models.probe import ProbeModel
from rankmatch_jax.models.student import StudentModel
from rankmatch_jax.training import loop
from rankmatch_jax.training.batching import ErrorHandler, RunId, map_runs, raise_error
from rankmatch_jax.training.config import TrainConfig

MIN_EVALUATIONS, MAX_EVALUATIONS = 4, 10  # Of the development error in the holdout phase.
# The unlabeled rows that are added to the holdout rows to form the development set.
MAX_DEVELOPMENT_ROWS, DEVELOPMENT_FRACTION = 256, 0.1

log = logging.getLogger(__name__)


def estimate_error_ratio(student: np.ndarray, teacher: np.ndarray, holdout: Holdout) -> float:
    """Estimates the student's RMS error over the teacher's as `sqrt(1 + disagreement^2)`.

    The models' difference needs no labels, so this is far less noisy than a holdout error.

    Args:
      student: The student's predictions for rows that it was not trained on, `[rows, targets]`.
      teacher: The teacher's predictions for the same rows.
      holdout: Provides the teacher's errors.
    """
    return math.hypot(1, compute_disagreement(student, teacher, holdout.teacher - holdout.targets))


def has_leveled_off(errors: Sequence[float], min_improvement: float) -> bool:
    """Returns whether the last third of `errors` lowered their minimum by too small a fraction."""
    if len(errors) < MIN_EVALUATIONS or not min_improvement:
        return False
    recent_count = max(len(errors) // 3, 2)
    return min(errors[-recent_count:]) > (1 - min_improvement) * min(errors[:-recent_count])


def _list_evaluation_steps(config: TrainConfig) -> list[int]:
    """Returns evenly spaced log steps, up to the step at which the learning rate decays."""
    log_count = math.ceil(compute_holdout_steps(config) / config.log_every)
    counts = np.ceil(np.arange(1, MAX_EVALUATIONS + 1) * log_count / MAX_EVALUATIONS).astype(int)
    return np.unique(np.minimum(counts * config.log_every, config.steps)).tolist()


@dataclasses.dataclass(frozen=True)
class CompactLearner(DistillationLearner):
    """A distillation that keeps the student alone. A resumed run fits its teacher again.

    The holdout phase lasts until the development error levels off. The final phase then adds the
    holdout rows, and has the same share of the steps as if the run had not stopped early.

    Attributes:
      min_improvement: The fraction for `has_leveled_off`; 0 trains for all of `train.steps`.
    """

    keeps_teacher: ClassVar[bool] = False

    student_weight: float | None = 1.0
    min_improvement: float = 0.0

    def pack_model(self, ensemble: TeacherStudentEnsemble) -> Model | None:
        if ensemble.student is None:
            return None
        return StudentModel(
            student=ensemble.student,
            median_calibration=cast(ProbeModel, ensemble.teacher).median_calibration,
            augmentations=ensemble.augmentations,
            holdout=ensemble.holdout,
        )

    def unpack_model(self, model: Model, samples: Samples) -> TeacherStudentEnsemble:
        if not isinstance(model, StudentModel):
            return super().unpack_model(model, samples)
        return dataclasses.replace(
            self.fit_teacher(samples),
            student=model.student,
            augmentations=model.augmentations,
            holdout=model.holdout,
        )

    @classmethod
    def fit_batched(
        cls, requests: Mapping[RunId, FitRequest], on_error: ErrorHandler
    ) -> dict[RunId, Model]:
        runs = map_runs(start_distillation, requests, on_error=on_error)
        runs = map_runs(_run_holdout_phase, runs, on_error=on_error)
        checkpoints = train_phases({i: _make_final_phase(run) for i, run in runs.items()}, on_error)
        return {i: runs[i].wrap_checkpoint(student).model for i, student in checkpoints.items()}


def _get_development_errors(run: DistillationRun) -> tuple[float, ...]:
    return run.ensemble.holdout.development_errors if run.ensemble.holdout else ()


def _list_pending_evaluations(run: DistillationRun) -> list[int]:
    """Returns the steps at which the holdout phase may still evaluate; none once it has ended."""
    learner, errors = cast(CompactLearner, run.learner), _get_development_errors(run)
    if has_leveled_off(errors, learner.min_improvement):
        return []
    return _list_evaluation_steps(learner.student.train_config)[len(errors) :]


def _run_holdout_phase(run: DistillationRun) -> DistillationRun:
    """Trains without the development set, and evaluates on it, until the error levels off."""
    if not _list_pending_evaluations(run):
        return run
    samples, phase = run.samples, make_holdout_phase(run)
    row_count = min(int(DEVELOPMENT_FRACTION * len(samples.unlabeled)), MAX_DEVELOPMENT_ROWS)
    extra_indices = samples.subsample_indices(samples.unlabeled, row_count)
    excluded_indices = np.union1d(phase.excluded_indices, extra_indices)
    phase = dataclasses.replace(phase, excluded_indices=excluded_indices)
    inputs = samples.inputs[samples.subsample_indices(excluded_indices, 2 * MAX_DEVELOPMENT_ROWS)]
    teacher, job = cast(Model, phase.teacher), phase.learner.create_job(phase)
    teacher_mean = predict_dataset(teacher, inputs, teacher.predict_mean)
    while pending_steps := _list_pending_evaluations(run):
        checkpoint = run.checkpoint
        if checkpoint is None or checkpoint.step < pending_steps[0]:
            job = dataclasses.replace(job, stop_step=pending_steps[0], recorder=run)
            checkpoint = loop.run_training({0: job}, raise_error)[0]
            job = job.resume_from(checkpoint)
        errors = _get_development_errors(run)
        run = evaluate_holdout(checkpoint, phase, dataclasses.replace(run, checkpoint=checkpoint))
        student_mean = predict_dataset(checkpoint.model, inputs, checkpoint.model.predict_mean)
        holdout = cast(Holdout, run.ensemble.holdout)
        error = estimate_error_ratio(student_mean, teacher_mean, holdout)
        run = run.replace_holdout(dataclasses.replace(holdout, development_errors=(*errors, error)))
    log.info("The student's development error is %.2f times its teacher's.", error)
    run.save_if_complete()
    return run


def _make_final_phase(run: DistillationRun) -> TrainingPhase:
    """Returns the final phase, with fewer steps if the holdout phase has stopped early."""
    phase, config = run.make_final_phase(), run.learner.student.train_config
    evaluation_steps = _list_evaluation_steps(config)
    holdout_steps = evaluation_steps[len(_get_development_errors(run)) - 1]
    if holdout_steps == evaluation_steps[-1]:
        return phase
    steps = round(holdout_steps / HOLDOUT_STEP_FRACTION / config.log_every) * config.log_every
    log.info("The error leveled off at step %d, so training ends at step %d.", holdout_steps, steps)
    train_config = dataclasses.replace(config, steps=steps)
    return dataclasses.replace(
        phase, learner=dataclasses.replace(phase.learner, train_config=train_config)
    )
