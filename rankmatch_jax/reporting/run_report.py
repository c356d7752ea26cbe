"""Builds the sections of a single run's report."""

import dataclasses
import functools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rankmatch_jax.classification_metrics import compute_confusion_matrix
from rankmatch_jax.data.decoding.input_spec import ImageSpec
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.experiments import labeling
from rankmatch_jax.inference.predictor import DEFAULT_COVERAGE, Predictor
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.reporting import elements, figures, heatmaps, summary
from rankmatch_jax.reporting.elements import ReportElement, Section, Table, Tile, format_number
from rankmatch_jax.storage.run_directory import RunDirectory, read_metrics_log
from rankmatch_jax.training.config import AugmentConfig
from rankmatch_jax.utils.errors import UserError
from rankmatch_jax.utils.files import read_targets

GALLERY_SIZE, MAX_TILE_VALUES, MAX_CONFUSION_CLASSES = 8, 4, 30
IMAGE_THUMBNAIL_SIZE, VOLUME_THUMBNAIL_SIZE = 160, 64
AUGMENTED_SAMPLE_COUNT, SERIATION_SAMPLE_COUNT = 6, 64

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _RunContext:
    """A finished run. `labeling_context` is its current data, or None if that is unreadable."""

    run: RunDirectory
    results: dict[str, Any]
    labeling_context: labeling.LabelingContext | None

    @functools.cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.run, self.run.load_model())

    def read_scored_rows(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Returns the ids, labels and predictions of the rows behind the primary metrics."""
        ids, predictions = read_targets(self.run.path / "predictions.csv")
        return ids, read_targets(self.run.path / "targets.csv")[1], predictions

    def select_inputs(self, indices: np.ndarray) -> Inputs:
        assert self.labeling_context is not None
        return self.labeling_context.validated.make_inputs(self.run.manifest.input_spec)[indices]

    def _load_thumbnail(self, sample_id: str) -> np.ndarray | None:
        data, spec = self.labeling_context, self.run.manifest.input_spec
        if data is None or not spec.is_spatial or sample_id not in data.validated.dataset.ids:
            return None
        if data.changes and sample_id in data.changes.replaced_ids:
            return None
        inputs = self.select_inputs(np.array([data.validated.dataset.ids.index(sample_id)]))
        images = []
        for name, part in spec.spatial_parts.items():
            size = IMAGE_THUMBNAIL_SIZE if isinstance(part, ImageSpec) else VOLUME_THUMBNAIL_SIZE
            decoded = inputs.get_part(name).decode(size)[np.arange(1)]
            images.append(figures.get_display_image(decoded[0]))
        return figures.concatenate_images(images)

    def make_tile(
        self, sample_id: str, note: str = "", targets: ArrayLike = (), predictions: ArrayLike = ()
    ) -> Tile:
        """Makes a tile with the most probable classes, or the first observed targets.

        Args:
          sample_id: The id of the sample to show.
          note: The text under its id.
          targets: `[targets]`, or empty.
          predictions: `[targets]`, or empty.
        """
        manifest = self.run.manifest
        targets, predictions = np.array(targets, float), np.array(predictions, float)
        if manifest.task.pools_errors:
            columns = np.argsort(-np.maximum(targets, predictions))[: (~np.isnan(targets)).sum()]
        else:
            columns = np.flatnonzero(~np.isnan(targets))
        values = [
            (manifest.target_names[column], targets[column], predictions[column])
            for column in sorted(columns[:MAX_TILE_VALUES])
        ]
        return Tile(image=self._load_thumbnail(sample_id), name=sample_id, note=note, values=values)

    def make_gallery(self, caption: str, tiles: Sequence[Tile]) -> elements.Gallery:
        if any(tile.values for tile in tiles):
            caption += " Labels are gray, and predictions are blue."
        has_bars = self.run.manifest.task.max_target == 1
        return elements.Gallery(caption=caption, tiles=tiles, has_bars=has_bars)


def _build_metric_tables(results: dict[str, Any]) -> Iterator[ReportElement]:
    counts = ", ".join(f"{count:,} {split}" for split, count in results["counts"].items() if count)
    # Results without the key `withheld` were scored against the mean for every metric.
    baseline_title = "Best constant" if "withheld" in results else "Constant predictor"
    primary_basis = summary.get_primary_scores(results)[0]
    for table in summary.list_metric_tables(results):
        rows = [[f"{table.basis} metric", "Model", "95% interval", baseline_title]]
        for name, value in table.scores.items():
            bounds = " to ".join(format_number(end, value) for end in table.intervals.get(name, ()))
            label, constant = elements.format_metric_label(name), table.constant[name]
            rows.append([label, format_number(value), bounds, format_number(constant)])
        yield Table(
            name="metrics" if table.basis == primary_basis else "cross_validated",
            caption=f"Samples: {counts}. Training took {results['seconds']:,.0f} s.",
            rows=rows,
        )
        yield from table.notes


def _build_target_table(by_target: dict[str, dict[str, float]], is_categorical: bool) -> Table:
    rows = [["Label" if is_categorical else "Target", *next(iter(by_target.values()))]]
    for name, scores in by_target.items():
        cells = [str(x) if isinstance(x, int) else format_number(x) for x in scores.values()]
        rows.append([name, *cells])
    caption = "Metrics by target."
    if is_categorical:
        caption = "Metrics of each label that has positive (support) and negative held-out rows."
    return Table(name="targets", caption=caption, rows=rows)


def _build_confusion_table(
    names: Sequence[str], targets: np.ndarray, predictions: np.ndarray
) -> Table:
    counts = compute_confusion_matrix(targets, predictions)
    columns = np.sort(np.argsort(-counts.sum(1), kind="stable")[:MAX_CONFUSION_CLASSES])
    rows = [["True class", *(names[column] for column in columns)]]
    rows += [[names[column], *map(str, counts[column, columns])] for column in columns]
    caption = "Confusion matrix of the held-out rows. Columns are the predicted classes."
    if len(columns) < len(names):
        caption += f" These are the {len(columns)} most frequent of {len(names)} classes."
    diagonal = frozenset((index, index) for index in range(1, len(rows)))
    return Table(name="confusion_matrix", caption=caption, rows=rows, bold_cells=diagonal)


def _describe_coverage(context: _RunContext, targets: np.ndarray, predictions: np.ndarray) -> str:
    """Returns the coverage and the size of the scored rows' prediction intervals or sets."""
    predictor, task = context.predictor, context.run.manifest.task
    prefix = f"The {DEFAULT_COVERAGE:.0%} conformal prediction"
    basis = summary.get_primary_scores(context.results)[0].lower()
    if task.is_categorical:
        sets = predictor.prediction_sets(predictions, DEFAULT_COVERAGE)
        return (
            f"{prefix} sets contain {sets[targets == 1].sum():,} of the {(targets == 1).sum():,}"
            f" true {basis} labels, with a mean size of {format_number(sets.sum(-1).mean())}."
        )
    lower, upper = predictor.intervals(predictions, DEFAULT_COVERAGE)
    is_observed = ~np.isnan(targets)
    coverage = np.mean(((lower <= targets) & (targets <= upper))[is_observed])
    text = f"{prefix} intervals cover {coverage:.0%} of the {basis} values"
    if task.pools_errors or targets.shape[1] == 1:
        text += f", with a mean width of {format_number(np.mean((upper - lower)[is_observed]))}"
    return f"{text}."


def _build_metrics_section(context: _RunContext) -> Iterator[ReportElement]:
    task, names = context.run.manifest.task, context.run.manifest.target_names
    yield from _build_metric_tables(context.results)
    if by_target := context.results.get("targets"):
        yield _build_target_table(by_target, task.is_categorical)
    _, targets, predictions = context.read_scored_rows()
    try:
        yield _describe_coverage(context, targets, predictions)
    except UserError as error:
        yield str(error)
    if not task.is_categorical:
        yield figures.plot_scatter(names, targets, predictions)
    elif task.is_distribution:
        yield _build_confusion_table(names, targets, predictions)


def _build_ensemble_section(results: dict[str, Any]) -> Iterator[ReportElement]:
    yield from summary.describe_submodels(results)
    if columns := {name: results[name] for name in summary.SUBMODEL_NAMES if name in results}:
        columns["ensemble"] = results["test"]
        rows = [["Metric", *map(str.capitalize, columns)]]
        for metric in results["test"]:
            cells = [format_number(scores[metric]) for scores in columns.values()]
            rows.append([elements.format_metric_label(metric), *cells])
        yield Table(name="parts", caption="Test metrics of the ensemble's members.", rows=rows)


def _build_learning_curve_section(results: dict[str, Any]) -> Iterator[ReportElement]:
    yield from summary.describe_learning_curve(results)
    if "doubled" in results.get("learning_curve", {}):
        metric = summary.get_primary_metric(results)
        yield figures.plot_learning_curve(results["learning_curve"], metric)


def _build_labeling_sections(
    context: _RunContext, data: labeling.LabelingContext
) -> Iterator[Section]:
    _, *rows = labeling.build_audit_table(data)
    tiles = [
        context.make_tile(name, f"score {score:.1f}, {split}", *np.split(np.array(cells, float), 2))
        for name, score, split, *cells in rows[:GALLERY_SIZE]
    ]
    caption = "The highest label-error scores; a typical score is 1. The audit command lists all."
    yield Section("Label errors", [context.make_gallery(caption, tiles), *data.probe_messages])
    try:
        indices = labeling.select_rows_to_label(data, GALLERY_SIZE, context.run.path)
    except UserError as error:
        yield Section("Active learning", [str(error)])
        return
    tiles = [context.make_tile(data.validated.dataset.ids[index]) for index in indices]
    caption = "The samples to label next. The suggest command writes a larger batch as a table."
    yield Section("Active learning", [context.make_gallery(caption, tiles)])


def _get_training_augmentation(context: _RunContext) -> AugmentConfig:
    """Returns the run's `augment.*` settings, with those disabled that `views` marks as false."""
    settings = {
        key.removeprefix("augment."): value
        for key, value in context.run.config.items()
        if key.startswith("augment.") and value is not None
    }
    settings |= dict.fromkeys(summary.list_disabled_augmentations(context.results), False)
    return AugmentConfig(**settings)


def _build_examples_section(context: _RunContext) -> Iterator[ReportElement]:
    run, manifest, data = context.run, context.run.manifest, context.labeling_context
    ids, targets, predictions = context.read_scored_rows()
    errors = manifest.task.compute_row_errors(targets, predictions)
    order = np.argsort(errors)
    ranks = np.linspace(0, 0.75 * (len(order) - 1), GALLERY_SIZE // 2).astype(int)
    tiles = []
    for index in dict.fromkeys([*order[ranks], *order[-GALLERY_SIZE // 2 :]]):
        note = f"{manifest.task.primary_metric} {format_number(errors[index])}"
        tiles.append(context.make_tile(ids[index], note, targets[index], predictions[index]))
    caption = "Held-out samples from the lowest error to the upper quartile, then the highest."
    yield context.make_gallery(caption, tiles)
    if data is None or "augment.enabled" not in run.config or run.config["model.backbone"] == "own":
        return
    spec = manifest.input_spec
    if spec.is_spatial and not run.config.get("model.cached"):
        labeled = context.select_inputs(np.flatnonzero(data.splits == "labeled"))
        parts = [labeled.get_part(name) for name in spec.spatial_parts]
        part = max(parts, key=lambda part: part.is_present.sum())
        indices = np.flatnonzero(part.is_present)[:AUGMENTED_SAMPLE_COUNT]
        images = part[indices].decode(run.config["model.image_size"])[np.arange(len(indices))]
        augmentation = _get_training_augmentation(context)
        yield figures.plot_augmented_views(images, augmentation, part.input_spec)
    test_indices = np.flatnonzero(data.splits == "test")
    indices = np.random.default_rng(0).permutation(test_indices)[:SERIATION_SAMPLE_COUNT]
    # Seriation orders samples along one unbounded, continuous target.
    if manifest.task.is_regression and len(indices) > 2 and not data.changes:
        model, inputs = context.predictor.model, data.validated.make_inputs(spec)[indices]
        features = predict_dataset(model, inputs, model.compute_embeddings)
        values = data.validated.dataset.targets[indices, 0]
        yield figures.plot_similarity(features, values, manifest.target_names[0])


def _build_result_sections(run: RunDirectory) -> Iterator[Section]:
    results, data, notes = run.results, None, []
    try:
        data = labeling.create_context_from_run(run)
    except UserError as error:
        notes.append(f"Figures that need the inputs are omitted. {error}")
    context = _RunContext(run=run, results=results, labeling_context=data)
    if data and data.changes:
        message = (
            f"{data.changes.message} This report describes the model and its training-time labels,"
            " and omits what needs the current labels. Train in a new --workdir to report on them."
        )
        log.warning("%s", message)
        yield Section("The data has changed", [message])
    if "reading" in results:
        yield Section("Data summary", [elements.PreformattedText(results["reading"])])
    yield Section("Metrics", list(_build_metrics_section(context)))
    yield Section("Ensemble", list(_build_ensemble_section(results)))
    yield Section("Learning curve", list(_build_learning_curve_section(results)))
    # Otherwise these sections would first have to run the encoder on every image.
    has_probe_features = "learning_curve" in results or not run.manifest.input_spec.is_spatial
    if data and has_probe_features and not data.changes:
        yield from _build_labeling_sections(context, data)
    yield Section("Examples", [*notes, *_build_examples_section(context)])
    if data and not data.changes:
        ids, _, predictions = context.read_scored_rows()
        evidence = heatmaps.build_evidence_elements(context.predictor, data, ids, predictions)
        yield Section("Evidence", list(evidence))


def build_run_sections(run_directory: Path) -> Iterator[Section]:
    """Yields the non-empty sections of the report on a finished or unfinished run."""
    run = RunDirectory(run_directory)
    run.remove_training_state()
    if run.is_finished:
        yield from (section for section in _build_result_sections(run) if section.elements)
    else:
        yield Section("Results", ["The run has not finished."])
    rows = [["Key", "Value"]]
    rows += [[key, json.dumps(value, ensure_ascii=False)] for key, value in run.config.items()]
    table = Table(name="config", caption="The resolved config.", rows=rows, is_collapsed=True)
    yield Section("Config", [table])
    if len(records := read_metrics_log(run_directory)) > 1:
        yield Section("Loss curves", [figures.plot_convergence(records)])
