"""Builds and writes the table of the command `predict`."""

import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.tables.input_columns import RawInputs
from rankmatch_jax.inference import output_files
from rankmatch_jax.inference.predictor import Predictions, Predictor
from rankmatch_jax.utils.errors import MAX_EXAMPLES, DataIssue

CLASS_SEPARATOR = ";"


def _join_class_names(names: Sequence[str], mask: np.ndarray) -> list[str]:
    """Returns the names that each row of a `[rows, classes]` mask selects, as one cell."""
    return [CLASS_SEPARATOR.join(itertools.compress(names, row)) for row in mask]


def build_prediction_table(
    predictor: Predictor, predictions: Predictions, coverage: float | None = None
) -> list[list[Any]]:
    """Returns a header and one row per input: its id, its predictions, and derived columns.

    Args:
      predictor: The model that made the predictions.
      predictions: The result of `predict_readable`.
      coverage: If set, adds intervals or prediction sets, and the out-of-distribution score.

    Returns:
      The rows. A derived column whose name is also a target's gets a trailing underscore.
    """
    task, names, values = predictor.run.manifest.task, predictor.target_names, predictions.values
    derived: dict[str, Sequence[Any]] = {}
    if task.is_categorical:
        derived["prediction"] = _join_class_names(names, task.compute_decisions(values))
    if coverage is not None:
        if task.is_categorical:
            mask = predictor.prediction_sets(values, coverage)
            derived["prediction_set"] = _join_class_names(names, mask)
        else:
            for name, lower, upper in zip(
                names, *(bound.T for bound in predictor.intervals(values, coverage)), strict=True
            ):
                derived |= {f"{name}_low": lower.tolist(), f"{name}_high": upper.tolist()}
        scores = predictions.ood_scores
        derived["unfamiliar"] = [None] * len(values) if scores is None else scores.tolist()
    header = ["id", *names]
    for name in derived:
        while name in header:
            name += "_"
        header.append(name)
    columns = [predictions.ids, *values.T.tolist(), *derived.values()]
    # NaN, the one value that differs from itself, becomes an empty cell.
    return [header, *([x if x == x else None for x in row] for row in zip(*columns, strict=True))]


@dataclasses.dataclass
class PredictionSummary:
    """What `write_predictions` wrote.

    Attributes:
      row_count: The number of readable inputs.
      embedding_dim: The length of an embedding; None if none was written.
      ood_count: The number of out-of-distribution inputs; None if the run has no detector.
      ood_examples: The score and id of the few such inputs with the highest scores.
      issues: The issue of each unreadable input, by row index.
    """

    row_count: int = 0
    embedding_dim: int | None = None
    ood_count: int | None = None
    ood_examples: list[tuple[float, str]] = dataclasses.field(default_factory=list)
    issues: dict[int, DataIssue] = dataclasses.field(default_factory=dict)

    def add_batch(self, batch: Predictions) -> None:
        self.row_count += len(batch.ids)
        if batch.embeddings is not None:
            self.embedding_dim = batch.embeddings.shape[1]
        if batch.ood_scores is not None:
            scored_ids = zip(batch.ood_scores.tolist(), batch.ids, strict=True)
            outliers = [(score, name) for score, name in scored_ids if score > 0.5]
            self.ood_count = (self.ood_count or 0) + len(outliers)
            candidates = self.ood_examples + outliers
            self.ood_examples = heapq.nlargest(MAX_EXAMPLES, candidates, key=lambda pair: pair[0])


def write_predictions(
    predictor: Predictor,
    inputs: RawInputs,
    table_path: Path,
    embedding_path: Path | None = None,
    coverage: float | None = None,
    use_cache: bool = False,
) -> PredictionSummary:
    """Predicts `inputs`, and streams the results to files that appear only when complete.

    Args:
      predictor: The model.
      inputs: The result of `read_inputs`.
      table_path: The file for the rows of `build_prediction_table`.
      embedding_path: If set, an `.npz` file for the embeddings.
      coverage: See `build_prediction_table`.
      use_cache: Whether frozen features are read from and written to the disk cache.

    Returns:
      The summary. If no input is readable, no file is written.
    """
    output_files.check_row_count(table_path, len(inputs.ids) - len(inputs.issues))
    summary = PredictionSummary()
    batches = predictor.iterate_predictions(inputs, summary.issues, bool(embedding_path), use_cache)
    if (first_batch := next(batches, None)) is None:
        return summary
    embedding_writer = embedding_path and output_files.open_embedding_writer(embedding_path)
    with embedding_writer or contextlib.nullcontext() as append_embeddings:

        def iterate_rows() -> Iterator[list[Any]]:
            for batch in itertools.chain([first_batch], batches):
                rows = build_prediction_table(predictor, batch, coverage)
                yield from rows if batch is first_batch else rows[1:]
                summary.add_batch(batch)
                if append_embeddings and batch.embeddings is not None:
                    append_embeddings(batch.ids, batch.embeddings)

        output_files.write_table(table_path, iterate_rows())
    return summary
