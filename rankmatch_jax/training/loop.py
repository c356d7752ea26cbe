"""The training loop. It dispatches the compiled step, and blocks only at log steps."""

import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rankmatch_jax.models.network import NetworkModel
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.networks.multi_input import MultiInput
from rankmatch_jax.networks.vit import ViT
from rankmatch_jax.training import runtime
from rankmatch_jax.training.batching import ErrorHandler, RunId, map_runs
from rankmatch_jax.training.config import TrainConfig
from rankmatch_jax.training.recorder import Checkpoint, TrainingRecorder
from rankmatch_jax.training.sampler import Batch, Sampler, prefetch_batches
from rankmatch_jax.training.sharding import (
    BATCH_AXIS,
    copy_to_host,
    load_sharded_batch,
    replicate_tree,
)
from rankmatch_jax.training.state import TrainState, flatten_train_state, restore_train_state
from rankmatch_jax.training.step import StaticStepConfig, StepInputs, train_step
from rankmatch_jax.utils.cache import ArraySource
from rankmatch_jax.utils.errors import UserError
from rankmatch_jax.utils.progress import create_progress_bar

# XLA's default CPU scheduler keeps several times as many activations in memory.
_CPU_COMPILER_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# On a CPU, this pass removes the barriers of `remat` before scheduling, so that all blocks are
# recomputed at once and no memory is saved.
_CPU_REMAT_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


@jax.jit
def _average_arrays(arrays: Mapping[str, Any]) -> dict[str, Array]:
    return {name: Average.from_model_output(values=x).compute() for name, x in arrays.items()}


class TrainingReport(NamedTuple):
    """The progress of one run at a log step.

    Attributes:
      step: The number of completed steps.
      step_logs: The logs of each step since the previous report, `[steps]`.
      timing: `steps_per_second`, and `input_wait`, the fraction of time spent waiting for batches.
      state: A host copy of the state if a checkpoint is due, otherwise None.
    """

    step: int
    step_logs: dict[str, np.ndarray]
    timing: dict[str, float]
    state: TrainState | None

    def average_logs(self) -> dict[str, float]:
        """Returns the mean of each entry of `step_logs`."""
        return {name: float(x) for name, x in _average_arrays(self.step_logs).items()}


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingJob:
    """The steps of one run from `state.step` to `stop_step`.

    Attributes:
      name: The label of the progress bar.
      model: A checkpoint stores this model, with the EMA as its variables.
      inputs: `[rows, *input_shape]`, or a `MultiInput` of such sources. They are copied to the
        devices once if all are NumPy arrays, and otherwise read for each batch.
    """

    name: str
    model: NetworkModel
    train_config: TrainConfig
    step_config: StaticStepConfig
    mesh: Mesh
    inputs: ArraySource | MultiInput
    sampler: Sampler
    step_inputs: StepInputs
    state: TrainState
    stop_step: int
    recorder: TrainingRecorder

    @property
    def is_in_memory(self) -> bool:
        return all(isinstance(x, np.ndarray) for x in jax.tree.leaves(self.inputs))

    @property
    def step_boundaries(self) -> tuple[int, ...]:
        """The first and last step, and the log and checkpoint intervals."""
        config = self.train_config
        return int(self.state.step), self.stop_step, config.log_every, config.checkpoint_every

    def resume_from(self, checkpoint: Checkpoint) -> "TrainingJob":
        """Returns the job that continues from `checkpoint`, which has a train state."""
        assert checkpoint.state is not None and isinstance(checkpoint.model, NetworkModel)
        template = self.state._replace(ema_variables=checkpoint.model.variables)
        state = restore_train_state(template, checkpoint.step, checkpoint.state)
        return dataclasses.replace(self, state=state)

    def get_batching_key(self) -> object:
        """Returns a key that is equal for jobs that can be vmapped together."""
        if not self.is_in_memory:
            return self
        batch = self.sampler.get_batches(0, 1)
        leaves, structure = jax.tree.flatten((self.step_inputs, self.state, batch))
        shapes = (*(x.shape[1:] for x in jax.tree.leaves(self.inputs)), *map(np.shape, leaves))
        return self.step_config, structure, shapes, self.step_boundaries


def _run_steps(
    config: StaticStepConfig,
    step_inputs: StepInputs,
    state: TrainState,
    batches: Batch,
    device_inputs: Array | MultiInput | None,
) -> tuple[TrainState, dict[str, Array]]:
    """Returns the state after `[steps, batch]` batches, and the logs of each step, `[steps]`."""

    def gather_rows(indices: Array) -> Any:
        return jax.tree.map(lambda x: x.at[indices].get(mode="clip"), device_inputs)

    def run_step(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        if device_inputs is not None:
            batch = batch.map_inputs(gather_rows)
        return train_step(config, step_inputs, state, batch)

    if len(batches.targets) > 1:
        state, logs = jax.lax.scan(run_step, state, batches)
    else:  # On a CPU, convolution gradients are much slower inside `scan`.
        state, logs = run_step(state, jax.tree.map(lambda x: x[0], batches))
    return state, {name: jnp.atleast_1d(x).astype(jnp.float32) for name, x in logs.items()}


@functools.cache
def _compile_train_steps(config: StaticStepConfig, mesh: Mesh, is_vmapped: bool) -> Any:
    run_steps = functools.partial(_run_steps, config)
    cpu_options = _CPU_COMPILER_OPTIONS
    if isinstance(config.network.backbone, ViT):
        cpu_options = cpu_options | _CPU_REMAT_OPTIONS
    return jax.jit(
        jax.vmap(run_steps, (0, 0, 0, None)) if is_vmapped else run_steps,
        donate_argnums=1,
        compiler_options=cpu_options if cpu_ops.is_cpu_backend() else None,
        out_shardings=NamedSharding(mesh, PartitionSpec()),
    )


def get_steps_per_dispatch(job: TrainingJob) -> int:
    """Returns the largest efficient step count that divides all of `job.step_boundaries`."""
    if not job.is_in_memory:
        return 1
    max_count = 1000
    if job.step_config.input_spec.is_spatial:
        max_count = 1 if cpu_ops.is_cpu_backend() else 20
    divisor = math.gcd(*job.step_boundaries)
    return max(count for count in range(1, max_count + 1) if divisor % count == 0)


def lower_train_steps(job: TrainingJob) -> jax.stages.Lowered:
    """Lowers one dispatch of `job` from the shapes of its arguments, without allocating them."""
    batches = job.sampler.get_batches(0, get_steps_per_dispatch(job))

    def describe_rows(indices: np.ndarray) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*indices.shape, *x.shape[1:]), x.dtype), job.inputs
        )

    arguments = (
        (batches, job.inputs) if job.is_in_memory else (batches.map_inputs(describe_rows), None)
    )
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (job.step_inputs, job.state, *arguments)
    )
    return _compile_train_steps(job.step_config, job.mesh, False).lower(*shapes)


def _concatenate_inputs(jobs: Sequence[TrainingJob]) -> tuple[Any, list[Sampler]]:
    """Returns the inputs of all jobs concatenated, and samplers that index into it."""
    if len(jobs) == 1:
        return jobs[0].inputs, [jobs[0].sampler]
    row_counts = [len(jax.tree.leaves(job.inputs)[0]) for job in jobs]
    offsets = np.cumsum([0, *row_counts[:-1]], dtype=np.int32)
    samplers = [
        dataclasses.replace(
            job.sampler,
            labeled_indices=job.sampler.labeled_indices + offset,
            unlabeled_indices=job.sampler.unlabeled_indices + offset,
        )
        for job, offset in zip(jobs, offsets, strict=True)
    ]
    return jax.tree.map(lambda *x: np.concatenate(x), *(job.inputs for job in jobs)), samplers


def iterate_training(jobs: Sequence[TrainingJob]) -> Iterator[list[TrainingReport]]:
    """Trains jobs with equal batching keys under `vmap`. Yields their reports at each log step."""
    job, is_vmapped = jobs[0], len(jobs) > 1
    inputs, samplers = _concatenate_inputs(jobs)
    start_step, stop_step, log_every, checkpoint_every = job.step_boundaries
    dispatch_size = get_steps_per_dispatch(job)
    device_inputs = replicate_tree(job.mesh, inputs) if job.is_in_memory else None
    partition = PartitionSpec(None, BATCH_AXIS) if job.step_config.sharding else PartitionSpec()
    sharding = NamedSharding(job.mesh, partition)

    def stack_runs(trees: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *x: np.stack(x), *trees) if is_vmapped else trees[0]

    def select_run(tree: Any, index: int) -> Any:
        return jax.tree.map(lambda x: x[index], tree) if is_vmapped else tree

    def load_rows(indices: np.ndarray) -> Any:
        return jax.tree.map(lambda x: load_sharded_batch(sharding, x, indices), inputs)

    def load_batches(step: int) -> Batch:
        batch = stack_runs([sampler.get_batches(step, dispatch_size) for sampler in samplers])
        if device_inputs is not None:
            return replicate_tree(job.mesh, batch)
        loaded = batch.map_inputs(load_rows)
        replicated = replicate_tree(job.mesh, batch._replace(labeled=None, unlabeled=None))
        return replicated._replace(labeled=loaded.labeled, unlabeled=loaded.unlabeled)

    run_steps = _compile_train_steps(job.step_config, job.mesh, is_vmapped)
    step_inputs, state = replicate_tree(
        job.mesh, stack_runs([(j.step_inputs, j.state) for j in jobs])
    )
    batches = prefetch_batches(load_batches, range(start_step, stop_step, dispatch_size))
    pending_logs, wait_seconds, start_time = [], 0.0, time.perf_counter()
    for step in range(start_step + dispatch_size, stop_step + 1, dispatch_size):
        request_time = time.perf_counter()
        batch = next(batches)
        wait_seconds += time.perf_counter() - request_time
        state, logs = run_steps(step_inputs, state, batch, device_inputs)
        pending_logs.append(logs)
        is_checkpoint_step = step % checkpoint_every == 0 or step == stop_step
        if not is_checkpoint_step and step % log_every:
            continue

        logs = jax.tree.map(
            lambda *x: np.concatenate(x, int(is_vmapped)), *jax.device_get(pending_logs)
        )
        seconds = time.perf_counter() - start_time
        step_count = len(pending_logs) * dispatch_size
        timing = {"steps_per_second": step_count / seconds, "input_wait": wait_seconds / seconds}
        host_state = copy_to_host(state) if is_checkpoint_step else None
        yield [
            TrainingReport(step, select_run(logs, index), timing, select_run(host_state, index))
            for index in range(len(jobs))
        ]
        pending_logs, wait_seconds, start_time = [], 0.0, time.perf_counter()


def _check_finite(job: TrainingJob, report: TrainingReport) -> None:
    """Raises `UserError` if a loss or a variable in `report` is NaN or infinite."""
    is_finite = np.isfinite(report.step_logs["loss"])
    if not is_finite.all():
        index = int(is_finite.argmin())
        terms = [
            name.removeprefix("loss/")
            for name, values in report.step_logs.items()
            if name.startswith("loss/") and not np.isfinite(values[index])
        ]
        step = report.step - len(is_finite) + index + 1
        message = f"The loss term {', '.join(terms) or 'total'} is not finite at step {step}."
    elif report.state and not all(np.isfinite(x).all() for x in report.state.variables.values()):
        message = f"The weights are not finite at step {report.step}."
    else:
        return
    config = job.train_config
    message += f" Try a lower train.learning_rate than {config.learning_rate:g}."
    previous_checkpoint_step = (
        (report.step - 1) // config.checkpoint_every * config.checkpoint_every
    )
    saved_step = max(previous_checkpoint_step, int(job.state.step))
    if saved_step:
        message += f" The checkpoint of step {saved_step} is kept."
    raise UserError(message)


def _record_report(job: TrainingJob, report: TrainingReport) -> Checkpoint | None:
    """Logs the mean metrics of `report`. Saves and returns its checkpoint, if one is due."""
    _check_finite(job, report)
    logs = report.average_logs() | report.timing
    if report.state is None:
        job.recorder.log_metrics(report.step, logs)
        return None
    model = dataclasses.replace(job.model, variables=report.state.ema_variables)
    checkpoint = Checkpoint(report.step, model, flatten_train_state(report.state), logs)
    job.recorder.save_checkpoint(checkpoint)
    return checkpoint


def run_training(
    jobs: Mapping[RunId, TrainingJob], on_error: ErrorHandler
) -> dict[RunId, Checkpoint]:
    """Trains jobs with equal batching keys, and returns the last checkpoint of each that succeeds.

    A job that fails is passed to `on_error` and is no longer recorded; the others continue.
    """
    first_job, active_ids = next(iter(jobs.values())), list(jobs)
    report_iterator = iterate_training(list(jobs.values()))
    step, checkpoints = int(first_job.state.step), {}
    with create_progress_bar(
        first_job.name,
        first_job.train_config.steps,
        initial=step,
        disable=not runtime.is_primary_process(),
    ) as progress_bar:
        while active_ids and step < first_job.stop_step:
            try:
                reports = dict(zip(jobs, next(report_iterator), strict=True))
            except Exception as error:  # The jobs share one computation, so all of them fail.
                for run_id in active_ids:
                    on_error(run_id, error)
                return {}
            report = reports[active_ids[0]]
            active_jobs = {run_id: jobs[run_id] for run_id in active_ids}
            checkpoints = map_runs(_record_report, active_jobs, reports, on_error=on_error)
            terms = {
                name.removeprefix("loss/"): float(values.mean())
                for name, values in report.step_logs.items()
                if name.startswith("loss/")
            }
            progress_bar.set_postfix(terms, refresh=False)
            progress_bar.update(report.step - step)
            step, active_ids = report.step, list(checkpoints)
    return {run_id: checkpoint for run_id, checkpoint in checkpoints.items() if checkpoint}
