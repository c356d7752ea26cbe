"""Pairs a sweep's method variants with their controls and baselines."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rankmatch_jax.diagnostics.bootstrap import EvaluationSet
from rankmatch_jax.reporting.experiment_groups import FinishedRun, MethodVariant
from rankmatch_jax.reporting.paired_intervals import Difference, PairedRuns, estimate_differences
from rankmatch_jax.storage.run_directory import RunDirectory
from rankmatch_jax.tasks import TASKS
from rankmatch_jax.utils.files import read_targets

ComparisonKind = Literal["control", "ablation", "whole_model"]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The differences by metric between two variants at one budget.

    `kind` is "control" if they differ only in the method's unlabeled terms, "ablation" if they
    differ only in one loss weight, and otherwise "whole_model".
    """

    variant: MethodVariant
    baseline: MethodVariant
    budget: str
    kind: ComparisonKind
    differences: dict[str, Difference]


def _match_runs(
    variant: MethodVariant, other: MethodVariant, budget: str, kind: ComparisonKind
) -> list[tuple[FinishedRun, FinishedRun]]:
    """Returns the runs with the same seed and fold; for a control, also the same data and keys."""
    other_runs = {run.seed_and_fold: run for run in other.runs.get(budget, ())}
    pairs = [
        (run, other_runs[run.seed_and_fold])
        for run in variant.runs[budget]
        if run.seed_and_fold in other_runs
    ]
    return [(a, b) for a, b in pairs if kind != "control" or a.signature == b.signature]


def _read_pair(run: FinishedRun, other: FinishedRun, group_indices: dict[str, int]) -> PairedRuns:
    """Reads the samples that both runs scored, and adds their groups to `group_indices`."""
    scores = run.scores, other.scores
    if not all((r.directory / "predictions.csv").exists() for r in (run, other)):
        return PairedRuns(scores=scores)
    ids, predictions = read_targets(run.directory / "predictions.csv")
    other_ids, other_predictions = read_targets(other.directory / "predictions.csv")
    shared_ids, indices, other_indices = np.intersect1d(ids, other_ids, return_indices=True)
    if len(shared_ids) != len(ids) or predictions.shape != other_predictions.shape:
        return PairedRuns(scores=scores)
    groups = {row.id: row.group_id or row.id for row in RunDirectory(run.directory).rows}
    evaluation_set = EvaluationSet(
        task=TASKS[run.config["data.task"]],
        targets=read_targets(run.directory / "targets.csv")[1][indices],
        group_ids=np.array(
            [group_indices.setdefault(groups[name], len(group_indices)) for name in shared_ids]
        ),
        ratings=run.ratings,
    )
    return PairedRuns(
        scores=scores,
        evaluation_set=evaluation_set,
        predictions=(predictions[indices], other_predictions[other_indices]),
    )


def _find_closest_variant(
    config: Mapping[str, Any], variants: Sequence[MethodVariant], budget: str, method: str
) -> MethodVariant | None:
    """Returns the variant of `method` that differs from `config` in the fewest keys."""

    def compute_distance(candidate: MethodVariant) -> tuple[bool, int]:
        other = candidate.runs[budget][0].config
        differing_count = sum(config.get(key, value) != value for key, value in other.items())
        return other.get("supervised.prr_weight", 0) > 0, differing_count

    candidates = [v for v in variants if v.method == method and not v.is_control]
    return min((v for v in candidates if budget in v.runs), key=compute_distance, default=None)


def _is_ablation(variant: MethodVariant, other: MethodVariant) -> bool:
    """Returns whether `other` differs from `variant` only by one loss weight of 0."""
    if other.is_control or other.method != variant.method:
        return False
    if other.settings.keys() != variant.settings.keys():
        return False
    keys = [key for key, value in other.settings.items() if value != variant.settings[key]]
    return len(keys) == 1 and keys[0].endswith("weight") and not other.settings[keys[0]]


def _find_baselines(
    variant: MethodVariant,
    variants: Sequence[MethodVariant],
    budget: str,
    baseline_method: str | None,
) -> Iterator[tuple[ComparisonKind, MethodVariant | None]]:
    control = None
    if not variant.is_control:
        controls = (
            c for c in variants if c.is_control and _match_runs(variant, c, budget, "control")
        )
        control = next(controls, None)
        yield "control", control
        ablations = (v for v in variants if budget in v.runs and _is_ablation(variant, v))
        yield "ablation", next(ablations, None)
    method = baseline_method or "supervised"
    if variant.method != method and (baseline_method or not (control or variant.is_control)):
        config = variant.runs[budget][0].config
        yield "whole_model", _find_closest_variant(config, variants, budget, method)


def compare_variants(
    variants: Sequence[MethodVariant], metrics: Sequence[str], baseline_method: str | None = None
) -> Iterator[Comparison]:
    """Compares each variant with its control and, if it has none, with `supervised`.

    Args:
      variants: The variants of one experiment group.
      metrics: Names that all runs have.
      baseline_method: If set, every variant is also compared with this method.

    Yields:
      A comparison for each variant, budget and baseline with at least one pair of runs.
    """
    for variant in variants:
        for budget in variant.runs:
            for kind, other in _find_baselines(variant, variants, budget, baseline_method):
                if other and (matches := _match_runs(variant, other, budget, kind)):
                    group_indices: dict[str, int] = {}
                    pairs = [_read_pair(*match, group_indices) for match in matches]
                    yield Comparison(
                        variant=variant,
                        baseline=other,
                        budget=budget,
                        kind=kind,
                        differences=estimate_differences(pairs, metrics),
                    )
