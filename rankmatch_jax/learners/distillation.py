"""Distills a teacher into a student network, and ensembles the two."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import numpy as np

from rankmatch_jax.data.samples import Samples
from rankmatch_jax.learners.augmentation_selection import disable_augmentations, select_by_probe
from rankmatch_jax.learners.ensemble_weight import estimate_student_weight
from rankmatch_jax.learners.learner import FitRequest, Learner
from rankmatch_jax.learners.network import NetworkLearner, TrainingPhase, train_phases
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.models.ensemble import DOMINANT_WEIGHT, Holdout, TeacherStudentEnsemble
from rankmatch_jax.training.batching import ErrorHandler, RunId, map_runs, raise_error
from rankmatch_jax.training.config import TrainConfig
from rankmatch_jax.training.optimizer import TRAPEZOID_DECAY_START
from rankmatch_jax.training.recorder import Checkpoint, TrainingRecorder

HOLDOUT_FOLD_COUNT = 4  # The holdout phase excludes the labels of one fold.
HOLDOUT_STEP_FRACTION = TRAPEZOID_DECAY_START  # So that this schedule decays in the final phase.
FULL_DISTILLATION_THRESHOLD = 0.4  # Above this student weight, the distillation weight decreases.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DistillationLearner(Learner):
    """Fits the teacher, and then trains the student on the labels and the teacher's predictions.

    In the holdout phase, the student and a second teacher are trained without a quarter of the
    labels. Their errors on those labels determine the student's ensemble weight, and the
    distillation weight of the final phase, which uses all labels.

    Attributes:
      keeps_teacher: Whether the fitted model includes the teacher.
      distillation_weight: The maximum weight of the distillation loss.
      student_weight: A fixed ensemble weight, which skips the holdout phase.
      stop_rejected_student: Whether a student whose estimated weight is 0 has no final phase.
      max_unlabeled: The maximum number of unlabeled rows that the student trains on.
      checked_augmentations: The keys under `augment` to disable if they change the targets.
    """

    keeps_teacher: ClassVar[bool] = True

    teacher: Learner
    student: NetworkLearner
    distillation_weight: float = 1.0
    student_weight: float | None = None
    stop_rejected_student: bool = False
    max_unlabeled: int = 3000
    checked_augmentations: tuple[str, ...] = ()

    @property
    def probe(self) -> Any:
        return self.teacher.probe

    def compute_distillation_weight(self, student_weight: float) -> float:
        """Returns the weight of the distillation loss after the holdout phase."""
        if self.student_weight is not None:
            return self.distillation_weight
        scale = min((1 - student_weight) / (1 - FULL_DISTILLATION_THRESHOLD), 1)
        return self.distillation_weight * scale

    def fit_teacher(self, samples: Samples) -> TeacherStudentEnsemble:
        """Returns an ensemble that has no student yet."""
        teacher = self.teacher.fit(samples)
        return TeacherStudentEnsemble(
            task=samples.task, teacher=teacher, student_weight=self.student_weight
        )

    def pack_model(self, ensemble: TeacherStudentEnsemble) -> Model | None:
        """Returns the model that a checkpoint stores for `ensemble`, or None to store nothing."""
        return ensemble

    def unpack_model(self, model: Model, samples: Samples) -> TeacherStudentEnsemble:
        """Inverts `pack_model` for a run on `samples`."""
        return cast(TeacherStudentEnsemble, model)

    def fit(self, samples: Samples) -> Model:
        return self.fit_batched({0: FitRequest(self, samples)}, raise_error)[0]

    @classmethod
    def fit_batched(
        cls, requests: Mapping[RunId, FitRequest], on_error: ErrorHandler
    ) -> dict[RunId, Model]:
        runs = map_runs(start_distillation, requests, on_error=on_error)
        unweighted = {i: run for i, run in runs.items() if run.ensemble.student_weight is None}
        runs = {i: run for i, run in runs.items() if i not in unweighted}
        runs |= _run_holdout_phases(unweighted, on_error)
        phases = {i: run.make_final_phase() for i, run in runs.items() if not run.is_stopped}
        checkpoints = {i: cast(Checkpoint, runs[i].checkpoint) for i in runs if i not in phases}
        checkpoints |= train_phases(phases, on_error)
        return {i: runs[i].wrap_checkpoint(student).model for i, student in checkpoints.items()}


@dataclasses.dataclass(frozen=True)
class DistillationRun(TrainingRecorder):
    """One run between two phases. As the student's recorder, it saves the run's model.

    Attributes:
      samples: The student's samples, with at most `learner.max_unlabeled` unlabeled rows.
      checkpoint: The student's latest checkpoint.
    """

    learner: DistillationLearner
    samples: Samples
    recorder: TrainingRecorder
    ensemble: TeacherStudentEnsemble
    checkpoint: Checkpoint | None

    @property
    def is_stopped(self) -> bool:
        """Whether training has ended, since the holdout phase gave the student a weight of 0."""
        is_rejected = self.learner.student_weight is None and self.ensemble.student_weight == 0
        return is_rejected and self.learner.stop_rejected_student

    def wrap_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Converts a checkpoint of the student to one of the run's model."""
        ensemble = dataclasses.replace(self.ensemble, student=checkpoint.model)
        return checkpoint._replace(model=cast(Model, self.learner.pack_model(ensemble)))

    def replace_holdout(self, holdout: Holdout) -> "DistillationRun":
        """Returns the run with `holdout` in its ensemble."""
        ensemble = dataclasses.replace(self.ensemble, holdout=holdout)
        return dataclasses.replace(self, ensemble=ensemble)

    def save_if_complete(self) -> None:
        """Saves the holdout phase's results if the final phase has no step at which to do so."""
        steps = self.learner.student.train_config.steps
        if self.checkpoint and (self.is_stopped or self.checkpoint.step >= steps):
            self.save_checkpoint(self.checkpoint._replace(logs={}))

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        self.recorder.log_metrics(step, values)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.recorder.save_checkpoint(self.wrap_checkpoint(checkpoint))

    def make_phase(self, teacher: Model, distillation_weight: float) -> TrainingPhase:
        """Returns a phase that trains the student on all labels until the last step."""
        student = self.learner.student
        augment_config = disable_augmentations(student.augment_config, self.ensemble.augmentations)
        return TrainingPhase(
            learner=dataclasses.replace(student, augment_config=augment_config),
            samples=self.samples,
            recorder=self,
            checkpoint=self.checkpoint,
            teacher=teacher,
            distillation_weight=distillation_weight,
        )

    def make_final_phase(self) -> TrainingPhase:
        weight = self.learner.compute_distillation_weight(self.ensemble.student_weight or 0.0)
        return self.make_phase(self.ensemble.teacher, weight)


def start_distillation(request: FitRequest) -> DistillationRun:
    """Restores a run, or fits and saves its teacher; then selects the student's augmentations."""
    learner, samples, recorder = request
    checkpoint = recorder.restore_checkpoint()
    if checkpoint is None:
        ensemble = learner.fit_teacher(samples)
        if model := learner.pack_model(ensemble):
            recorder.save_checkpoint(Checkpoint(step=0, model=model))
    else:
        ensemble = learner.unpack_model(checkpoint.model, samples)
        checkpoint = checkpoint._replace(model=ensemble.student) if ensemble.student else None
    if ensemble.student is None and learner.checked_augmentations and not ensemble.augmentations:
        augmentations = select_by_probe(
            samples, learner.probe, learner.student.augment_config, learner.checked_augmentations
        )
        ensemble = dataclasses.replace(ensemble, augmentations=augmentations)
    return DistillationRun(
        learner=learner,
        samples=samples.limit_unlabeled(learner.max_unlabeled),
        recorder=recorder,
        ensemble=ensemble,
        checkpoint=checkpoint,
    )


def _add_same_group_rows(samples: Samples, holdout_indices: np.ndarray) -> np.ndarray:
    """Returns `holdout_indices` plus the unlabeled rows in the same groups, to prevent leakage.

    Returns `holdout_indices` unchanged if that would exclude more than half of the unlabeled rows.
    """
    unlabeled, group_ids = samples.unlabeled, samples.group_ids
    same_group_indices = unlabeled[np.isin(group_ids[unlabeled], group_ids[holdout_indices])]
    if len(same_group_indices) > len(unlabeled) / 2:
        return holdout_indices
    return np.union1d(holdout_indices, same_group_indices)


def _keep_rare_classes(samples: Samples, holdout_indices: np.ndarray) -> np.ndarray:
    """Removes groups from `holdout_indices` until it has at most half of each class's examples."""
    is_example = np.hstack([samples.targets == 1, samples.targets == 0])
    group_ids = samples.group_ids if samples.labeled_group_count > 1 else np.arange(len(samples))
    for column in is_example.T:
        while 2 * column[holdout_indices].sum() > column.sum():
            group_id = group_ids[holdout_indices[column[holdout_indices].argmax()]]
            holdout_indices = holdout_indices[group_ids[holdout_indices] != group_id]
    return holdout_indices


def select_holdout_indices(samples: Samples) -> np.ndarray:
    """Returns the labeled rows of the holdout fold. Every class keeps examples outside it.

    If that leaves no fold, since no class has examples in two groups, classes are disregarded.
    """
    folds = samples.make_folds(HOLDOUT_FOLD_COUNT)
    folds = [fold for fold in folds if 2 * len(fold) <= len(samples.labeled)]
    if not samples.task.is_categorical:
        return folds[0]
    return next(filter(len, (_keep_rare_classes(samples, fold) for fold in folds)), folds[0])


def compute_holdout_steps(config: TrainConfig) -> int:
    """Returns the log step at which a holdout phase of full length ends."""
    log_count = max(round(HOLDOUT_STEP_FRACTION * config.steps / config.log_every), 1)
    return min(log_count * config.log_every, config.steps)


def make_holdout_phase(run: DistillationRun) -> TrainingPhase:
    """Selects the holdout fold, and fits a teacher without it."""
    samples, config = run.samples, run.learner.student.train_config
    excluded_indices = _add_same_group_rows(samples, select_holdout_indices(samples))
    teacher = run.learner.teacher.fit(samples.drop_rows(excluded_indices))
    return dataclasses.replace(
        run.make_phase(teacher, run.learner.distillation_weight),
        excluded_indices=excluded_indices,
        stop_step=compute_holdout_steps(config),
    )


def evaluate_holdout(
    checkpoint: Checkpoint, phase: TrainingPhase, run: DistillationRun
) -> DistillationRun:
    """Returns `run` with predictions for the holdout rows, and a student weight if it had none."""
    samples, student, teacher = run.samples, checkpoint.model, cast(Model, phase.teacher)
    indices = np.intersect1d(samples.labeled, phase.excluded_indices)
    task, inputs, targets = samples.task, samples.inputs[indices], samples.targets[indices]
    means = [predict_dataset(model, inputs, model.predict_mean) for model in (student, teacher)]
    (student_mean, teacher_mean), group_ids = means, samples.group_ids[indices]
    weight = run.ensemble.student_weight
    if weight is None:
        weight = estimate_student_weight(
            task, targets, student_mean, teacher_mean, teacher.apply_decision_rule, group_ids
        )
        log.info("Student ensemble weight: %.2f, from %d held-out labels.", weight, len(indices))
        run = dataclasses.replace(run, checkpoint=checkpoint)
    holdout = Holdout(
        targets=targets,
        group_ids=group_ids,
        student=student.apply_decision_rule(student_mean),
        teacher=teacher.apply_decision_rule(teacher_mean),
        blend=teacher.apply_decision_rule(task.blend_predictions(weight, *means)),
    )
    ensemble = dataclasses.replace(run.ensemble, student_weight=weight, holdout=holdout)
    run = dataclasses.replace(run, ensemble=ensemble)
    if run.is_stopped:
        log.info("The student's weight is 0, so its training ends at step %d.", checkpoint.step)
    return run


def _run_holdout_phases(
    runs: Mapping[RunId, DistillationRun], on_error: ErrorHandler
) -> dict[RunId, DistillationRun]:
    """Returns the runs that succeed, each with a student weight and holdout predictions."""
    phases = map_runs(make_holdout_phase, runs, on_error=on_error)
    checkpoints = train_phases(phases, on_error)
    runs = map_runs(evaluate_holdout, checkpoints, phases, runs, on_error=on_error)
    # Prediction intervals depend on the errors of a dominant student after its last step. So an
    # unsaved copy of that student trains to the end without the holdout labels.
    copies = {
        run_id: dataclasses.replace(
            phases[run_id],
            recorder=TrainingRecorder(),
            checkpoint=run.checkpoint,
            distillation_weight=run.make_final_phase().distillation_weight,
            stop_step=None,
        )
        for run_id, run in runs.items()
        if (run.ensemble.student_weight or 0) >= DOMINANT_WEIGHT
    }
    checkpoints = train_phases(copies, on_error)
    other_runs = {run_id: run for run_id, run in runs.items() if run_id not in copies}
    runs = other_runs | map_runs(evaluate_holdout, checkpoints, phases, runs, on_error=on_error)
    return {i: runs[i] for i in map_runs(DistillationRun.save_if_complete, runs, on_error=on_error)}
