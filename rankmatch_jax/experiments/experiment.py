"""Creates an experiment from a config: its dataset, its splits, its manifest and its learner."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rankmatch_jax.config import builders, loading, resolve, schema
from rankmatch_jax.config.components import (
    NO_COMPONENTS,
    USER_PROVIDED,
    DatasetInfo,
    UserComponents,
)
from rankmatch_jax.config.schema import Settings
from rankmatch_jax.data.config import SplitConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.samples import Samples
from rankmatch_jax.data.splits import SplitAssignment, assign_splits
from rankmatch_jax.data.summary import describe_dataset
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.diagnostics import active_learning
from rankmatch_jax.experiments import data_loading, warm_start
from rankmatch_jax.experiments.timing import planner
from rankmatch_jax.experiments.timing.start_time import get_start_time
from rankmatch_jax.experiments.timing.workload import Workload
from rankmatch_jax.learners.learner import Learner
from rankmatch_jax.storage.manifest import Manifest
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.utils import files, plugins
from rankmatch_jax.utils.errors import UserError, format_names

DatasetLoader = Callable[[Settings, Dataset | None, RunDirectory | None], ValidatedDataset]


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """A run that is ready to train.

    Attributes:
      run: Its directory, which may not exist yet.
      settings: The explicit settings or, for a stored run, its stored config.
      user_keys: The keys that the user set, as opposed to the config file.
      validated: The dataset.
      split_assignment: The split of each row of the dataset.
      manifest: The content of `model.json`.
      user_components: The objects that were passed to `train`.
      start_time: The `time.monotonic` value from which `train.time_limit` counts; None if the run
        follows a stored plan.
      planned_learner: The learner of `plan_run`, which replaces that of the config.
    """

    run: RunDirectory
    settings: Settings
    user_keys: list[str]
    validated: ValidatedDataset
    split_assignment: SplitAssignment
    manifest: Manifest
    user_components: UserComponents
    start_time: float | None = None
    planned_learner: Learner | None = None

    @property
    def dataset_info(self) -> DatasetInfo:
        dataset, counts = self.validated.dataset, self.split_assignment.counts
        return DatasetInfo(
            task=dataset.task,
            modality=dataset.modality,
            labeled_count=counts["labeled"],
            unlabeled_count=counts["unlabeled"],
        )

    @functools.cached_property
    def config(self) -> Settings:
        """The resolved config. It is lazy, so that a finished run needs no pretrained files."""
        return resolve.resolve_settings(self.settings, self.dataset_info, self.user_components)

    @functools.cached_property
    def learner(self) -> Learner:
        if self.planned_learner is not None:
            return self.planned_learner
        builders.warn_if_method_is_unused(self.settings, self.config)
        return builders.build_learner(self.config, self.dataset_info, self.user_components)

    @functools.cached_property
    def samples(self) -> Samples:
        return self.validated.make_samples(
            self.split_assignment.get_indices("labeled", "unlabeled"),
            self.split_assignment.get_indices("labeled"),
            self.manifest.input_spec,
        )

    @property
    def max_checkpoints(self) -> int:
        return self.config["train.keep_checkpoints"]

    def _make_workload(self) -> Workload:
        assignment = self.split_assignment
        return Workload(
            settings=self.settings,
            config=self.config,
            learner=self.learner,
            dataset_info=self.dataset_info,
            validated=self.validated,
            samples=self.samples,
            training_indices=assignment.get_indices("labeled", "unlabeled"),
            fixed_keys=self.user_keys,
            components=self.user_components,
            scored_indices={name: assignment.get_indices(name) for name in ("test", "validation")},
        )

    def plan_run(self) -> "Experiment":
        """Prints the run's estimate, and decides the settings that depend on data and machine.

        These are `model.resize` and, under `train.time_limit`, the pool size and the steps. A run
        that is resumed keeps those of its `config.json`.

        Raises:
          UserError: If `train.time_limit` is too short for any plan.
        """
        if self.run.is_initialized or self.start_time is None:
            completed_steps = max(self.run.checkpoints.list_steps(), default=0)
            planner.log_remaining_time(self._make_workload(), completed_steps)
            return dataclasses.replace(self, start_time=None, planned_learner=self.learner)
        workload = planner.plan_run(self._make_workload(), self.start_time)
        return dataclasses.replace(
            self,
            settings=workload.settings,
            manifest=dataclasses.replace(self.manifest, input_spec=workload.input_spec),
            planned_learner=workload.learner,
        )

    def copy_plan(self, source: RunDirectory) -> "Experiment":
        """Returns the run with the decisions of `plan_run` that the run `source` has stored."""
        keys = ("method", "model.resize", "model.teacher", *planner.DEPENDENT_KEYS)
        stored = loading.parse_settings(source.settings)
        plan = {key: stored[key] for key in (*keys, *planner.PLANNED_KEYS) if key in stored}
        return dataclasses.replace(
            self,
            settings={**self.settings, **plan},
            manifest=dataclasses.replace(self.manifest, input_spec=source.manifest.input_spec),
            start_time=None,
        )

    def has_time_left(self) -> bool:
        """Returns whether `train.time_limit` leaves time for work that a run can omit."""
        limit = self.config["train.time_limit"]
        return (
            limit is None or self.start_time is None or time.monotonic() < self.start_time + limit
        )

    def validate_config(self) -> None:
        """Builds the learner, which raises a `UserError` if the config is invalid for the data."""
        _ = self.learner

    def describe_data(self) -> str:
        """Returns a summary of the dataset and, for a new run, a warning about unused keys."""
        test_fraction = schema.get_value(self.settings, "data.test_fraction")
        lines = describe_dataset(self.validated.dataset, self.split_assignment, test_fraction)
        if not self.run.is_initialized:
            self.validate_config()
            unused_keys = [key for key in self.user_keys if key not in self.config]
            unused_keys += data_loading.list_unused_data_keys(self.settings)
            if unused_keys:
                lines.append(f"Warning: this run has no use for {format_names(unused_keys)}.")
        return "\n".join(lines)

    def initialize_directory(self) -> None:
        """Writes the config, the splits and, last, the manifest, unless they are stored."""
        if self.run.is_initialized and not self.run.needs_reinitialization:
            return
        self.validate_config()
        config = {**self.config, **_describe_user_components(self.user_components)}
        files.write_json(self.run.path / "config.json", loading.unflatten_config(config).to_dict())
        data_loading.write_splits(self.run.path, self.validated, self.split_assignment)
        self.run.write_manifest(self.manifest)


def _hash_user_code(settings: Settings, components: UserComponents) -> dict[str, str]:
    """Returns the code digests of a user-defined method, backbone and optimizer, by config key."""
    digests = {}
    objects = {"method": components.method, "model.backbone": components.backbone}
    for key, component in (objects | {"train.optimizer": None}).items():
        if component is not None:
            digests[key] = plugins.hash_code(component)
        elif plugins.is_plugin(settings.get(key)):
            digests[key] = plugins.hash_code(plugins.load_plugin(settings[key]))
    return digests


def _describe_user_components(components: UserComponents) -> dict[str, Any]:
    """Returns the `own.*` keys, which record the objects that were passed to `train`."""
    fields: dict[str, Any] = {}
    if components.backbone is not None:
        fields["backbone"] = " ".join(repr(components.backbone).split())[:40].partition("(")[0]
    if components.method is not None:
        fields["class"] = type(components.method).__name__
        if dataclasses.is_dataclass(components.method):
            fields |= vars(components.method)
    return {
        f"{USER_PROVIDED}.{name}": value
        for name, value in fields.items()
        if isinstance(value, bool | int | float | str | tuple)
    }


def _assign_splits(settings: Settings, validated: ValidatedDataset) -> SplitAssignment:
    dataset = validated.dataset
    split_config = schema.build_dataclass(SplitConfig, "data", settings)

    def select_by_active_learning(
        candidate_indices: np.ndarray, training_indices: np.ndarray, count: int
    ) -> np.ndarray:
        # Each seed has a different three quarters of the candidates, so that seeds differ.
        candidate_count = max(3 * len(candidate_indices) // 4, count)
        candidates = np.searchsorted(training_indices, candidate_indices[:candidate_count])
        input_spec = validated.fit_input_spec(training_indices)
        input_spec = input_spec.replace_resize(settings.get("model.resize", "stretch"))
        samples = validated.make_samples(training_indices, training_indices[:0], input_spec)
        dataset_info = DatasetInfo(task=dataset.task, modality=dataset.modality)
        probe = builders.build_diagnostic_probe(settings, dataset_info)
        selected_indices = active_learning.simulate_active_learning(
            probe, samples, dataset.targets[training_indices], candidates, count
        )
        return training_indices[selected_indices]

    select_labeled = select_by_active_learning if split_config.selection == "suggested" else None
    seed = schema.get_value(settings, "seed")
    return assign_splits(dataset, validated.duplicate_ids, split_config, seed, select_labeled)


def _restore_splits(run: RunDirectory, validated: ValidatedDataset) -> SplitAssignment:
    assignment, _ = data_loading.match_stored_splits(run, validated)
    digest = data_loading.hash_dataset(validated, assignment.splits)
    if not run.matches_data(validated, assignment.splits, digest):
        raise UserError(
            f"The inputs, labels or splits have changed since the run in {run.path} started. Choose"
            " another --workdir to train on the new data."
        )
    return assignment


def create_experiment(
    config: ConfigDict,
    workdir: Path,
    data: Dataset | None = None,
    components: UserComponents = NO_COMPONENTS,
    load_dataset: DatasetLoader = data_loading.load_dataset,
) -> Experiment:
    """Loads and splits the dataset of a run. It writes nothing to `workdir`.

    Args:
      config: A config from `get_config`.
      workdir: The run directory. If it holds this run, its stored config and splits are used.
      data: A dataset that replaces the one named by `data.name`.
      components: Objects that replace `method` and `model.backbone`.
      load_dataset: Loads the dataset; a sweep passes a caching loader.

    Returns:
      The experiment.

    Raises:
      UserError: If `workdir` holds another run, or the run's data has changed.
    """
    start_time, run = get_start_time(), RunDirectory(workdir, components.backbone)
    objects = {
        "method": components.method,
        "model.backbone": components.backbone,
        "data.name": data,
    }
    settings = loading.parse_settings(config)
    settings |= {key: USER_PROVIDED for key, value in objects.items() if value is not None}
    user_settings = settings | _describe_user_components(components)
    code_digests = _hash_user_code(settings, components)
    run.check_config_matches(user_settings, code_digests)

    if run.is_initialized:
        settings = loading.parse_stored_settings(run.settings)
        validated = load_dataset(settings, data, run)
        if validated.dataset.group_rules != data_loading.load_group_rules(run):
            # A caching loader returned the dataset of a run with other group rules.
            validated = data_loading.load_dataset(settings, data, run)
        assignment = _restore_splits(run, validated)
        input_spec, ratings = run.manifest.input_spec, run.manifest.ratings
    else:
        validated = load_dataset(settings, data, None)
        assignment = _assign_splits(settings, validated)
        input_spec = validated.fit_input_spec(assignment.get_indices("labeled", "unlabeled"))
        ratings = tuple(validated.dataset.ratings)

    dataset = validated.dataset
    if "model.init" in settings and not run.checkpoints.list_steps():
        source_run = RunDirectory(settings["model.init"], components.backbone)
        warm_start.check_no_test_leakage(source_run, validated, assignment.get_indices("test"))
        settings = warm_start.inherit_model_settings(source_run, settings)
        load_model = functools.partial(warm_start.load_network, source_run, dataset.target_names)
        components = components._replace(load_initial_model=load_model)
    manifest = Manifest(
        task=dataset.task,
        target_names=tuple(dataset.target_names),
        input_spec=input_spec,
        features=tuple(dataset.features),
        ratings=ratings,
        table_schema=dataset.table_schema,
        data_digest=data_loading.hash_dataset(validated, assignment.splits),
        user_settings=user_settings,
        code_digests=code_digests,
    )
    return Experiment(
        run=run,
        settings=settings,
        user_keys=loading.list_user_keys(config),
        validated=validated,
        split_assignment=assignment,
        manifest=manifest,
        user_components=components,
        start_time=start_time,
    )
