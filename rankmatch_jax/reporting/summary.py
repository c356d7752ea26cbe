"""Text summaries of a run's `results.json`, for the terminal and for the report."""

from collections.abc import Iterator
from typing import Any, NamedTuple

SUBMODEL_NAMES = ("teacher", "student")
MAX_PRINTED_TARGETS = 20
_VERDICT_TEXTS = {
    "helped": "lowered the error",
    "hurt": "raised the error",
    "unclear": "had no clear effect",
}


class MetricTable(NamedTuple):
    """The metrics on one set of rows.

    Attributes:
      basis: "Test" or "Cross-validated".
      scores: The model's value by metric.
      intervals: The 95% confidence interval, for each metric that has one.
      constant: The best constant's value by metric.
      notes: Sentences that qualify the table.
    """

    basis: str
    scores: dict[str, float]
    intervals: dict[str, list[float]]
    constant: dict[str, float]
    notes: list[str]


def get_primary_scores(results: dict[str, Any]) -> tuple[str, dict[str, float]]:
    """Returns "Test" and the test metrics or, without a test set, the cross-validated ones."""
    if results["test"]:
        return "Test", results["test"]
    return "Cross-validated", results["cross_validated"]


def get_primary_metric(results: dict[str, Any]) -> str:
    """Returns the name of the first metric in `results`."""
    return next(iter(get_primary_scores(results)[1]))


def list_disabled_augmentations(results: dict[str, Any]) -> list[str]:
    """Returns the names of the augmentations that were found to change the labels."""
    return [name for name, is_enabled in results.get("views", {}).items() if not is_enabled]


def _build_metric_table(
    results: dict[str, Any], basis: str, scores: dict[str, float], prefix: str = ""
) -> MetricTable:
    intervals, notes = results.get(f"{prefix}intervals", {}), []
    if basis == "Cross-validated" and results.get("student_share"):
        notes.append("The cross-validated metrics are those of the teacher alone.")
    if basis == "Cross-validated" and results.get("group_counts", {}).get("labeled") == 1:
        notes.append(
            "All labels are in one group, so these errors are within that group, and do not"
            " estimate the error on a new one."
        )
    if reason := results.get("withheld", {}).get(f"{prefix}intervals"):
        notes.append(f"No intervals for the {basis.lower()} metrics. {reason}")
    elif "withheld" in results and (names := [name for name in scores if name not in intervals]):
        notes.append(
            f"No interval for {', '.join(names)}: too few groups for the target's skewness, or no"
            " variation between them."
        )
    constant = results[f"{prefix}constant"]
    return MetricTable(
        basis=basis, scores=scores, intervals=intervals, constant=constant, notes=notes
    )


def list_metric_tables(results: dict[str, Any]) -> list[MetricTable]:
    """Returns the tables of a run's `results`, the most reliable estimate of the error first."""
    main_table = _build_metric_table(results, *get_primary_scores(results))
    if "cross_validated_constant" not in results:
        return [main_table]
    scores, counts = results["cross_validated"], results["group_counts"]
    table = _build_metric_table(results, "Cross-validated", scores, "cross_validated_")
    note = (
        f"The test set has only {counts['test']} group{'s' if counts['test'] > 1 else ''}, so this"
        f" cross-validation over {counts['labeled']} groups is the better estimate for new groups."
    )
    return [table._replace(notes=[note, *table.notes]), main_table]


def describe_submodels(results: dict[str, Any]) -> Iterator[str]:
    """Yields sentences on the ensemble's members and on disabled augmentations."""
    metric = get_primary_metric(results)
    if names := [name for name in SUBMODEL_NAMES if name in results]:
        scores = " and ".join(f"{results[name][metric]:.4g} for the {name}" for name in names)
        yield (
            f"The test {metric} is {scores}. The student's ensemble weight is"
            f" {results['student_share']:.2f}."
        )
    if disabled := ", ".join(list_disabled_augmentations(results)):
        yield f"These augmentations appeared to change the labels, and were disabled: {disabled}."


def describe_learning_curve(results: dict[str, Any]) -> Iterator[str]:
    """Yields sentences on the effect of the unlabeled data and of doubling the labels."""
    metric = get_primary_metric(results)
    if gain := results.get("unlabeled"):
        if "gain" in gain:
            uncertainty = f" (gain {gain['gain'][0]:.2g} to {gain['gain'][1]:.2g}, 95% interval)."
        else:
            uncertainty = f". {gain['withheld']}"
        yield (
            f"The unlabeled data {_VERDICT_TEXTS[gain['verdict']]}: the probe's cross-validated"
            f" {metric} is {gain['with']:.4g} with it and {gain['without']:.4g} without"
            f"{uncertainty}"
        )
    if "doubled" in (curve := results.get("learning_curve", {})):
        count, error, extrapolated = curve["labels"][-1], curve["errors"][-1], curve["doubled"]
        yield (
            f"By the learning curve, {2 * count:,} labels in place of {count:,} would lower the"
            f" probe's cross-validated {metric} by about {1 - extrapolated / error:.0%}, from"
            f" {error:.3g} to {extrapolated:.3g}."
        )


def format_terminal_summary(results: dict[str, Any]) -> Iterator[str]:
    """Yields the lines that are printed at the end of training."""
    for table in list_metric_tables(results):
        title = f"{table.basis} metric"
        yield f"{title:<24}{'Model':>12}   {'95% interval':<24}{'Best constant':>14}"
        for name, value in table.scores.items():
            bounds = " to ".join(f"{end:.4g}" for end in table.intervals.get(name, ())) or "-"
            yield f"{name:<24}{value:>12.4g}   {bounds:<24}{table.constant[name]:>14.4g}"
        yield from table.notes
    for target, scores in list(results.get("targets", {}).items())[:MAX_PRINTED_TARGETS]:
        yield f"{target}: " + ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
    if reason := results.get("withheld", {}).get("prediction_intervals"):
        yield reason
    yield from describe_submodels(results)
    yield from describe_learning_curve(results)
