"""Scores a stored model: on its test set, or on another labeled table."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from rankmatch_jax.data.config import DataConfig
from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.duplicates import label_connected_components
from rankmatch_jax.data.readers import features, named_inputs, raw_inputs
from rankmatch_jax.data.readers.matrices import SUFFIXES
from rankmatch_jax.data.tables import dataset_builder, schema_inference
from rankmatch_jax.data.tables.file_resolver import FileResolver
from rankmatch_jax.data.tables.table import Table
from rankmatch_jax.data.validation import ValidatedDataset, validate_dataset
from rankmatch_jax.diagnostics.bootstrap import explain_withheld_interval
from rankmatch_jax.experiments import data_loading, results
from rankmatch_jax.inference.predictor import Predictor, load
from rankmatch_jax.models.batching import predict_dataset
from rankmatch_jax.storage.manifest import Manifest
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.errors import UserError, format_names

log = logging.getLogger(__name__)


def _find_target_columns(table: Table, manifest: Manifest) -> tuple[str, ...]:
    """Returns the model's target names or the training table's target columns, if present."""
    names, schema = manifest.target_names, manifest.table_schema
    candidates = [(names, names)]
    if schema:
        # In a long table, the target names are the values of a pivot column.
        candidates += [(schema.targets, schema.targets), (schema.pivot_columns, names)]
    for required, targets in candidates:
        if required and all(map(table.find_column, required)):
            return tuple(targets)
    return ()


def _read_labeled_table(predictor: Predictor, source: Any, data_directory: str | None) -> Dataset:
    """Reads a file or data frame with the model's inputs and targets, in any table layout."""
    manifest = predictor.run.manifest
    names, schema = manifest.target_names, manifest.table_schema
    task_name: Any = manifest.task.name
    if not raw_inputs.is_data_frame(source) and Path(source).suffix.lower() in SUFFIXES:
        return features.read_features(DataConfig(file=str(source), targets=names, task=task_name))
    table = raw_inputs.convert_to_table(source, [f.name for f in manifest.features], schema)
    inputs = predictor.read_inputs(source, data_directory)
    class_names = () if manifest.task.is_regression else names
    missing_tokens = schema.missing if schema else ()
    table = table.add_missing_tokens(missing_tokens, class_names)
    columns, has_files = _find_target_columns(table, manifest), manifest.input_spec.is_spatial
    if not columns and not (class_names and has_files):
        raise UserError(f"{table.name} lacks the model's target columns: {format_names(names)}.")
    image_column = "none"
    if has_files:
        directories = predictor.list_search_directories(source, data_directory)
        spec = manifest.input_spec
        image_column = ",".join(
            named_inputs.locate_file_columns(table, spec, schema, directories)[0]
        )
    group_column, are_raters = "", False
    if schema:
        group_column = schema.column_by_role.get("group", "")
        has_rater_form = schema.form in ("choices", "ratings")
        are_raters = has_rater_form and columns == schema.targets and len(columns) > 1
    config = DataConfig(
        task=task_name,
        image_column=image_column,
        feature_columns=tuple(
            f.name for f in manifest.features if has_files and not table[f.name].is_empty
        ),
        labels=class_names,
        missing=missing_tokens or ("nan",),
        group_column=group_column if group_column and table.find_column(group_column) else "none",
        split_column="none",
        raters=columns if are_raters else (),
        targets=() if are_raters else columns,
    )
    resolver = FileResolver(table.directory)
    inferred = schema_inference.infer_table_schema(table, config, resolver)
    inferred = dataclasses.replace(inferred, features=manifest.features)
    return dataset_builder.build_dataset(table, inferred, resolver, inputs)


def _score_rows(
    predictor: Predictor, validated: ValidatedDataset, group_ids: np.ndarray, indices: np.ndarray
) -> dict[str, float]:
    """Returns the metrics on the rows at `indices`, and logs their confidence intervals."""
    run = predictor.run
    inputs = validated.make_inputs(run.manifest.input_spec)[indices]
    predictions = predict_dataset(predictor.model, inputs)
    evaluation_set = results.make_evaluation_set(validated, group_ids, indices, run.manifest)
    dispersion = results.get_dispersion(run.results) if run.is_finished else None
    intervals = evaluation_set.compute_confidence_intervals(predictions, dispersion=dispersion)
    text = "; ".join(f"{name} {low:.4g} to {high:.4g}" for name, (low, high) in intervals.items())
    reason = explain_withheld_interval(evaluation_set.group_ids) or "No metric varies."
    log.info("95%% intervals over %d rows: %s", len(indices), text or f"none. {reason}")
    return evaluation_set.score(predictions)


def _score_table(predictor: Predictor, source: Any, data_directory: str | None) -> dict[str, float]:
    """Scores the labeled rows of `source` that are not training rows, or all if none is new."""
    dataset = _read_labeled_table(predictor, source, data_directory)
    labeled = dataset.select_rows(np.flatnonzero(dataset.has_label))
    validated = validate_dataset(labeled, min_label_count=1)
    dataset = validated.dataset
    is_training = predictor.run.find_labeled_inputs(dataset.ids, validated.list_content_digests())
    if is_training.any():
        log.warning(
            "The model was trained on %d of the %d rows, %s: %s.",
            is_training.sum(),
            len(is_training),
            "so the metrics are optimistic" if is_training.all() else "which are skipped",
            format_names(np.array(dataset.ids)[is_training], 50),
        )
    group_ids = label_connected_components(validated.duplicate_ids, dataset.groups)
    indices = np.flatnonzero(~is_training | is_training.all())
    return _score_rows(predictor, validated, group_ids, indices)


def score_run(
    workdir: str | os.PathLike[str],
    settings: dict[str, Any] | None = None,
    *,
    data: Dataset | None = None,
    backbone: nn.Module | None = None,
    step: int | None = None,
    table: Any = None,
) -> dict[str, float]:
    """Computes the test metrics of a stored run.

    Args:
      workdir: The run directory.
      settings: The new paths of data that has moved, such as `{"data.dir": "raf_ml"}`.
      data: The data set that was passed to `train`, if any.
      backbone: The module that was passed to `train`, if any.
      step: The step of a retained checkpoint. The default is the latest.
      table: A labeled table or data frame to score in place of the test set.

    Returns:
      The metrics by name. For a run without a test set, these are its cross-validated metrics.
    """
    predictor = load(workdir, backbone, step)
    run = predictor.run
    run.remove_training_state()
    if table is not None:
        scores = _score_table(predictor, table, (settings or {}).get("data.dir"))
    elif any(row.split == "test" for row in run.rows):
        validated, splits = data_loading.reload_dataset(run, settings, data)
        scores = _score_rows(predictor, validated, splits.group_ids, splits.get_indices("test"))
    elif run.is_finished and step is None:
        log.info("This run has no test set; these are its cross-validated metrics.")
        return run.results["cross_validated"]
    else:
        raise UserError(f"The run in {run.path} has no test set. Pass a labeled table as --input.")
    cache.evict_lru_entries()
    return scores
