"""The rows of a sweep's `runs.csv` and `comparisons.csv`, with unformatted numbers."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rankmatch_jax.reporting.comparisons import Comparison
from rankmatch_jax.reporting.composition import describe_model
from rankmatch_jax.reporting.experiment_groups import MethodVariant


class RunRecord(NamedTuple):
    """A row of `runs.csv`. The field names are its columns."""

    study: str
    budget: str
    method: str
    model: str
    seed: int
    fold: int
    labeled_count: int
    metric: str
    value: float
    directory: str


class ComparisonRecord(NamedTuple):
    """A row of `comparisons.csv`. `low` and `high` are None if `withheld_reason` is set."""

    study: str
    budget: str
    method: str
    baseline: str
    kind: str
    metric: str
    difference: float
    low: float | None
    high: float | None
    pair_count: int
    withheld_reason: str


def list_runs(
    group_name: str, variants: Sequence[MethodVariant], sweep_directory: Path
) -> Iterator[RunRecord]:
    """Lists the rows of `runs.csv` for one experiment group.

    Args:
      group_name: The name of the group, for the column `study`.
      variants: The method variants of the group.
      sweep_directory: The directory that run directories are relative to.

    Yields:
      A record for each run and metric.
    """
    for variant in variants:
        for run in itertools.chain(*variant.runs.values()):
            for metric, value in run.scores.items():
                yield RunRecord(
                    study=group_name,
                    budget=run.budget,
                    method=variant.label,
                    model=describe_model(run),
                    seed=run.config["seed"],
                    fold=run.config["data.fold"],
                    labeled_count=run.results["counts"]["labeled"],
                    metric=metric,
                    value=value,
                    directory=run.directory.relative_to(sweep_directory).as_posix(),
                )


def list_comparisons(
    group_name: str, comparisons: Sequence[Comparison]
) -> Iterator[ComparisonRecord]:
    """Yields a record for each of `comparisons` and each of its metrics."""
    for comparison in comparisons:
        for metric, difference in comparison.differences.items():
            low, high = difference.bounds or (None, None)
            yield ComparisonRecord(
                study=group_name,
                budget=comparison.budget,
                method=comparison.variant.label,
                baseline=comparison.baseline.label,
                kind=comparison.kind,
                metric=metric,
                difference=difference.mean,
                low=low,
                high=high,
                pair_count=difference.pair_count,
                withheld_reason=difference.withheld_reason,
            )
