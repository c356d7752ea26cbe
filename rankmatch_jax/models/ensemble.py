"""The weighted ensemble of a teacher and its student network."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rankmatch_jax.models.base import FeatureLookup, Featurizer, Model, serializable
from rankmatch_jax.tasks import Task

# From this student weight on, the ensemble's errors are distributed more like the student's.
DOMINANT_WEIGHT = 0.5


@serializable
class Holdout:
    """The labels that the holdout phase excluded from training, and predictions for them.

    Attributes:
      targets: `[rows, targets]`.
      group_ids: `[rows]`.
      student: The student's predictions, `[rows, targets]`.
      teacher: The predictions of a teacher fitted without these labels, `[rows, targets]`.
      blend: The predictions of the ensemble of those two models, `[rows, targets]`.
      development_errors: For a student that is kept alone, its estimated error over the teacher's
        at each evaluation so far.
    """

    targets: np.ndarray
    group_ids: np.ndarray
    student: np.ndarray
    teacher: np.ndarray
    blend: np.ndarray
    development_errors: tuple[float, ...] = ()


@serializable
class TeacherStudentEnsemble(Model):
    """Averages the predictions of a teacher and a student with `Task.blend_predictions`.

    Attributes:
      student: None before the student's first checkpoint.
      student_weight: In [0, 1]. None until the holdout phase ends; the teacher then predicts alone.
      augmentations: Whether each tested key under `augment` preserves the targets.
      holdout: The data that determined `student_weight`; None if `model.student_share` fixed it.
    """

    task: Task
    teacher: Model
    student: Model | None = None
    student_weight: float | None = None
    augmentations: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    holdout: Holdout | None = None

    @property
    def _active_student(self) -> Model | None:
        return self.student if self.student_weight else None

    @property
    def out_of_fold_predictions(self) -> np.ndarray | None:  # type: ignore[override]
        return self.teacher.out_of_fold_predictions

    @property
    def featurizers(self) -> tuple[Featurizer, ...]:
        student = self._active_student
        return self.teacher.featurizers + (student.featurizers if student else ())

    def blend_means(self, teacher_mean: Any, student_mean: Any) -> Any:
        """Returns the ensemble's mean. `student_mean` may be None if the student has no weight."""
        if student_mean is None or not self.student_weight:
            return teacher_mean
        return self.task.blend_predictions(self.student_weight, student_mean, teacher_mean)

    def predict_mean(self, get_features: FeatureLookup) -> Any:
        teacher_mean, student = self.teacher.predict_mean(get_features), self._active_student
        student_mean = student.predict_mean(get_features) if student else None
        return self.blend_means(teacher_mean, student_mean)

    def apply_decision_rule(self, means: Any) -> Any:
        return self.teacher.apply_decision_rule(means)

    def compute_embeddings(self, get_features: FeatureLookup) -> Any:
        return (self._active_student or self.teacher).compute_embeddings(get_features)

    def compute_ood_features(self, get_features: FeatureLookup) -> Any:
        return self.teacher.compute_ood_features(get_features)

    def get_submodels(self) -> Mapping[str, Model]:
        return {"teacher": self.teacher} | ({"student": self.student} if self.student else {})

    def get_summary(self) -> dict[str, Any]:
        summary = {"views": dict(self.augmentations)} if self.augmentations else {}
        return {"student_share": self.student_weight or 0.0, **summary}
