"""Trains the runs of a sweep. Any number of workers can share its directory."""

import collections
import contextlib
import dataclasses
import logging
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rankmatch_jax.config import schema
from rankmatch_jax.config.components import find_method_class
from rankmatch_jax.config.loading import parse_settings
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.readers import READERS
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.experiments import data_loading
from rankmatch_jax.experiments.controls import CONTROL_SUFFIX
from rankmatch_jax.experiments.experiment import Experiment, create_experiment
from rankmatch_jax.experiments.runner import train_experiments
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.networks.registry import BACKBONES
from rankmatch_jax.storage import lock
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.training import runtime
from rankmatch_jax.utils import cache, plugins
from rankmatch_jax.utils.errors import UserError, look_up_option
from rankmatch_jax.utils.files import write_json

# The counts are even, so that a run and its control are in one program.
MAX_BATCHED_RUNS, MAX_BATCHED_RUNS_ON_CPU, MAX_BATCHED_BYTES = 40, 6, 2**30
FAILURE_FILE = ".failure.json"

log = logging.getLogger(__name__)


@dataclasses.dataclass
class SweepResult:
    """Run directories by outcome. Another worker is training the `locked` ones."""

    finished: list[Path] = dataclasses.field(default_factory=list)
    skipped: list[Path] = dataclasses.field(default_factory=list)
    locked: list[Path] = dataclasses.field(default_factory=list)
    failed: dict[Path, str] = dataclasses.field(default_factory=dict)

    def record_failure(self, path: Path, error: Exception) -> None:
        """Logs `error` and, unless the run has results, writes it to the run directory."""
        reason = (
            str(error)
            if isinstance(error, UserError)
            else "".join(traceback.format_exception(error))
        )
        self.failed[path] = reason
        log.info("Failed: %s: %s", path.name, reason)
        if not (path / "results.json").exists():
            write_json(path / FAILURE_FILE, reason)

    @contextlib.contextmanager
    def catch_failures(self, paths: Sequence[Path]) -> Iterator[None]:
        """Records any exception as a failure of the runs in `paths`, and suppresses it."""
        try:
            yield
        except Exception as error:
            for path in paths:
                self.record_failure(path, error)


class _CachingDatasetLoader:
    """Keeps the latest dataset, for consecutive runs with the same data settings."""

    def __init__(self) -> None:
        self._latest: dict[tuple[DataConfig, str | None], ValidatedDataset] = {}

    def __call__(
        self, settings: Settings, data: Dataset | None, run: RunDirectory | None
    ) -> ValidatedDataset:
        data_config = schema.build_dataclass(DataConfig, "data", settings)
        key = (data_config, settings.get("data.split_file"))
        if key not in self._latest or plugins.is_plugin(data_config.name):
            self._latest = {key: data_loading.load_dataset(settings, data, run)}
        return self._latest[key]


def _get_max_batched_runs(experiment: Experiment) -> int:
    """Returns the default size of a vmapped batch, in which each run copies its inputs."""
    if experiment.manifest.input_spec.is_spatial:
        return 1
    input_bytes = 4 * experiment.validated.dataset.inputs.shape[1] * len(experiment.samples)
    max_runs = MAX_BATCHED_RUNS_ON_CPU if cpu_ops.is_cpu_backend() else MAX_BATCHED_RUNS
    return max(min(max_runs, MAX_BATCHED_BYTES // input_bytes), 1)


def _has_time_limit(experiment: Experiment) -> bool:
    return experiment.settings.get("train.time_limit") is not None


def _apply_control_plan(experiment: Experiment) -> Experiment:
    """Gives a new control with a time limit the pool size and the steps of its run.

    Raises:
      UserError: If that run has no plan yet.
    """
    path = experiment.run.path
    is_new_control = path.name.endswith(CONTROL_SUFFIX) and not experiment.run.is_initialized
    if not (is_new_control and _has_time_limit(experiment)):
        return experiment
    source = RunDirectory(path.with_name(path.name.removesuffix(CONTROL_SUFFIX)))
    if not source.is_initialized:
        raise UserError(
            f"Under train.time_limit, a control takes the plan of its run, but {source.path.name}"
            " has not started training. Repeat the command when it has."
        )
    return experiment.copy_plan(source)


def _train_batch(batch: Sequence[Experiment], result: SweepResult) -> None:
    with contextlib.ExitStack() as locks:
        pending = []
        for experiment in batch:
            path = experiment.run.path
            with result.catch_failures([path]):
                try:
                    locks.enter_context(lock.lock_run_directory(path))
                except lock.RunLockedError:
                    result.locked.append(path)
                    continue
                if experiment.run.is_finished:
                    result.skipped.append(path)
                else:
                    pending.append(experiment)
        if not pending:
            return
        paths = [experiment.run.path for experiment in pending]
        log.info("Training %s", "\n     and ".join(path.name for path in paths))
        with result.catch_failures(paths):
            for path in train_experiments(pending, on_error=result.record_failure):
                (path / FAILURE_FILE).unlink(missing_ok=True)
                result.finished.append(path)


def check_names(config: ConfigDict) -> None:
    """Raises a `UserError` for an unknown method, backbone or reader, without reading data."""
    settings = parse_settings(config)
    if "method" in settings:
        find_method_class(settings["method"])
    for key, options in (("data.name", READERS), ("model.backbone", BACKBONES)):
        name = settings.get(key)
        if name and not (plugins.is_plugin(name) or "/" in name or Path(name).exists()):
            look_up_option(key, name, options)  # type: ignore[misc]


def _group_runs(runs: Mapping[str, ConfigDict]) -> list[list[str]]:
    """Groups run names by method and label budget. Groups on one dataset are adjacent."""
    groups_by_dataset = collections.defaultdict[DataConfig, dict[Any, list[str]]](dict)
    for name, config in runs.items():
        values = schema.fill_defaults(parse_settings(config))
        groups = groups_by_dataset[schema.build_dataclass(DataConfig, "data", values)]
        key = (values["method"], values["data.labeled_fraction"], values["data.num_labeled"])
        groups.setdefault(key, []).append(name)
    return [names for groups in groups_by_dataset.values() for names in groups.values()]


def run_sweep(
    runs: Mapping[str, ConfigDict], workdir: Path, max_batched_runs: int | None = None
) -> SweepResult:
    """Trains the unfinished runs of a sweep. A run's failure does not stop the others.

    Args:
      runs: Configs by directory name.
      workdir: The directory that contains the run directories.
      max_batched_runs: The maximum number of runs in one vmapped program. By default, only runs
        on vectors are batched.

    Returns:
      The outcome of each run.
    """
    runtime.check_gpu_is_used()
    result, load_dataset, described_dataset = SweepResult(), _CachingDatasetLoader(), None
    previous_probe = None
    for names in _group_runs(runs):
        batch: list[Experiment] = []
        for name in names:
            path = workdir.absolute() / name
            with result.catch_failures([path]):
                experiment = create_experiment(runs[name], path, load_dataset=load_dataset)
                if experiment.run.is_finished:
                    experiment.run.remove_training_state()
                    result.skipped.append(path)
                else:
                    experiment = _apply_control_plan(experiment)
                    experiment.validate_config()
                    if experiment.validated is not described_dataset:
                        described_dataset = experiment.validated
                        log.info("%s", experiment.describe_data())
                    if probe := experiment.learner.probe:
                        probe.copy_cache_from(previous_probe)
                        previous_probe = probe
                    batch.append(experiment)
            if batch and (
                name == names[-1]
                or _has_time_limit(batch[-1])  # The limit is that of one run.
                or len(batch) >= (max_batched_runs or _get_max_batched_runs(batch[0]))
            ):
                _train_batch(batch, result)
                batch = []
    cache.evict_lru_entries()
    return result
