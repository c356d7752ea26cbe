"""Finds the runs that are rounds of labeling one problem, and compares them on shared test rows."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rankmatch_jax.diagnostics.bootstrap import EvaluationSet
from rankmatch_jax.reporting import elements, figures
from rankmatch_jax.reporting.elements import Plot, Section, Table, format_number
from rankmatch_jax.reporting.experiment_groups import FinishedRun
from rankmatch_jax.reporting.paired_intervals import Difference, PairedRuns, estimate_differences
from rankmatch_jax.storage.run_directory import RunDirectory, StoredRow
from rankmatch_jax.tasks import TASKS, Task
from rankmatch_jax.utils.errors import format_names
from rankmatch_jax.utils.files import read_csv, read_targets


class RoundRecord(NamedTuple):
    """A row of `rounds_values.csv`. `difference` and its bounds are from the run before."""

    round: int
    directory: str
    labeled_count: int
    test_count: int
    metric: str
    value: float
    difference: float | None
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class ScoredRun:
    """A run with its stored test rows. Rows are keyed by input digest, so renaming is harmless.

    Attributes:
      run: The run.
      labels: The input and target digests of all rows that have a label in the run.
      test_rows: By key, each test row and its index in `targets` and `predictions`.
      target_names: The columns of `targets` and `predictions`.
      targets: `[test rows, targets]`.
      predictions: `[test rows, targets]`.
    """

    run: FinishedRun
    labels: frozenset[tuple[str, str]]
    test_rows: dict[str, tuple[StoredRow, int]]
    target_names: Sequence[str]
    targets: np.ndarray
    predictions: np.ndarray

    @property
    def task(self) -> Task:
        return TASKS[self.run.config["data.task"]]

    @property
    def labeled_count(self) -> int:
        return self.run.results["counts"]["labeled"]

    def select_values(
        self, values: np.ndarray, keys: Sequence[str], names: Sequence[str]
    ) -> np.ndarray:
        """Returns `[keys, names]` of `targets` or `predictions`; 0 for a class that is absent.

        Args:
          values: `[test rows, targets]` of this round.
          keys: The test rows to select.
          names: The target columns to select.
        """
        rows = np.pad(values[[self.test_rows[key][1] for key in keys]], ((0, 0), (0, 1)))
        index_by_name = {name: index for index, name in enumerate(self.target_names)}
        return rows[:, [index_by_name.get(name, -1) for name in names]]


def _read_scored_run(run: FinishedRun) -> ScoredRun:
    directory = RunDirectory(run.directory)
    rows = directory.rows
    if any(feature.categories for feature in directory.manifest.features):
        # A new category changes every row's digest, so these rows are matched by id.
        rows = [row._replace(input_digest="") for row in rows]
    ids, predictions = read_targets(run.directory / "predictions.csv")
    index_by_id = {sample_id: index for index, sample_id in enumerate(ids)}
    return ScoredRun(
        run=run,
        labels=frozenset(
            (row.input_digest or row.id, row.target_digest)
            for row in rows
            if row.split != "unlabeled"
        ),
        test_rows={
            row.input_digest or row.id: (row, index_by_id[row.id])
            for row in rows
            if row.split == "test" and row.id in index_by_id
        },
        target_names=read_csv(run.directory / "targets.csv")[0][1:],
        targets=read_targets(run.directory / "targets.csv")[1],
        predictions=predictions,
    )


def _is_same_problem(first: ScoredRun, second: ScoredRun) -> bool:
    """Returns whether two runs have one task, and the same labels in most shared test rows."""
    keys = sorted(first.test_rows.keys() & second.test_rows.keys())
    if first.task is not second.task or not keys:
        return False
    if first.task.is_regression and set(first.target_names) != set(second.target_names):
        return False
    names = sorted({*first.target_names, *second.target_names})
    a, b = (run.select_values(run.targets, keys, names) for run in (first, second))
    return bool(np.isclose(a, b, equal_nan=True).all(-1).mean() >= 0.5)


def find_rounds(runs: Iterable[FinishedRun]) -> Iterator[list[ScoredRun]]:
    """Yields the runs of each problem whose labels differ between runs, with the fewest first.

    Runs with a label budget or folds draw their labels from one table, and are no rounds.
    """
    candidates = [
        run
        for run in runs
        if run.results["test"]
        and run.budget == "100%"
        and not run.config["data.folds"]
        and all((run.directory / name).exists() for name in ("splits.csv", "targets.csv"))
    ]
    if len({run.data_digest for run in candidates}) < 2:
        return
    candidates.sort(key=lambda run: (run.directory / "results.json").stat().st_mtime)
    problems: list[list[ScoredRun]] = []
    for run in sorted(map(_read_scored_run, candidates), key=lambda run: len(run.labels)):
        if problem := next((p for p in problems if _is_same_problem(p[-1], run)), None):
            problem.append(run)
        else:
            problems.append([run])
    yield from (problem for problem in problems if len({run.labels for run in problem}) > 1)


def number_rounds(runs: Sequence[ScoredRun]) -> list[int]:
    """Returns each run's round, from 1. Runs with the same labels are in the same round."""
    numbers: dict[frozenset[tuple[str, str]], int] = {}
    return [numbers.setdefault(run.labels, len(numbers) + 1) for run in runs]


def build_rounds_section(runs: Sequence[ScoredRun], directory: Path, stem: str) -> Section:
    """Scores all rounds of one problem against the last round's labels of the shared test rows.

    Args:
      runs: From `find_rounds`.
      directory: The directory that run directories are named relative to.
      stem: The stem of the exported files.

    Returns:
      A section with the metrics by round, and each run's paired difference from the one before.
    """
    last = runs[-1]
    title = f"Rounds of labeling: {format_names(last.target_names, 4)}"
    keys = [key for key in last.test_rows if all(key in run.test_rows for run in runs)]
    if not keys:
        return Section(title, ["No test row is in all of these rounds, so they are not compared."])
    names = list(dict.fromkeys(name for run in reversed(runs) for name in run.target_names))
    groups = [last.test_rows[key][0].group_id or key for key in keys]
    evaluation_set = EvaluationSet(
        task=last.task,
        targets=last.select_values(last.targets, keys, names),
        group_ids=np.unique(groups, return_inverse=True)[1],
    )
    predictions = [run.select_values(run.predictions, keys, names) for run in runs]
    scores = [evaluation_set.score(values) for values in predictions]
    metrics = [metric for metric in scores[0] if all(metric in other for other in scores)]
    differences: list[dict[str, Difference]] = [{}]
    differences += [
        estimate_differences(
            [
                PairedRuns(
                    scores=(scores[index], scores[index - 1]),
                    evaluation_set=evaluation_set,
                    predictions=(predictions[index], predictions[index - 1]),
                )
            ],
            metrics,
        )
        for index in range(1, len(runs))
    ]
    primary, numbers = metrics[0], number_rounds(runs)
    rows = [["Round", "Run", "Labels", primary, "Change", *metrics[1:]]]
    records: list[Sequence[object]] = [RoundRecord._fields]
    for run, number, run_scores, changes in zip(runs, numbers, scores, differences, strict=True):
        name = run.run.directory.relative_to(directory).as_posix()
        first, *others = (format_number(run_scores[metric]) for metric in metrics)
        change = _format_change(changes[primary], run_scores[primary]) if changes else ""
        rows.append([str(number), name, f"{run.labeled_count:,}", first, change, *others])
        for metric in metrics:
            difference = changes.get(metric)
            low, high = (difference and difference.bounds) or (None, None)
            records.append(
                RoundRecord(
                    round=number,
                    directory=name,
                    labeled_count=run.labeled_count,
                    test_count=len(keys),
                    metric=metric,
                    value=run_scores[metric],
                    difference=difference.mean if difference else None,
                    low=low,
                    high=high,
                )
            )
    caption = (
        f"Metrics on the {len(keys):,} test rows that all these runs share, with the last round's"
        f" labels. The change is in {elements.format_metric_label(primary)} from the row above,"
        " with a 95% interval over test rows."
    )
    plot = _plot_rounds(stem, numbers, [values[primary] for values in scores], primary)
    table = Table(name=stem, caption=caption, rows=rows)
    return Section(title, [table, plot], {f"{stem}_values": records})


def _format_change(difference: Difference, score: float) -> str:
    text = format_number(difference.mean, score, "+")
    if difference.bounds is None:
        return f"{text} ({difference.withheld_reason})"
    low, high = (format_number(bound, score, "+") for bound in difference.bounds)
    return f"{text} ({low} to {high})"


def _plot_rounds(stem: str, numbers: Sequence[int], scores: Sequence[float], metric: str) -> Plot:
    figure = Figure((5.0, 3.0), layout="constrained")
    ax, rounds = figure.subplots(), sorted(set(numbers))
    means = [np.mean(scores, where=np.equal(numbers, number)) for number in rounds]
    ax.plot(rounds, means, color=figures.COLORS[0])
    ax.plot(numbers, scores, "o", color=figures.COLORS[0])
    ax.set(
        xlabel="round", xticks=rounds, ylim=(0, None), ylabel=elements.format_metric_label(metric)
    )
    return Plot(name=stem, caption="The error by round on the shared test rows.", figure=figure)
