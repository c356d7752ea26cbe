"""Writes the output of `explain`: one self-contained page, and the heat maps as arrays."""

import dataclasses
import logging
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rankmatch_jax.data.tables.input_columns import RawInputs
from rankmatch_jax.experiments import explanation, labeling
from rankmatch_jax.experiments.explanation import Explainer, InfluenceFinder
from rankmatch_jax.inference import output_files
from rankmatch_jax.inference.predictor import Predictions, Predictor
from rankmatch_jax.reporting import figures, heatmaps
from rankmatch_jax.reporting.elements import format_number
from rankmatch_jax.reporting.templates import encode_image, render_template
from rankmatch_jax.storage.manifest import Manifest
from rankmatch_jax.utils import files
from rankmatch_jax.utils.errors import DataIssue, UserError
from rankmatch_jax.utils.progress import create_progress_bar

PAGE_FILE, HEATMAPS_FILE = "index.html", "heatmaps.npz"
MAX_SHOWN_TARGETS, MAX_LABEL_TARGETS, MAX_SHOWN_COLUMNS = 8, 3, 12

log = logging.getLogger(__name__)


class _Evidence(NamedTuple):
    """The heat map of one image or volume. `views` are pairs of data URLs."""

    input_name: str
    views: list[tuple[str, str]]
    description: str


class _ContributionTable(NamedTuple):
    """The largest contributions to one target: name, value, change, and change over the largest."""

    target_name: str
    rows: list[tuple[str, str, str, float]]


class _Neighbor(NamedTuple):
    """A labeled sample. `image` is a data URL, or empty."""

    sample_id: str
    score: str
    labels: list[str]
    image: str


@dataclasses.dataclass(frozen=True)
class _Card:
    """The formatted explanation of one input."""

    sample_id: str
    is_unfamiliar: bool
    prediction_rows: list[list[str]]
    evidence: list[_Evidence]
    contributions: list[_ContributionTable]
    neighbors: list[_Neighbor]


def check_output_directory(directory: Path, overwrite: bool) -> None:
    """Raises `UserError` if writing the page to `directory` would replace a user's file."""
    if directory.is_file():
        raise UserError(f"--output={directory} is a file, expected a directory for {PAGE_FILE}.")
    for name in (PAGE_FILE, HEATMAPS_FILE):
        output_files.check_output_path(directory / name, overwrite)


def _rank_targets(manifest: Manifest, values: np.ndarray) -> np.ndarray:
    """Returns the observed columns of `values`: classes by probability, other targets in order."""
    order = np.argsort(-values, kind="stable") if manifest.task.pools_errors else range(len(values))
    return np.array([column for column in order if not np.isnan(values[column])], int)


def _format_uncertainty(
    predictor: Predictor, prediction: np.ndarray, coverage: float
) -> tuple[str, list[str]]:
    """Returns the header and each target's cell of the interval or prediction set."""
    if predictor.run.manifest.task.is_categorical:
        (mask,) = predictor.prediction_sets(prediction[None], coverage)
        return f"In the {100 * coverage:g}% set", ["yes" if x else "no" for x in mask]
    (lower,), (upper,) = predictor.intervals(prediction[None], coverage)
    cells = [f"{format_number(a)} to {format_number(b)}" for a, b in zip(lower, upper, strict=True)]
    return f"{100 * coverage:g}% interval", cells


def _format_prediction(
    predictor: Predictor, prediction: np.ndarray, coverage: float | None
) -> list[list[str]]:
    manifest = predictor.run.manifest
    columns = {"Target": manifest.target_names, "Prediction": [*map(format_number, prediction)]}
    if coverage is not None:
        header, cells = _format_uncertainty(predictor, prediction, coverage)
        columns[header] = cells
    shown = _rank_targets(manifest, prediction)[:MAX_SHOWN_TARGETS]
    return [list(columns), *([cells[index] for cells in columns.values()] for index in shown)]


def _format_cell_value(value: float | str | None) -> str:
    return "(blank)" if value is None else value if isinstance(value, str) else f"{value:g}"


def _format_contributions(
    manifest: Manifest,
    prediction: np.ndarray,
    contributions: Sequence[explanation.ColumnContribution],
) -> Iterator[_ContributionTable]:
    """Yields a table for the most probable class, or for each shown target of another task."""
    target_count = 1 if manifest.task.is_distribution else MAX_SHOWN_TARGETS
    for target in _rank_targets(manifest, prediction)[: target_count if contributions else 0]:
        changes = np.array([contribution.change[target] for contribution in contributions])
        largest = np.abs(changes).max() or 1
        rows = [
            (
                contributions[index].name,
                _format_cell_value(contributions[index].value),
                format_number(changes[index], largest, "+"),
                changes[index] / largest,
            )
            for index in np.argsort(-np.abs(changes), kind="stable")[:MAX_SHOWN_COLUMNS]
        ]
        yield _ContributionTable(target_name=manifest.target_names[target], rows=rows)


def _format_neighbor(manifest: Manifest, sample: explanation.InfluentialSample) -> _Neighbor:
    task, names, targets = manifest.task, manifest.target_names, sample.targets
    shown = [c for c in _rank_targets(manifest, targets) if task.is_regression or targets[c] > 0]
    if task.is_categorical:
        labels = [names[column] for column in shown[:MAX_SHOWN_TARGETS]] or ["(no tag)"]
    else:
        labels = [f"{names[c]}: {format_number(targets[c])}" for c in shown[:MAX_LABEL_TARGETS]]
    pixels = sample.pixels
    return _Neighbor(
        sample_id=sample.sample_id,
        score=format_number(sample.score, 1),
        labels=labels,
        image="" if pixels is None else encode_image(figures.get_display_image(pixels)),
    )


def _write_heatmaps(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an .npz file. `np.savez` would reject ids that are names of its parameters."""
    with (
        files.write_atomically(path) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for key, array in arrays.items():
            with archive.open(f"{key}.npy".encode(errors="backslashreplace").decode(), "w") as file:
                np.lib.format.write_array(file, array)


class _PageBuilder:
    """Collects the cards and heat maps of one page."""

    def __init__(self, explainer: Explainer, coverage: float) -> None:
        self.explainer, self.predictor = explainer, explainer.predictor
        self.manifest = self.predictor.run.manifest
        self.cards: list[_Card] = []
        self.heatmaps: dict[str, np.ndarray] = {}
        self.warnings: list[str] = []
        self.coverage: float | None = coverage
        self.finder: InfluenceFinder | None = None
        try:
            _format_uncertainty(self.predictor, np.zeros(len(self.manifest.target_names)), coverage)
        except UserError as error:
            self.warnings.append(str(error))
            self.coverage = None
        try:
            context = labeling.create_context_from_run(self.predictor.run)
            self.finder = InfluenceFinder(explainer, context)
        except UserError as error:
            self.warnings.append(f"The labeled samples that weigh most are omitted. {error}")

    def add_card(self, sample: explanation.Sample, predictions: Predictions) -> None:
        """Explains `sample`, whose prediction is the only row of `predictions`."""
        manifest, (sample_id,), (prediction,) = self.manifest, predictions.ids, predictions.values
        has_several_images, evidence = len(manifest.input_spec.spatial_parts) > 1, []
        for name, result in self.explainer.attribute_regions(sample).items():
            key = f"{sample_id}/{name}" if has_several_images else sample_id
            self.heatmaps[key] = result.attribution.heatmap
            views = [(encode_image(a), encode_image(b)) for a, b in heatmaps.draw_views(result)]
            description = heatmaps.describe_top_region(manifest, prediction, result.attribution)
            input_name = name if has_several_images else ""
            evidence.append(_Evidence(input_name=input_name, views=views, description=description))
        contributions = self.explainer.attribute_columns(sample)
        neighbors = self.finder.find_samples(sample) if self.finder else []
        ood_scores = predictions.ood_scores
        card = _Card(
            sample_id=sample_id,
            is_unfamiliar=ood_scores is not None and bool(ood_scores[0] > 0.5),
            prediction_rows=_format_prediction(self.predictor, prediction, self.coverage),
            evidence=evidence,
            contributions=list(_format_contributions(manifest, prediction, contributions)),
            neighbors=[_format_neighbor(manifest, neighbor) for neighbor in neighbors],
        )
        self.cards.append(card)

    def render_page(self) -> str:
        return render_template(
            "explanation.html",
            run_name=self.predictor.run.path.resolve().name,
            cards=self.cards,
            warnings=self.warnings,
            coverage_note=self.predictor.describe_coverage(self.coverage) if self.coverage else "",
            legend=heatmaps.LEGEND if self.heatmaps else "",
            score_name=self.finder.scorer.score_name if self.finder else "",
        )


def write_explanations(
    explainer: Explainer, inputs: RawInputs, directory: Path, coverage: float, limit: int
) -> tuple[int, list[DataIssue]]:
    """Writes `PAGE_FILE` and `HEATMAPS_FILE`, unless no input is readable.

    Args:
      explainer: The model to explain.
      inputs: The result of `Predictor.read_inputs`.
      directory: A directory that `check_output_directory` has accepted.
      coverage: That of the intervals or prediction sets.
      limit: The number of leading inputs to explain.

    Returns:
      The number of explained inputs, and an issue for each unreadable one.
    """
    builder, issues = _PageBuilder(explainer, coverage), []
    for warning in builder.warnings:
        log.warning("%s", warning)
    indices = range(min(len(inputs.ids), limit))
    for index in create_progress_bar("Explaining", len(indices), indices):
        row = inputs._replace(
            ids=[inputs.ids[index]],
            values=inputs.values[index : index + 1],
            issues={0: inputs.issues[index]} if index in inputs.issues else {},
        )
        predictions = explainer.predictor.predict_readable(row)
        issues += predictions.issues
        if predictions.ids:
            builder.add_card(explainer.get_sample(inputs.values, index), predictions)
    if builder.cards:
        files.write_text(directory / PAGE_FILE, builder.render_page())
        output_files.record_output(directory / PAGE_FILE)
        _write_heatmaps(directory / HEATMAPS_FILE, builder.heatmaps)
        output_files.record_output(directory / HEATMAPS_FILE)
    return len(builder.cards), issues
