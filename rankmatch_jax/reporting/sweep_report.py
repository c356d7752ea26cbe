"""Builds the sections of a sweep's report: tables by method and label budget, and curves."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from rankmatch_jax.experiments.sweep import FAILURE_FILE
from rankmatch_jax.metrics import HIGHER_IS_BETTER
from rankmatch_jax.reporting import elements, experiment_groups, figures, published, records, rounds
from rankmatch_jax.reporting.comparisons import Comparison, compare_variants
from rankmatch_jax.reporting.composition import describe_model
from rankmatch_jax.reporting.elements import Plot, Section, Table, format_number
from rankmatch_jax.reporting.experiment_groups import FinishedRun, MethodVariant
from rankmatch_jax.reporting.paired_intervals import ROUNDING_TOLERANCE
from rankmatch_jax.utils.errors import UserError, format_names, look_up_option
from rankmatch_jax.utils.files import read_json

_COMPARISON_DESCRIPTIONS = {
    "control": "the effect of the method's unlabeled terms",
    "whole_model": "two whole models, not the method's effect",
}


def _format_mean_and_std(scores: np.ndarray, max_run_count: int) -> str:
    if not len(scores):
        return ""
    text = format_number(scores.mean())
    if len(scores) > 1:
        text += f" ± {format_number(scores.std(ddof=1), scores.mean())}"
    return f"{text} (n={len(scores)})" if len(scores) < max_run_count else text


def _find_published_results(
    variants: Sequence[MethodVariant], budget: str, metric: str
) -> list[published.PublishedResult | None]:
    """Returns an entry for each variant, None for the constant, and the best published result."""
    runs = [variant.runs[budget][0] if budget in variant.runs else None for variant in variants]
    results = [
        published.find_method_result(run, metric) if run and run.unlabeled_weight else None
        for run in runs
    ]
    return [*results, None, published.find_best_result(next(filter(None, runs)), metric)]


def _build_scores_table(
    stem: str,
    budgets: list[str],
    variants: Sequence[MethodVariant],
    metric: str,
    *,
    is_collapsed: bool,
    group_name: str,
) -> Table:
    """Builds the table of one metric. It is part of `combined.tex` if `group_name` is not empty."""
    run_count = max(len(runs) for variant in variants for runs in variant.runs.values())
    columns = [["Method", *(variant.label for variant in variants), "constant", "best published"]]
    bold_cells, notes = set(), []
    for budget in budgets:
        scores = [variant.get_scores(budget, metric) for variant in variants]
        means = np.array([values.mean() if len(values) else np.nan for values in scores])
        best_index = int(np.nanargmax(means if metric in HIGHER_IS_BETTER else -means))
        bold_cells.add((1 + best_index, len(columns)))
        runs = max((variant.runs.get(budget, []) for variant in variants), key=len)
        scores.append(np.array([run.results["constant"][metric] for run in runs]))
        columns.append([budget, *(_format_mean_and_std(v, run_count) for v in scores), ""])
        if any(results := _find_published_results(variants, budget, metric)):
            columns.append([f"published, {budget}", *(r.cell if r else "" for r in results)])
            notes += [note for result in results if result for note in result.differences]
    notes, label = list(dict.fromkeys(notes)), elements.format_metric_label(metric)
    statistic = "one run" if run_count == 1 else f"mean ± standard deviation of {run_count} runs"
    caption = f"Test {label}; {statistic}. The constant is fitted on the training labels."
    return Table(
        name=f"{stem}_{metric}",
        caption=caption + elements.format_protocol_notes(notes),
        rows=[row for row in zip(*columns, strict=True) if any(row[1:])],
        bold_cells=frozenset(bold_cells),
        is_collapsed=is_collapsed,
        notes=notes,
        combined_title=f"{group_name}: {label}" if group_name else "",
    )


def _format_difference(comparison: Comparison, metric: str) -> str:
    """Formats a difference. Only a control or an ablation gets the verdict "better" or "worse"."""
    difference = comparison.differences[metric]
    score = float(comparison.variant.get_scores(comparison.budget, metric).mean())
    if difference.bounds is None:
        return f"{format_number(difference.mean, score, '+')} ({difference.withheld_reason})"
    low, high = difference.bounds
    scale = min(abs(score), 10 * max(-low, high))  # Small differences get more decimals.
    mean, start, end = (format_number(value, scale, "+") for value in (difference.mean, low, high))
    if low <= 0 <= high:
        is_zero = high - low <= 2.001 * ROUNDING_TOLERANCE * abs(score)
        verdict = "no difference" if is_zero else "unclear"
    elif comparison.kind == "whole_model":
        verdict = "higher" if low > 0 else "lower"
    else:
        verdict = "better" if (low > 0) == (metric in HIGHER_IS_BETTER) else "worse"
    suffix = ", with one seed" if difference.pair_count == 1 else ""
    return f"{mean} ({start} to {end}): {verdict}{suffix}"


def _build_comparison_tables(
    stem: str, budgets: list[str], comparisons: Sequence[Comparison], metric: str
) -> Iterator[Table]:
    cells = collections.defaultdict[tuple[str, str, str], dict[str, str]](dict)
    for comparison in comparisons:
        key = comparison.kind, comparison.variant.label, comparison.baseline.label
        cells[key][comparison.budget] = _format_difference(comparison, metric)
    differences, ablations = [], []
    for (kind, label, baseline_label), by_budget in cells.items():
        row = [label, *(by_budget.get(budget, "") for budget in budgets)]
        if kind == "ablation":
            ablations.append(row)
        else:
            differences.append([*row, baseline_label, _COMPARISON_DESCRIPTIONS[kind]])
    pairing = "paired by seed, with a 95% interval over seeds and test rows"
    if differences:
        caption = (
            f"Each row's {metric} minus its baseline's, {pairing}. A control is the same run with"
            " the method's unlabeled terms at weight 0, and only the difference from it is the"
            " method's effect. Any other baseline can also differ in its teacher, its distillation,"
            " its networks and its use of unlabeled rows."
        )
        header = ["Method", *budgets, "Baseline", "What it measures"]
        yield Table(name=f"{stem}_difference", caption=caption, rows=[header, *differences])
    if ablations:
        caption = f"Ablations: each row's {metric} minus that with the loss weight at 0, {pairing}."
        header = ["Method", *budgets]
        yield Table(name=f"{stem}_ablation", caption=caption, rows=[header, *ablations])


def _build_model_table(stem: str, variants: Sequence[MethodVariant]) -> Table:
    rows = [["Method", "Model"]]
    rows += [[v.label, describe_model(next(iter(v.runs.values()))[0])] for v in variants]
    return Table(name=f"{stem}_models", caption="The components of each model.", rows=rows)


def _plot_curves(stem: str, variants: Sequence[MethodVariant], metric: str) -> Iterator[Plot]:
    """Plots `metric` against the label count, and against each numeric setting that varies."""
    label_counts = {
        budget: runs[0].results["counts"]["labeled"]
        for variant in variants
        for budget, runs in variant.runs.items()
    }
    if len(label_counts) > 1:
        curves = {
            v.label: [(label_counts[budget], v.get_scores(budget, metric)) for budget in v.runs]
            for v in variants
        }
        yield figures.plot_sweep_curves(
            f"{stem}_efficiency", "Label efficiency.", curves, "labeled samples", metric
        )
    curves_by_key: dict[str, dict[str, list[tuple[float, np.ndarray]]]] = {}
    for variant in variants:
        for (key, value), budget in itertools.product(variant.settings.items(), variant.runs):
            if type(value) in (int, float):
                fixed = {k: v for k, v in variant.settings.items() if k != key}
                label = MethodVariant(method=variant.method, settings=fixed, runs={}).label
                points = curves_by_key.setdefault(key, {}).setdefault(f"{label}, {budget}", [])
                points.append((value, variant.get_scores(budget, metric)))
    for key, all_curves in curves_by_key.items():
        if curves := {label: points for label, points in all_curves.items() if len(points) > 1}:
            name = f"{stem}_{key.replace('.', '_')}"
            yield figures.plot_sweep_curves(name, f"Sensitivity to {key}.", curves, key, metric)


def _split_groups_by_round(
    groups: Mapping[str, Sequence[FinishedRun]], round_by_directory: Mapping[Path, int]
) -> dict[str, list[FinishedRun]]:
    """Separates the rounds of a table that grew in place, whose test sets differ."""
    split_groups = collections.defaultdict(list)
    for name, runs in groups.items():
        for run in sorted(runs, key=lambda run: round_by_directory.get(run.directory, 0)):
            number = round_by_directory.get(run.directory)
            split_groups[f"round {number}, {name}" if number else name].append(run)
    return dict(split_groups)


def build_sweep_sections(directory: Path, baseline: str | None = None) -> Iterator[Section]:
    """Yields a section for each experiment group. `baseline` is a method to compare all with."""
    groups = experiment_groups.read_experiment_groups(directory)
    if not groups:
        raise UserError(f"workdir={directory} contains no finished run.")
    if baseline is not None:
        methods = {run.method: run for runs in groups.values() for run in runs}
        baseline = look_up_option("baseline method", baseline.rpartition(":")[2], methods).method
    if paths := sorted(directory.rglob(FAILURE_FILE)):
        rows = [["Run", "Reason"]]
        rows += [[str(p.parent.relative_to(directory)), read_json(p).strip()[-400:]] for p in paths]
        caption = "These runs are missing from the tables."
        yield Section("Failed runs", [Table(name="failed", caption=caption, rows=rows)])
    round_by_directory: dict[Path, int] = {}
    for index, problem in enumerate(rounds.find_rounds(itertools.chain(*groups.values()))):
        stem = f"rounds_{index + 1}" if index else "rounds"
        yield rounds.build_rounds_section(problem, directory, stem)
        directories = [scored.run.directory for scored in problem]
        round_by_directory.update(zip(directories, rounds.number_rounds(problem), strict=True))
    groups = _split_groups_by_round(groups, round_by_directory)
    run_records: list[Sequence[object]] = [records.RunRecord._fields]
    comparison_records: list[Sequence[object]] = [records.ComparisonRecord._fields]
    for name, runs in groups.items():
        stem = re.sub(r"\W+", "_", name)[:100]
        budgets, variants = experiment_groups.arrange_variants(runs)
        metrics = [metric for metric in runs[0].scores if all(metric in r.scores for r in runs)]
        comparisons = list(compare_variants(variants, metrics, baseline))
        run_records += records.list_runs(name, variants, directory)
        comparison_records += records.list_comparisons(name, comparisons)
        primary_table, *other_tables = (
            _build_scores_table(
                stem,
                budgets,
                variants,
                metric,
                is_collapsed=metric != metrics[0],
                group_name=name if metric in (metrics[0], "cosine") else "",
            )
            for metric in metrics
        )
        content: list[elements.ReportElement] = [primary_table, _build_model_table(stem, variants)]
        if unused_methods := sorted({run.unused_method for run in runs} - {""}):
            content.append(
                f"Runs that were given the method {format_names(unused_methods)} train no network,"
                " so that method is unused. They count as probe."
            )
        content += _build_comparison_tables(stem, budgets, comparisons, metrics[0])
        plotted = [variant for variant in variants if not variant.is_control] or variants
        yield Section(name, [*content, *_plot_curves(stem, plotted, metrics[0]), *other_tables])
    text = (
        "report/runs.csv has a row for each run and metric, and report/comparisons.csv one for"
        " each comparison and metric."
    )
    yield Section("Data files", [text], {"runs": run_records, "comparisons": comparison_records})
