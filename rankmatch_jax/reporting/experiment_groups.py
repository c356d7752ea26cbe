"""Groups finished runs by data set and recipe, then by method, settings and label budget."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.config.loading import flatten_config
from rankmatch_jax.config.recipes import PROBE
from rankmatch_jax.config.schema import LEARNERS
from rankmatch_jax.experiments.controls import CONTROL_KEY
from rankmatch_jax.experiments.timing.planner import PLANNED_KEYS
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.utils.files import read_json
from rankmatch_jax.utils.plugins import get_config_prefix

_NON_VARIANT_KEYS = {"seed", "data.fold", "data.dir", "train.log_every", "train.checkpoint_every"}
_NON_VARIANT_KEYS |= {"data.file", "train.keep_checkpoints"}
_NON_VARIANT_KEYS |= {"data.labeled_fraction", "data.num_labeled", "data.memory_gb", CONTROL_KEY}


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    """The stored files of a finished run.

    Attributes:
      directory: The run directory.
      config: The resolved config, by dotted key.
      results: The content of `results.json`.
      user_settings: The keys that the user set.
      data_digest: A hash of the inputs, labels and splits.
      ratings: The value of each class, if the classes are an ordinal scale.
      unused_method: The requested method, if the run fitted only the probe.
    """

    directory: Path
    config: dict[str, Any]
    results: dict[str, Any]
    user_settings: Sequence[str]
    data_digest: str = ""
    ratings: Sequence[float] = ()
    unused_method: str = ""

    @property
    def unlabeled_weight(self) -> float:
        return self.config.get(CONTROL_KEY, 1.0)

    @property
    def signature(self) -> str:
        """The data and the settings, except for the seed, the budget and `unlabeled_weight`."""
        settings = {k: v for k, v in self.config.items() if k not in _NON_VARIANT_KEYS}
        return repr([self.data_digest, sorted(settings.items())])

    @property
    def scores(self) -> dict[str, float]:
        return self.results["test"] or self.results["cross_validated"]

    @property
    def method(self) -> str:
        """The method's name; for a plugin, its class name."""
        return self.config.get("own.class") or self.config["method"].rpartition(":")[2]

    @property
    def seed_and_fold(self) -> tuple[int, int]:
        """The seed and the fold, which with the budget determine the labeled samples."""
        return self.config["seed"], self.config["data.fold"]

    @property
    def budget(self) -> str:
        if self.config["data.num_labeled"] is not None:
            return f"{self.config['data.num_labeled']} labels"
        return f"{100 * self.config['data.labeled_fraction']:.3g}%"

    @property
    def labeled_fraction(self) -> float:
        if not self.config["data.num_labeled"]:
            return self.config["data.labeled_fraction"]
        counts = self.results["counts"]
        return counts["labeled"] / (counts["labeled"] + counts["unlabeled"])

    def get_group_name(self, depth: int) -> str:
        """Names the test set and the recipe. A data file is shown with `depth` parents."""
        config = self.config
        file = config["data.file"] and "/".join(Path(config["data.file"]).parts[-1 - depth :])
        terms = [
            file or config["data.name"].rpartition(":")[2],
            Path(config.get("data.split_file") or "").name,
            "" if self.results["test"] else "cross-validated",
            *(config["data.targets"] or ()),
            "" if config["data.variant"] == "mean" else config["data.variant"],
            "development split" if config["data.development"] else "",
            f"{config['data.folds']} folds" if config["data.folds"] else "",
            f"{config['recipe']} recipe",
        ]
        return ", ".join(filter(None, terms))


@dataclasses.dataclass(frozen=True)
class MethodVariant:
    """A method with one value of each varying setting, and its `runs` by label budget."""

    method: str
    settings: dict[str, Any]
    runs: dict[str, list[FinishedRun]]
    is_control: bool = False

    @property
    def label(self) -> str:
        prefix = f"{get_config_prefix(self.method)}."
        terms = [f"{key.removeprefix(prefix)}={value}" for key, value in self.settings.items()]
        return " ".join([self.method, *terms]) + (" (control)" if self.is_control else "")

    def get_scores(self, budget: str, metric: str) -> np.ndarray:
        """Returns the value of `metric` in each run at `budget`."""
        return np.array([run.scores[metric] for run in self.runs.get(budget, [])])


def _group_runs(
    runs: Iterable[FinishedRun], get_key: Callable[..., Any]
) -> dict[Any, list[FinishedRun]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return dict(groups)


def _read_run(directory: Path) -> FinishedRun:
    """Reads a run. One that fitted only the probe counts as `probe`, whatever its `method`."""
    run = RunDirectory(directory)
    manifest = run.manifest if run.is_initialized else None
    user_settings = manifest.user_settings if manifest else {}
    config, unused_method = flatten_config(read_json(directory / "config.json")), ""
    if "model.neighbors" in config and "train.steps" not in config:
        requested = config.get("own.class") or user_settings.get("method") or config["method"]
        if requested not in (PROBE, "supervised"):
            unused_method = requested
            config = {key: value for key, value in config.items() if not key.startswith("own.")}
            config["method"] = PROBE
    return FinishedRun(
        directory=directory,
        config=config,
        results=run.results,
        user_settings=list(user_settings),
        data_digest=manifest.data_digest if manifest else "",
        ratings=manifest.ratings if manifest else (),
        unused_method=unused_method,
    )


def read_experiment_groups(directory: Path) -> dict[str, list[FinishedRun]]:
    """Returns the finished runs under `directory`, by the name of their test set and recipe."""
    runs = [
        _read_run(path.parent)
        for path in sorted(directory.rglob("results.json"))
        if path.with_name("config.json").exists() and not (path.parents[1] / "config.json").exists()
    ]
    paths = {Path(run.config["data.file"]).parts for run in runs if run.config["data.file"]}
    depth = 0
    while len({parts[-1 - depth :] for parts in paths}) < len(paths):
        depth += 1
    return _group_runs(runs, lambda run: run.get_group_name(depth))


def _find_varying_keys(runs: Sequence[FinishedRun]) -> list[str]:
    """Greedily selects keys, those set by the user first, that distinguish runs of one budget."""
    keys = [key for run in runs for key in run.user_settings]
    keys += [key for run in runs for key in run.config]
    selected: list[str] = []
    for key in dict.fromkeys(keys):
        values = collections.defaultdict(set)
        for run in runs:
            # The number of steps may depend on the size of a seed's split.
            split = run.seed_and_fold if key == "train.steps" else None
            group = repr([run.budget, split, *map(run.config.get, selected)])
            values[group].add(repr(run.config.get(key)))
        is_planned = key in PLANNED_KEYS and all(
            run.config.get("train.time_limit") and key not in run.user_settings for run in runs
        )
        if key not in _NON_VARIANT_KEYS and not is_planned and max(map(len, values.values())) > 1:
            selected.append(key)
    return selected


def arrange_variants(runs: Sequence[FinishedRun]) -> tuple[list[str], list[MethodVariant]]:
    """Returns the label budgets of an experiment group in ascending order, and its variants."""
    # Runs that differ only in an unused method are duplicates.
    distinct = {(r.signature, r.unlabeled_weight, r.seed_and_fold, r.budget): r for r in runs}
    by_method, variants = _group_runs(distinct.values(), lambda run: run.method), []
    for method in sorted(by_method, key=[*LEARNERS, *by_method].index):
        keys = _find_varying_keys(by_method[method])
        groups = _group_runs(by_method[method], lambda r, k=keys: repr([*map(r.config.get, k)]))
        for group in groups.values():
            settings = {key: group[0].config.get(key) for key in keys}
            by_weight = _group_runs(group, lambda run: run.unlabeled_weight)
            variants += [
                MethodVariant(
                    method=method,
                    settings=settings | ({} if weight in (0, 1) else {CONTROL_KEY: weight}),
                    runs=_group_runs(by_weight[weight], lambda run: run.budget),
                    is_control=weight == 0,
                )
                for weight in sorted(by_weight, reverse=True)
            ]
    by_size = sorted(runs, key=lambda run: run.results["counts"]["labeled"])
    return list(dict.fromkeys(run.budget for run in by_size)), variants
