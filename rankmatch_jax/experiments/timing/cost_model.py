"""Estimates the seconds that the remaining stages of a run take.

The constants are seconds at the default `MachineSpeed`. A measurement replaces the estimate of
a featurizer or of the train step as soon as there is one.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from rankmatch_jax.diagnostics import learning_curves, ood
from rankmatch_jax.experiments.timing.measurement import (
    FeatureTimer,
    MachineSpeed,
    NetworkSize,
    StepTiming,
    compute_network_size,
)
from rankmatch_jax.experiments.timing.work_plan import PRIORITY_POOL_SIZE, WorkCosts
from rankmatch_jax.experiments.timing.workload import Workload
from rankmatch_jax.learners import augmentation_selection
from rankmatch_jax.learners.distillation import DistillationLearner
from rankmatch_jax.learners.network import NetworkLearner
from rankmatch_jax.learners.probe.gaussian_process import MAX_INDUCING_POINTS
from rankmatch_jax.learners.probe.probe import MAX_TUNING_LABELS
from rankmatch_jax.learners.probe.targets import group_target_columns
from rankmatch_jax.models.encoder import find_encoder
from rankmatch_jax.networks.cpu_kernels import cpu_ops

MIN_POOL_SIZE, POOL_SIZE_RATIO = 100, 1.08
MIN_STEPS = 10
MIN_OPTIONAL_STUDENT_STEPS = 100  # With fewer, the time is better spent on the probe's pool.
# A student trains for 1.4 times `train.steps` if its ensemble weight is large, for 0.6 times if
# `train.stop_rejected_student` ends it, and otherwise for `train.steps`.
HOLDOUT_STEP_FACTOR = 1.15
CHECKPOINT_COUNT = 8

# The cost of a backward pass relative to a forward pass. LoRA's frozen kernels need no gradient.
BACKWARD_FACTOR, LORA_BACKWARD_FACTOR = 2.0, 1.3
# The fraction of a large matrix product's speed that a network reaches.
CPU_EFFICIENCY, CPU_BFLOAT16_EFFICIENCY, ACCELERATOR_EFFICIENCY = 0.9, 0.4, 0.2
# Augmentation and the optimizer are bound by memory. These are their equivalents in operations.
FLOPS_PER_INPUT_VALUE, FLOPS_PER_PARAMETER = 2000, 1500
STEP_OVERHEAD_SECONDS = 3e-4
VECTOR_COMPILE_SECONDS, SPATIAL_COMPILE_SECONDS = 4.0, 35.0
PREDICTION_COMPILE_FRACTION = 0.1  # The compile time of the forward pass, relative to the step's.
CHECKPOINT_SECONDS, CHECKPOINT_SECONDS_PER_PARAMETER = 0.1, 1e-7
RESULTS_SECONDS = 0.7
SHARED_REFIT_FRACTION = 0.4  # The cost of a refit that shares Gram matrices, relative to a fit.
# A run that trains on fewer input values is not traced to count its operations.
MIN_TRACED_INPUT_VALUES = 2e6


def estimate_probe_fit(label_count: float, pool_size: int, is_spatial: bool) -> float:
    """Returns the seconds of one probe fit for one set of targets, given its kernel set."""
    tuning_seconds = 0.05 + 1.5 * (min(label_count, MAX_TUNING_LABELS) / MAX_TUNING_LABELS) ** 2
    posterior_seconds = 3e-10 * label_count * min(label_count, MAX_INDUCING_POINTS) ** 2
    feature_seconds = label_count * (1e-3 + 1e-6 * pool_size) * (1 if is_spatial else 0.1)
    return tuning_seconds + posterior_seconds + feature_seconds


def estimate_kernel_set(pool_size: int, is_spatial: bool) -> float:
    """Returns the seconds of reading and decomposing the features of a reference set."""
    return (0.5 + 1e-3 * pool_size + 2e-7 * pool_size**2) * (1 if is_spatial else 0.1)


def create_feature_timers(workload: Workload, indices: np.ndarray) -> list[FeatureTimer]:
    """Returns a timer for each encoder and input or, without encoders, for decoding each input."""
    inputs, timers = workload.validated.make_inputs(workload.input_spec), []
    for name, spec in workload.input_spec.spatial_parts.items():
        featurizers: list[object] = [f for e in workload.encoders for f in e.get_featurizers(spec)]
        if not featurizers and workload.network:
            featurizers = [workload.network.resizer]
        timers += [FeatureTimer(f, inputs.get_part(name), indices) for f in featurizers]
    return timers


@dataclasses.dataclass(frozen=True, eq=False)
class RowSelector:
    """Selects the dataset's rows that a run featurizes, for each pool size that it can have."""

    workload: Workload

    @functools.cached_property
    def pool_sizes(self) -> list[int]:
        """The sizes that a plan can choose, ascending. The last is that of the config."""
        workload, probe = self.workload, self.workload.learner.probe
        size = workload.config.get("data.pool_size", probe.pool_size if probe else 0)
        if probe and not probe.pool_size:  # The method reads no unlabeled rows.
            size = 0
        sizes = {size := min(size, len(workload.samples))}
        if workload.has_adjustable_pool:
            sizes |= {0, min(PRIORITY_POOL_SIZE, size)}
            while (size := round(size / POOL_SIZE_RATIO)) >= MIN_POOL_SIZE:
                sizes.add(size)
        return sorted(sizes)

    @functools.cached_property
    def required_rows(self) -> np.ndarray:
        """The rows of every plan. Those that the selection of settings reads are first."""
        workload, samples = self.workload, self.workload.samples
        first = samples.subsample_indices(samples.labeled, augmentation_selection.MAX_LABELS)
        indices = [first, np.setdiff1d(samples.labeled, first)]
        if isinstance(workload.learner, NetworkLearner) and workload.learner.uses_unlabeled:
            indices.append(samples.unlabeled)
        scored_rows = list((workload.scored_indices or {}).values())
        if workload.discards_teacher:  # Its teacher predicts no scored row.
            scored_rows = []
        return np.concatenate([workload.training_indices[np.concatenate(indices)], *scored_rows])

    def _list_pools(self, candidates: np.ndarray) -> dict[int, np.ndarray]:
        """Returns the unlabeled rows of each pool. Those of smaller pools are first."""
        samples, pools = self.workload.samples, {}
        for size in reversed(self.pool_sizes):
            candidates = pools[size] = samples.subsample_indices(candidates, size)
        indices, rows = np.empty(0, int), {}
        for size in self.pool_sizes:
            added = np.setdiff1d(np.intersect1d(pools[size], samples.unlabeled), indices)
            indices = np.concatenate([indices, added])
            rows[size] = self.workload.training_indices[indices]
        return rows

    @functools.cached_property
    def _reference_pools(self) -> dict[int, np.ndarray]:
        return self._list_pools(np.arange(len(self.workload.samples)))

    @functools.cached_property
    def _unlabeled_pools(self) -> dict[int, np.ndarray]:
        return self._list_pools(self.workload.samples.unlabeled)

    def select_rows(self, pool_size: int, has_network: bool) -> np.ndarray:
        """Returns the rows of a plan, ordered such that those of a smaller plan are first."""
        if not self.workload.input_spec.is_spatial:
            return np.empty(0, int)
        # A probe's reference set is drawn from all rows, and other pools from the unlabeled ones.
        is_probe_only = self.workload.learner.probe and not has_network
        pools = self._reference_pools if is_probe_only else self._unlabeled_pools
        return np.concatenate([self.required_rows, pools[pool_size]])


@dataclasses.dataclass(frozen=True, eq=False)
class CostModel:
    """The estimates for one run.

    Attributes:
      rows: Has the run's workload.
      timers: The state of the cache and the measured speed, for each featurizer.
      speed: The speed of the machine.
      resize_timers: Those of the features that the selection of `model.resize` adds.
      step_timing: The measured step, which implies that the teacher and the compilation are done.
      completed_steps: The steps that a resumed run has trained.
    """

    rows: RowSelector
    timers: Sequence[FeatureTimer]
    speed: MachineSpeed = MachineSpeed()
    resize_timers: Sequence[FeatureTimer] = ()
    step_timing: StepTiming | None = None
    completed_steps: int = 0

    @property
    def workload(self) -> Workload:
        return self.rows.workload

    def _convert_flops(self, flop_count: float) -> float:
        if cpu_ops.is_cpu_backend():
            efficiency = CPU_BFLOAT16_EFFICIENCY if cpu_ops.has_bfloat16() else CPU_EFFICIENCY
            return flop_count / (efficiency * self.speed.flops_per_second)
        flops_per_second = self.speed.flops_per_second * jax.device_count()
        return flop_count / (ACCELERATOR_EFFICIENCY * flops_per_second)

    def estimate_row(self, timer: FeatureTimer) -> float:
        """Returns the seconds that the featurizer of `timer` takes for one row."""
        if timer.row_seconds is not None:
            return timer.row_seconds
        if (encoder := find_encoder(timer.featurizer)) is None:
            return 0.0
        size = compute_network_size(encoder.network, encoder.input_shape)
        return self._convert_flops(size.flop_count)

    def estimate_features(self, indices: np.ndarray) -> float:
        """Returns the seconds of featurizing the rows of `indices` that are not in the cache."""
        counts = [timer.is_uncached[indices].sum() for timer in self.timers]
        for index, timer in enumerate(self.resize_timers):
            counts[index] += timer.is_uncached.sum()
        pairs = zip(self.timers, counts, strict=True)
        return float(sum(count * self.estimate_row(timer) for timer, count in pairs if count))

    @functools.cached_property
    def _target_set_count(self) -> int:
        samples = self.workload.samples
        if samples.task.is_distribution:
            return 1
        return len(group_target_columns(samples.targets[samples.labeled]))

    def _estimate_fit(self, pool_size: int, label_fraction: float = 1.0) -> float:
        if not (probe := self.workload.learner.probe):
            return 0.0
        pool_size = min(pool_size, probe.pool_size)
        label_count = label_fraction * len(self.workload.samples.labeled)
        seconds = estimate_probe_fit(label_count, pool_size, self.workload.input_spec.is_spatial)
        return self._target_set_count * seconds * self.speed.host_slowdown

    def _estimate_first_fit(self, pool_size: int) -> float:
        """Returns the seconds of a probe fit that also builds the kernel set."""
        if not (probe := self.workload.learner.probe):
            return 0.0
        size = min(pool_size, probe.pool_size)
        size = size or min(len(self.workload.samples.labeled), MAX_INDUCING_POINTS)
        seconds = estimate_kernel_set(size, self.workload.input_spec.is_spatial)
        return seconds * self.speed.host_slowdown + self._estimate_fit(pool_size)

    def _estimate_nested_fits(self, pool_size: int) -> float:
        if len(self.workload.samples.labeled) > learning_curves.MAX_NESTED_CV_LABELS and (
            self.workload.samples.labeled_group_count > learning_curves.MAX_REFITTED_GROUPS
        ):
            return 0.0
        fold_count = learning_curves.PROBE_FOLD_COUNT
        seconds = fold_count * self._estimate_fit(pool_size, 1 - 1 / fold_count)
        shares_gram_matrices = len(self.workload.samples.labeled) <= MAX_TUNING_LABELS
        return seconds * (SHARED_REFIT_FRACTION if shares_gram_matrices else 1)

    def estimate_diagnostics(self, pool_size: int) -> float:
        """Returns the seconds of the learning curve and the unlabeled gain, which are optional."""
        if self.workload.scored_indices is None:
            return 0.0
        seconds = self._estimate_fit(pool_size)  # The learning curve's fits are all smaller.
        if pool_size and len(self.workload.samples.unlabeled):
            seconds += self._estimate_first_fit(0) + self._estimate_nested_fits(0)
        return seconds

    def estimate_scoring(self, pool_size: int, has_network: bool) -> float:
        """Returns the seconds between the end of training and the end of the run."""
        workload = self.workload
        if workload.scored_indices is None:
            return 0.0
        seconds = RESULTS_SECONDS * self.speed.host_slowdown
        seconds += self._estimate_nested_fits(pool_size) + self.estimate_diagnostics(pool_size)
        if has_network:
            row_count = workload.count_scored_rows("test")
            row_count += min(len(workload.samples), ood.MAX_REFERENCE_COUNT)
            seconds += self._convert_flops(row_count * self._network_size.flop_count)
            seconds += PREDICTION_COMPILE_FRACTION * self._compile_seconds
        return seconds

    @functools.cached_property
    def _input_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each input that the backbone reads for one sample."""
        network, inputs = self.workload.network, self.workload.samples.inputs
        assert network is not None
        if network.resizer is None:
            return [inputs.values.shape[1:]]
        parts = inputs.input_spec.spatial_parts.values()
        shapes: list[tuple[int, ...]] = [part.get_shape(network.resizer.size) for part in parts]
        if network.slice_volumes:
            return [(max(shape), max(shape), 3) for shape in 3 * shapes]
        return shapes

    @functools.cached_property
    def _rows_per_step(self) -> tuple[int, int]:
        """The numbers of forward passes in a step, and of those that have a backward pass."""
        network = self.workload.network
        assert network is not None
        config, plan = network.train_config, network.method.plan()
        batch_sizes = {
            "labeled": config.batch_size or len(self.workload.samples.labeled),
            "unlabeled": config.unlabeled_batch_size,
        }
        counts = [
            (plan.networks * (view.copies or 1) * batch_sizes[view.source], view.network)
            for view in plan.views.values()
        ]
        return sum(n for n, _ in counts), sum(n for n, name in counts if name == "student")

    @functools.cached_property
    def _network_size(self) -> NetworkSize:
        """The size of the network for one sample; zero if the whole training is negligible."""
        network, shapes = self.workload.network, self._input_shapes
        assert network is not None
        value_count = sum(map(math.prod, shapes)) * self._rows_per_step[0]
        if value_count * network.train_config.steps < MIN_TRACED_INPUT_VALUES:
            return NetworkSize()
        size = compute_network_size(network.backbone.module, shapes[0])
        return size._replace(flop_count=size.flop_count * len(shapes))

    @property
    def _compile_seconds(self) -> float:
        is_spatial = self.workload.input_spec.is_spatial
        seconds = SPATIAL_COMPILE_SECONDS if is_spatial else VECTOR_COMPILE_SECONDS
        is_small = self._network_size.parameter_count < 1e6
        return seconds * self.speed.host_slowdown * (0.5 if is_small else 1)

    def _estimate_step(self, network: NetworkLearner) -> float:
        if self.step_timing:
            return self.step_timing.seconds
        size, module = self._network_size, network.backbone.module
        forward_count, backward_count = self._rows_per_step
        frozen_count = getattr(module, "frozen_layer_count", 0)
        trained_fraction = 1 - frozen_count / (getattr(module, "depth", 0) + 1)
        backward_factor = LORA_BACKWARD_FACTOR if network.lora_rank else BACKWARD_FACTOR
        pass_count = forward_count + backward_factor * trained_fraction * backward_count
        flop_count = size.flop_count * pass_count
        flop_count += (
            FLOPS_PER_INPUT_VALUE * forward_count * sum(map(math.prod, self._input_shapes))
        )
        flop_count += FLOPS_PER_PARAMETER * size.parameter_count
        return self._convert_flops(flop_count) + STEP_OVERHEAD_SECONDS * self.speed.host_slowdown

    @property
    def fit_count(self) -> int:
        """The number of trainings. Without a test set, a network alone is cross-validated."""
        workload = self.workload
        is_unscored = workload.scored_indices is None or workload.count_scored_rows("test")
        return 1 if is_unscored or workload.keeps_teacher else 1 + learning_curves.FOLD_COUNT

    @property
    def _has_holdout_phase(self) -> bool:
        learner = self.workload.learner
        return isinstance(learner, DistillationLearner) and learner.student_weight is None

    def _estimate_network_setup(self, pool_size: int) -> float:
        """Returns the seconds that training a network takes besides its steps and its teacher."""
        workload, size, learner = self.workload, self._network_size, self.workload.learner
        checkpoint_seconds = self.speed.host_slowdown * (
            CHECKPOINT_SECONDS + CHECKPOINT_SECONDS_PER_PARAMETER * size.parameter_count
        )
        validation_flops = workload.count_scored_rows("validation") * size.flop_count
        seconds = CHECKPOINT_COUNT * (checkpoint_seconds + self._convert_flops(validation_flops))
        seconds += (self.fit_count - bool(self.step_timing)) * self._compile_seconds
        if self._has_holdout_phase or workload.discards_teacher:
            seconds += self._estimate_first_fit(pool_size)
            seconds += PREDICTION_COMPILE_FRACTION * self._compile_seconds
        is_prepared = self.step_timing or self.completed_steps
        if isinstance(learner, DistillationLearner) and not is_prepared:
            row_count = min(len(workload.samples.labeled), augmentation_selection.MAX_LABELS)
            row_count *= len(learner.checked_augmentations)
            seconds += sum(row_count * self.estimate_row(t) for t in self.timers if row_count)
        return seconds

    def _estimate_run(self, pool_size: int, has_network: bool) -> float:
        seconds = self.estimate_features(self.rows.select_rows(pool_size, has_network))
        seconds += self.estimate_scoring(pool_size, has_network)
        if not (has_network and (self.step_timing or self.completed_steps)):
            seconds += self._estimate_first_fit(pool_size)
        return seconds + (self._estimate_network_setup(pool_size) if has_network else 0)

    def estimate_costs(self) -> WorkCosts:
        """Returns the durations of the plans that the run's settings allow."""
        workload, network, sizes = self.workload, self.workload.network, self.rows.pool_sizes
        seconds_without_network = {}
        if network is None or workload.is_student_optional:
            seconds_without_network = {size: self._estimate_run(size, False) for size in sizes}
        if network is None:
            return WorkCosts(seconds_without_network=seconds_without_network)
        min_steps = max_steps = max(network.train_config.steps - self.completed_steps, 1)
        if workload.has_adjustable_steps:
            min_steps = MIN_STEPS * network.train_config.accumulate
            if workload.is_student_optional and not self.step_timing:
                min_steps = max(MIN_OPTIONAL_STUDENT_STEPS, max_steps // 10)
            if "train.min_steps" in workload.fixed_keys:
                min_steps = workload.settings["train.min_steps"]
        step_factor = HOLDOUT_STEP_FACTOR if self._has_holdout_phase else self.fit_count
        return WorkCosts(
            seconds_without_network=seconds_without_network,
            seconds_with_network={size: self._estimate_run(size, True) for size in sizes},
            step_seconds=step_factor * self._estimate_step(network),
            min_steps=min(min_steps, max_steps),
            max_steps=max_steps,
        )
