"""Prints the estimate of a run and, under `train.time_limit`, sizes the run to fit.

A time limit is planned in stages, each from the time that actually remains: the pool while its
features are computed, and the steps after the teacher is fitted and the step is compiled. The plan
is a set of config values, so a resumed run needs none of this.
"""

import dataclasses
import logging
import math
from typing import Any

import numpy as np

from rankmatch_jax.config.recipes import PROBE
from rankmatch_jax.experiments import resize
from rankmatch_jax.experiments.timing import measurement
from rankmatch_jax.experiments.timing.cost_model import (
    CHECKPOINT_COUNT,
    CostModel,
    RowSelector,
    create_feature_timers,
)
from rankmatch_jax.experiments.timing.deadline import DeadlineLearner
from rankmatch_jax.experiments.timing.work_plan import (
    WorkPlan,
    choose_plan,
    format_duration,
    plan_schedule,
)
from rankmatch_jax.experiments.timing.workload import Workload
from rankmatch_jax.learners import augmentation_selection, distillation
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.learners.network import NetworkLearner, TrainingPhase
from rankmatch_jax.models.ensemble import TeacherStudentEnsemble
from rankmatch_jax.training import runtime
from rankmatch_jax.utils.errors import UserError

# The keys that a plan can set.
PLANNED_KEYS = ("data.pool_size", "train.steps", "train.log_every", "train.checkpoint_every")
# The keys whose defaults depend on whether those are set. A plan keeps their values.
DEPENDENT_KEYS = ("train.keep_checkpoints", "train.min_improvement", "train.stop_rejected_student")
MIN_BENCHMARKED_SECONDS = 30  # Without a limit, a shorter run is estimated at the default speed.
BENCHMARK_SECONDS_RANGE = (0.3, 3.0)
MAX_EARLY_MEASUREMENT_SECONDS = 90
# The following are fractions of the time limit.
MAX_SHORTEST_PLAN = 1.1  # A run whose shortest plan exceeds this does not start.
DEADLINE = 1.05  # Training ends at a checkpoint if scoring would end after this.
MAX_UNMEASURED_PLAN = 0.3  # A full plan below this runs without further measurements.
MIN_FEATURE_CHUNK = 0.05
STEP_MEASUREMENT = 0.02

log = logging.getLogger(__name__)


def _create_cost_model(workload: Workload, completed_steps: int = 0) -> CostModel:
    rows = RowSelector(workload)
    indices = rows.select_rows(rows.pool_sizes[-1], has_network=workload.network is not None)
    timers = create_feature_timers(workload, indices)
    return CostModel(rows=rows, timers=timers, completed_steps=completed_steps)


def _measure_speeds(model: CostModel) -> CostModel:
    """Times the featurizers on rows that every plan needs first, and then the machine."""
    has_network = model.workload.network is not None
    for timer in model.timers:
        timer.measure_speed(model.rows.select_rows(model.rows.pool_sizes[-1], has_network))
    seconds, limit = model.estimate_costs().full_plan.seconds, model.workload.time_limit
    if limit is None and seconds < MIN_BENCHMARKED_SECONDS:
        return model
    # Longer benchmarks average out the load of other processes, which matters only to a plan.
    benchmark_seconds = np.clip(0.01 * min(seconds, limit or 0), *BENCHMARK_SECONDS_RANGE)
    return dataclasses.replace(model, speed=measurement.measure_machine_speed(benchmark_seconds))


def _apply_resize_mode(workload: Workload) -> Workload:
    """Returns the workload with `model.resize` decided."""
    if not workload.dataset_info.is_image:
        return workload
    mode = resize.resolve_resize_mode(
        workload.config, workload.validated, workload.samples, workload.learner
    )
    input_spec = workload.input_spec.replace_resize(mode)
    if input_spec == workload.input_spec:
        return workload
    return workload.replace_settings({"model.resize": mode}).replace_input_spec(input_spec)


def _create_resize_timers(workload: Workload) -> list[measurement.FeatureTimer]:
    """Returns the timers of the padded images that selecting `model.resize` must encode, if any."""
    is_selected = workload.dataset_info.is_image and resize.is_resize_mode_selected(
        workload.config, workload.validated
    )
    if not (is_selected and workload.learner.probe):
        return []
    samples = workload.samples
    indices = samples.subsample_indices(samples.labeled, augmentation_selection.MAX_LABELS)
    padded = workload.replace_input_spec(workload.input_spec.replace_resize("pad"))
    timers = create_feature_timers(padded, workload.training_indices[indices])
    return timers if any(timer.is_uncached.any() for timer in timers) else []


def _log_estimate(model: CostModel, plan: WorkPlan) -> None:
    workload, full_plan = model.workload, model.estimate_costs().full_plan
    message = f"Estimated time: about {format_duration(plan.seconds)}"
    if not (workload.learner.probe or workload.network):
        message += f", plus the fit of method={workload.config['method']}, which is not estimated"
    if workload.config.get("train.min_improvement"):
        message += ", or less if training stops early"
    if plan != full_plan:
        message += (
            f". Without train.time_limit={workload.time_limit:g}, about"
            f" {format_duration(full_plan.seconds)}"
        )
    if runtime.is_primary_process():
        log.info("%s.", message)


class _TimeLimitPlanner:
    """The state of planning one run.

    Args:
      model: The estimates after the first measurements.
      start_time: The `time.monotonic` value from which the limit counts.
    """

    def __init__(self, model: CostModel, start_time: float) -> None:
        self.model, self._start_time = model, start_time
        self._limit = model.workload.time_limit or math.inf
        self._ensemble: TeacherStudentEnsemble | None = None

    def choose_plan(self) -> WorkPlan:
        budget_seconds = self._limit - measurement.measure_elapsed(self._start_time)
        return choose_plan(self.model.estimate_costs(), budget_seconds)

    def _has_ample_time(self) -> bool:
        budget_seconds = self._limit - measurement.measure_elapsed(self._start_time)
        return self.model.estimate_costs().full_plan.seconds < MAX_UNMEASURED_PLAN * budget_seconds

    def check_limit_is_feasible(self) -> None:
        """Raises a `UserError` that names the minimum time, if the limit is below it."""
        plan = self.model.estimate_costs().shortest_plan
        is_network_alone = isinstance(self.model.workload.learner, NetworkLearner)
        is_measurable = is_network_alone and plan.seconds < MAX_EARLY_MEASUREMENT_SECONDS
        if is_measurable and not self._has_ample_time():
            self.measure_step()
            plan = self.model.estimate_costs().shortest_plan
        seconds = measurement.measure_elapsed(self._start_time) + plan.seconds
        seconds -= self.model.estimate_diagnostics(plan.pool_size)
        if seconds <= MAX_SHORTEST_PLAN * self._limit:
            return
        workload = self.model.workload
        keys = [key for key in (*PLANNED_KEYS[:2], "train.epochs") if key in workload.fixed_keys]
        values = " and ".join(f"{key}={workload.settings[key]}" for key in keys)
        raise UserError(
            f"train.time_limit={self._limit:g} is too short: on this machine the run takes at least"
            f" {math.ceil(seconds)} seconds{f' with {values}' if values else ''}. Expected a limit"
            " of at least that."
        )

    def compute_features(self) -> None:
        """Fills the cache in chunks, and plans again after each, until the plan's rows are done."""
        while not self._has_ample_time():
            plan, model = self.choose_plan(), self.model
            indices = model.rows.select_rows(plan.pool_size, has_network=plan.steps > 0)
            seconds = model.estimate_features(indices)
            is_uncached = np.any([timer.is_uncached[indices] for timer in model.timers], axis=0)
            if seconds < MIN_FEATURE_CHUNK * self._limit:
                return
            fraction = max(0.5, MIN_FEATURE_CHUNK * self._limit / seconds)
            indices = indices[is_uncached][: math.ceil(fraction * is_uncached.sum())]
            for timer in model.timers:
                if len(uncached := timer.select_uncached(indices)):
                    timer.compute_rows(uncached)

    def _replace_settings(self, overrides: dict[str, Any]) -> Workload:
        workload = self.model.workload
        kept = {key: workload.config[key] for key in DEPENDENT_KEYS if key in workload.config}
        return workload.replace_settings(kept | overrides) if overrides else workload

    def fix_pool_size(self) -> None:
        """Sets the planned pool size, and removes the student if the plan has none."""
        plan, workload, overrides = self.choose_plan(), self.model.workload, dict[str, Any]()
        if plan.pool_size < self.model.rows.pool_sizes[-1]:
            overrides["data.pool_size"] = plan.pool_size
        if workload.network and not plan.steps:
            overrides |= _get_probe_settings(workload)
        elif workload.network and overrides:
            overrides["train.steps"] = workload.config["train.steps"]
        workload = self._replace_settings(overrides)
        workload = dataclasses.replace(workload, is_pool_planned=True)
        self.model = dataclasses.replace(self.model, rows=RowSelector(workload))

    def measure_step(self) -> None:
        """Does the work that precedes training, and times the train step."""
        learner, samples = self.model.workload.learner, self.model.workload.samples
        if isinstance(learner, NetworkLearner):
            phase = TrainingPhase(learner=learner, samples=samples)
        else:
            run = distillation.start_distillation(FitRequest(learner, samples))
            phase = run.make_final_phase()
            self._ensemble = run.ensemble
        seconds = min(max(STEP_MEASUREMENT * self._limit, 0.5), 10)
        step_timing = measurement.measure_step(phase, seconds)
        for timer in self.model.timers:  # Only the scored rows can still be missing.
            timer.is_uncached[self.model.workload.training_indices] = False
        self.model = dataclasses.replace(self.model, step_timing=step_timing)

    def fix_steps(self) -> Workload:
        """Returns the workload with the planned steps, and a deadline if those can change."""
        workload = self.model.workload
        if not workload.has_adjustable_steps:
            return workload
        if not (self.model.step_timing or self._has_ample_time()):
            self.measure_step()
        plan, step_timing = self.choose_plan(), self.model.step_timing
        if not plan.steps:
            return self._replace_settings(_get_probe_settings(workload))
        if step_timing and plan.steps < workload.config["train.steps"]:
            schedule = plan_schedule(plan.steps, step_timing.steps_per_dispatch, CHECKPOINT_COUNT)
            overrides = {key: x for key, x in schedule.items() if workload.is_adjustable(key)}
            workload = self._replace_settings(overrides)
        final_seconds = self.model.estimate_scoring(plan.pool_size, has_network=True)
        final_seconds -= self.model.estimate_diagnostics(plan.pool_size)
        deadline, start_time = DEADLINE * self._limit - final_seconds, self._start_time
        learner = DeadlineLearner(
            learner=workload.learner,
            steps=workload.config["train.steps"],
            is_past_deadline=lambda: measurement.measure_elapsed(start_time) > deadline,
            initial_ensemble=self._ensemble,
        )
        return dataclasses.replace(workload, learner=learner)


def _get_probe_settings(workload: Workload) -> dict[str, Any]:
    """Returns the settings with which a distillation fits its teacher alone."""
    keys = ("model.teacher", "model.teacher_weights") if workload.encoders else ()
    return {"method": PROBE} | {key: workload.config[key] for key in keys}


def _log_plan(original: Workload, planned: Workload) -> None:
    changes = [
        f"{key}={planned.config[key]} instead of {original.config[key]}"
        for key in ("method", *PLANNED_KEYS[:2])
        if key in planned.config and planned.config[key] != original.config[key]
    ]
    if changes and runtime.is_primary_process():
        log.info("To fit train.time_limit, the run has %s.", " and ".join(changes))


def log_remaining_time(workload: Workload, completed_steps: int) -> None:
    """Prints the estimate of a run whose settings are final, after `completed_steps` steps."""
    fixed_keys = {*workload.fixed_keys, *workload.config}
    workload = dataclasses.replace(workload, fixed_keys=fixed_keys)
    model = _measure_speeds(_create_cost_model(workload, completed_steps))
    _log_estimate(model, model.estimate_costs().full_plan)


def plan_run(workload: Workload, start_time: float) -> Workload:
    """Prints the estimate of a new run, and decides `model.resize` and the size of the run.

    Args:
      workload: The run.
      start_time: The `time.monotonic` value from which `train.time_limit` counts.

    Returns:
      The run with its final settings, input spec and learner.

    Raises:
      UserError: If `train.time_limit` is below the time of the shortest plan.
    """
    # If selecting the resize mode takes long, the estimate precedes it.
    if not (resize_timers := _create_resize_timers(workload)):
        workload = _apply_resize_mode(workload)
    model = dataclasses.replace(_create_cost_model(workload), resize_timers=resize_timers)
    model = _measure_speeds(model)
    if workload.time_limit is None:
        _log_estimate(model, model.estimate_costs().full_plan)
        return _apply_resize_mode(workload) if resize_timers else workload

    planner = _TimeLimitPlanner(model, start_time)
    planner.check_limit_is_feasible()
    _log_estimate(planner.model, planner.choose_plan())
    if resize_timers:
        resized = _create_cost_model(_apply_resize_mode(workload))
        for timer, measured_timer in zip(resized.timers, model.timers, strict=True):
            timer.row_seconds = measured_timer.row_seconds
        planner.model = dataclasses.replace(resized, speed=model.speed)
    planner.compute_features()
    planner.fix_pool_size()
    planned = planner.fix_steps()
    _log_plan(workload, planned)
    return planned
