"""The data and the learner of a run, from which its duration is estimated."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from rankmatch_jax.config import builders, resolve
from rankmatch_jax.config.components import NO_COMPONENTS, DatasetInfo, UserComponents
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data.decoding.input_spec import InputSpec
from rankmatch_jax.data.samples import Samples
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.learners.distillation import DistillationLearner
from rankmatch_jax.learners.frozen_backbone import FrozenBackbone
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.learners.network import NetworkLearner


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """A run before it trains.

    Attributes:
      settings: The explicit settings.
      config: Their resolved config.
      learner: The unfitted learner of `config`.
      dataset_info: The dataset for which `config` was resolved.
      validated: The dataset.
      samples: Its training rows.
      training_indices: The dataset's row for each of `samples`.
      fixed_keys: The keys that a plan must not change.
      components: The objects that were passed to `train`.
      scored_indices: The dataset's rows in the test and validation splits, by split. None if the
        model is not scored, as in an estimator's `fit`.
      is_pool_planned: Whether `data.pool_size` is final.
    """

    settings: Settings
    config: Settings
    learner: Learner
    dataset_info: DatasetInfo
    validated: ValidatedDataset
    samples: Samples
    training_indices: np.ndarray
    fixed_keys: Collection[str]
    components: UserComponents = NO_COMPONENTS
    scored_indices: dict[str, np.ndarray] | None = None
    is_pool_planned: bool = False

    @property
    def input_spec(self) -> InputSpec:
        return self.samples.inputs.input_spec

    @property
    def time_limit(self) -> float | None:
        return self.config["train.time_limit"]

    @property
    def network(self) -> NetworkLearner | None:
        """The learner of the network that the run trains, if any."""
        if isinstance(self.learner, DistillationLearner):
            return self.learner.student
        return self.learner if isinstance(self.learner, NetworkLearner) else None

    @property
    def encoders(self) -> tuple[FrozenBackbone, ...]:
        """The frozen backbones whose features the learner reads."""
        if self.learner.probe:
            return self.learner.probe.encoders
        encoder = getattr(self.learner, "encoder", None)
        return (encoder,) if isinstance(encoder, FrozenBackbone) else ()

    def count_scored_rows(self, split: str) -> int:
        """Returns the number of rows of `split` that the run predicts."""
        return len(self.scored_indices[split]) if self.scored_indices else 0

    def is_adjustable(self, key: str) -> bool:
        """Returns whether the run has the config key `key`, and a time limit may change it."""
        has_limit = self.time_limit is not None
        return has_limit and key in self.config and key not in self.fixed_keys

    @property
    def has_adjustable_pool(self) -> bool:
        """Whether a plan may reduce the pool, on which the steps in `train.epochs` depend."""
        has_fixed_epochs = self.network is not None and "train.epochs" in self.fixed_keys
        is_final = self.is_pool_planned or has_fixed_epochs
        return self.is_adjustable("data.pool_size") and not is_final

    @property
    def has_adjustable_steps(self) -> bool:
        return self.is_adjustable("train.steps") and "train.epochs" not in self.fixed_keys

    @property
    def keeps_teacher(self) -> bool:
        """Whether the model is an ensemble of a teacher and a student."""
        return isinstance(self.learner, DistillationLearner) and self.learner.keeps_teacher

    @property
    def discards_teacher(self) -> bool:
        """Whether the run fits a teacher that its model does not include."""
        return isinstance(self.learner, DistillationLearner) and not self.learner.keeps_teacher

    @property
    def is_student_optional(self) -> bool:
        """Whether a plan may fit the teacher alone: no setting asks for its student."""
        student_keys = ("method", "model.student_share", "model.backbone", "model.init")
        return (
            self.keeps_teacher
            and self.has_adjustable_steps
            and "train.min_steps" not in self.fixed_keys
            and not any(key in self.settings for key in student_keys)
        )

    def replace_settings(self, overrides: dict[str, Any]) -> "Workload":
        """Returns the workload with other values for some keys, and the learner for those."""
        settings = {**self.settings, **overrides}
        config = resolve.resolve_settings(settings, self.dataset_info, self.components)
        learner = builders.build_learner(config, self.dataset_info, self.components)
        if learner.probe:
            learner.probe.copy_cache_from(self.learner.probe)
        return dataclasses.replace(self, settings=settings, config=config, learner=learner)

    def replace_input_spec(self, input_spec: InputSpec) -> "Workload":
        """Returns the workload whose inputs are decoded by `input_spec`."""
        inputs = dataclasses.replace(self.samples.inputs, input_spec=input_spec)
        return dataclasses.replace(self, samples=dataclasses.replace(self.samples, inputs=inputs))
