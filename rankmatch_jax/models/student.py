"""A distilled network that is stored without its teacher."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rankmatch_jax.models.base import FeatureLookup, Featurizer, Model, serializable
from rankmatch_jax.models.ensemble import Holdout
from rankmatch_jax.models.probe import MedianCalibration


@serializable
class StudentModel(Model):
    """A student network with the decision rule of its teacher.

    Attributes:
      student: The network, which has learned the teacher's conditional means.
      median_calibration: The teacher's map from means to medians, if it has one.
      augmentations: Whether each tested key under `augment` preserves the targets.
      holdout: The latest evaluation of the holdout phase; None before the first.
    """

    student: Model
    median_calibration: MedianCalibration | None = None
    augmentations: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    holdout: Holdout | None = None

    @property
    def featurizers(self) -> tuple[Featurizer, ...]:
        return self.student.featurizers

    def predict_mean(self, get_features: FeatureLookup) -> Any:
        return self.student.predict_mean(get_features)

    def apply_decision_rule(self, means: Any) -> Any:
        return self.median_calibration(means) if self.median_calibration else means

    def compute_embeddings(self, get_features: FeatureLookup) -> Any:
        return self.student.compute_embeddings(get_features)

    def compute_ood_features(self, get_features: FeatureLookup) -> Any:
        return self.student.compute_ood_features(get_features)

    def get_summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"views": dict(self.augmentations)} if self.augmentations else {}
        if self.holdout:
            summary["development_errors"] = list(self.holdout.development_errors)
        return summary
