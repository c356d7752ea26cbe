"""Trains or resumes experiments in their run directories, and writes their results."""

import contextlib
import functools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from rankmatch_jax.config.components import UserComponents
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.experiments import results
from rankmatch_jax.experiments.experiment import Experiment, create_experiment
from rankmatch_jax.experiments.shared_features import share_run_features
from rankmatch_jax.inference import output_files
from rankmatch_jax.learners.learner import FitRequest
from rankmatch_jax.models.base import Model
from rankmatch_jax.storage.lock import lock_run_directory
from rankmatch_jax.storage.metric_writer import RunRecorder
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.training import runtime
from rankmatch_jax.training.batching import ErrorHandler, group_runs, map_runs, raise_error
from rankmatch_jax.utils import cache, files

log = logging.getLogger(__name__)


def _open_recorder(experiment: Experiment, stack: contextlib.ExitStack) -> RunRecorder:
    """Initializes the run directory, and returns a recorder that `stack` will close."""
    if runtime.is_primary_process():
        experiment.initialize_directory()
        input_paths = output_files.list_input_paths(experiment.manifest.user_settings)
        output_files.remove_output_markers(input_paths)
    runtime.synchronize_processes("directory_initialized")
    run = RunDirectory(experiment.run.path, experiment.run.backbone)
    validate = functools.partial(results.compute_validation_scores, experiment)
    recorder = RunRecorder(run, experiment.max_checkpoints, validate)
    return stack.enter_context(contextlib.closing(recorder))


def _share_features(experiment: Experiment) -> None:
    """Divides the missing frozen features among the processes, if there are several."""
    input_spec, assignment = experiment.manifest.input_spec, experiment.split_assignment
    if jax.process_count() > 1 and input_spec.is_spatial:
        inputs = experiment.validated.make_inputs(input_spec)
        share_run_features(experiment.learner, experiment.samples, inputs, assignment)


def _finalize_run(model: Model, experiment: Experiment, recorder: RunRecorder) -> None:
    """Evaluates `model`, writes `results.json`, and deletes the training state."""
    training_seconds = recorder.seconds
    out_of_fold = results.compute_out_of_fold_predictions(experiment, model)
    if runtime.is_primary_process():
        run_results = results.write_results(experiment, model, out_of_fold, training_seconds)
        scores = {
            f"{section}/{name}": value
            for section in ("test", "cross_validated")
            for name, value in run_results.get(section, {}).items()
        }
        recorder.summarize(recorder.run.config, scores)
        recorder.run.checkpoints.clean_up(experiment.max_checkpoints)


def train_experiments(experiments: Sequence[Experiment], on_error: ErrorHandler) -> list[Path]:
    """Trains experiments whose run directories the caller has locked, vmapping compatible ones.

    Args:
      experiments: New or interrupted runs.
      on_error: Called with the run directory and the exception of each run that fails.

    Returns:
      The directories of the runs that finished.
    """
    runs = {experiment.run.path: experiment for experiment in experiments}
    runs = map_runs(Experiment.plan_run, runs, on_error=on_error)
    with contextlib.ExitStack() as stack:
        recorders = map_runs(lambda run: _open_recorder(run, stack), runs, on_error=on_error)
        runtime.synchronize_processes("checkpoints_restored")
        for path in recorders:
            _share_features(runs[path])
        requests = {
            path: FitRequest(runs[path].learner, runs[path].samples, recorder)
            for path, recorder in recorders.items()
        }
        models: dict[Path, Model] = {}
        for learner_class, group in group_runs(requests, lambda x: type(x.learner)).items():
            models |= learner_class.fit_batched(group, on_error)
        return list(map_runs(_finalize_run, models, runs, recorders, on_error=on_error))


def _is_complete(run: RunDirectory) -> bool:
    """Returns whether `run` has valid results and a valid last checkpoint."""
    try:
        last_step = max(run.checkpoints.list_steps(), default=0)
        return run.is_finished and bool(run.results and run.load_model(last_step))
    except files.CorruptFileError as error:
        log.warning("%s", error)
        return False


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    data: Dataset | None = None,
    backbone: nn.Module | None = None,
    method: Any = None,
) -> dict[str, Any]:
    """Trains the run of `config`, resumes it if it was interrupted, or skips it if it is complete.

    Args:
      config: The result of `get_config`.
      workdir: The run directory.
      data: The result of `from_arrays`; replaces the config's dataset.
      backbone: A Linen module called as `backbone(x, train=...)`; replaces `model.backbone`.
      method: A user-defined method or learner; replaces the config's `method`.

    Returns:
      The content of `results.json`; an empty dict in all processes but the primary one.
    """
    runtime.check_gpu_is_used()
    components = UserComponents(method=method, backbone=backbone)
    experiment = create_experiment(config, Path(workdir), data, components)
    run, manifest = experiment.run, experiment.manifest
    log.info("%s", experiment.describe_data())
    is_complete, is_primary = _is_complete(run), runtime.is_primary_process()
    runtime.synchronize_processes("experiment_created")
    if not is_complete:
        with lock_run_directory(run.path) if is_primary else contextlib.nullcontext():
            # Another process may have initialized the directory before the lock was acquired.
            run.check_config_matches(manifest.user_settings, manifest.code_digests)
            train_experiments([experiment], raise_error)
        runtime.synchronize_processes("results_written")
    if not is_primary:
        return {}
    if is_complete:  # The process that finished the run may have been killed before its cleanup.
        run.remove_training_state()
    cache.evict_lru_entries()
    return run.results
