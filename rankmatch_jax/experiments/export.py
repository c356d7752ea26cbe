"""Exports a stored run. Quantization is calibrated and checked on its data, without test rows."""

import dataclasses
import functools
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from rankmatch_jax.data.dataset import Dataset
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.data.splits import hash_to_unit_interval
from rankmatch_jax.data.validation import ValidatedDataset
from rankmatch_jax.diagnostics.error_change import ComparisonSet, ErrorChange
from rankmatch_jax.experiments import data_loading
from rankmatch_jax.inference import onnx_export
from rankmatch_jax.inference.onnx_export import ExportSummary, GraphInput
from rankmatch_jax.inference.predictor import Predictor, load
from rankmatch_jax.models.base import Model
from rankmatch_jax.models.encoder import find_encoder
from rankmatch_jax.models.ensemble import TeacherStudentEnsemble
from rankmatch_jax.models.lora import LoraModel
from rankmatch_jax.models.network import NetworkModel
from rankmatch_jax.models.student import StudentModel
from rankmatch_jax.utils import cache
from rankmatch_jax.utils.errors import UserError, format_names

DEFAULT_TOLERANCE = 0.01
MAX_CALIBRATION_ROWS, MAX_COMPARED_ROWS = 64, 256
_ROW_DESCRIPTIONS = {
    "validation": "validation rows",
    "out_of_fold": "training rows, applied to their cross-validated predictions",
    "training": "training rows",
}

log = logging.getLogger(__name__)


class QuantizationRows(NamedTuple):
    """The disjoint rows that calibrate a quantized graph, and that measure its error.

    Attributes:
      calibration_inputs: Training inputs.
      compared_inputs: The inputs of `comparison_set`.
      comparison_set: Their labels.
      estimate: "validation", "out_of_fold" or "training": the source of the errors.
    """

    calibration_inputs: Inputs
    compared_inputs: Inputs
    comparison_set: ComparisonSet
    estimate: str


def list_backbone_kernels(model: Model) -> list[np.ndarray]:
    """Returns the kernels of the convolutions and dense layers of the backbones that predict."""
    if isinstance(model, TeacherStudentEnsemble):
        members = [model.teacher, model.student if model.student_weight else None]
        return [x for member in members if member for x in list_backbone_kernels(member)]
    if isinstance(model, StudentModel):
        return list_backbone_kernels(model.student)
    if isinstance(model, LoraModel):
        return list_backbone_kernels(model.merged_model)
    arrays: list[tuple[str, Any]] = []
    for encoder in filter(None, map(find_encoder, model.featurizers)):
        arrays += encoder.weights.arrays.items()
    if isinstance(model, NetworkModel):
        for index in range(model.network.network_count):
            variables = model.network.select_member(model.variables, index) | model.frozen_variables
            arrays += [(path, x) for path, x in variables.items() if path.startswith("backbone/")]
    return [x for path, x in arrays if path.endswith("/kernel")]


def _find_out_of_fold_predictions(
    predictor: Predictor, validated: ValidatedDataset, indices: np.ndarray
) -> np.ndarray | None:
    """Returns the model's stored out-of-fold predictions for `indices`, if it has them all."""
    stored = predictor.model.out_of_fold_predictions
    rows = [row for row in predictor.run.rows if row.split == "labeled"]
    if stored is None or len(stored) != len(rows):
        return None
    by_key = {row.input_digest or row.id: x for row, x in zip(rows, stored, strict=True)}
    keys = data_loading.get_input_digests(validated) if rows[0].input_digest else None
    keys = [(keys or validated.dataset.ids)[index] for index in indices]
    predictions = np.array([by_key[key] for key in keys])
    return predictions if np.isfinite(predictions).all() else None


def _get_held_out_error(predictor: Predictor) -> float:
    """Returns the primary metric on the holdout or by cross-validation; 0 if neither is stored."""
    model, run, task = predictor.model, predictor.run, predictor.run.manifest.task
    if isinstance(model, StudentModel) and model.holdout:
        return float(
            np.nanmean(task.compute_row_errors(model.holdout.targets, model.holdout.blend))
        )
    scores = run.results.get("cross_validated", {}) if run.is_finished else {}
    return scores.get(task.primary_metric, 0.0)


def select_quantization_rows(
    predictor: Predictor, settings: dict[str, Any] | None = None, data: Dataset | None = None
) -> QuantizationRows:
    """Reloads a run's data, and draws rows by content hash.

    Calibration takes up to half of the labeled rows only if there are too few unlabeled ones. The
    comparison takes the validation split, or else the remaining labeled rows.

    Args:
      predictor: The model and its run.
      settings: The new paths of data that has moved.
      data: The data set that was passed to `train`, if any.
    """
    run = predictor.run
    try:
        validated, splits = data_loading.reload_dataset(
            run, settings, data, require_test_rows=False
        )
    except (UserError, OSError) as error:
        raise UserError(
            f"--quantize needs the training data of {run.path}: {error}\nIf the data has moved,"
            " pass its paths as --config.data.file=... and --config.data.dir=..."
        ) from error
    dataset = validated.dataset

    def shuffle_split(split: str) -> np.ndarray:
        indices = splits.get_indices(split)
        indices = indices if split == "unlabeled" else indices[dataset.has_label[indices]]
        return indices[np.argsort(hash_to_unit_interval([validated.digests[i] for i in indices]))]

    labeled, unlabeled, validation = map(shuffle_split, ("labeled", "unlabeled", "validation"))
    spare = labeled if len(validation) else labeled[: len(labeled) // 2]
    calibration = np.concatenate([unlabeled, spare])[:MAX_CALIBRATION_ROWS]
    compared = validation if len(validation) else labeled[~np.isin(labeled, calibration)]
    compared = compared[:MAX_COMPARED_ROWS]
    if not len(calibration) or not len(compared):
        raise UserError(
            f"--quantize found {len(labeled)} labeled training rows of {run.path} in the data,"
            " expected at least 2. If the data has moved, pass its paths as --config.data.file=..."
            " and --config.data.dir=..."
        )
    task, estimate, out_of_fold, held_out_error = run.manifest.task, "validation", None, 0.0
    if not len(validation):
        out_of_fold = _find_out_of_fold_predictions(predictor, validated, compared)
        estimate = "training" if out_of_fold is None else "out_of_fold"
    if estimate == "training":
        held_out_error = _get_held_out_error(predictor)
    inputs = validated.make_inputs(run.manifest.input_spec)
    return QuantizationRows(
        calibration_inputs=inputs[calibration],
        compared_inputs=inputs[compared],
        comparison_set=ComparisonSet(
            task=task,
            targets=dataset.targets[compared],
            group_ids=splits.group_ids[compared],
            out_of_fold_predictions=out_of_fold,
            held_out_error=held_out_error,
        ),
        estimate=estimate,
    )


def _describe_change(change: ErrorChange, rows: QuantizationRows) -> str:
    comparison_set = rows.comparison_set
    bounds = "; 95% interval {:+.1%} to {:+.1%}".format(*change.interval) if change.interval else ""
    reference = ""
    if comparison_set.held_out_error > change.original_error:
        reference = f" of the held-out {comparison_set.held_out_error:.4g}"
    return (
        f"changes the {comparison_set.task.primary_metric} from {change.original_error:.4g} to"
        f" {change.approximate_error:.4g} ({change.relative_change:+.1%}{reference}{bounds}),"
        f" measured on {len(rows.compared_inputs)} {_ROW_DESCRIPTIONS[rows.estimate]}"
    )


@dataclasses.dataclass(frozen=True)
class _CheckedQuantization:
    """Quantizes as many layers as keep the relative increase in error within `tolerance`."""

    kernels: Sequence[np.ndarray]
    rows: QuantizationRows
    tolerance: float

    def __call__(self, graph_path: Path, graph_inputs: Sequence[GraphInput]) -> dict[str, Any]:
        from rankmatch_jax.inference import quantization

        rows, directory = self.rows, graph_path.parent / "quantization"
        iterate_batches = functools.partial(onnx_export.iterate_input_batches, graph_inputs)
        directory.mkdir()
        log.info("Calibrating on %d training rows.", len(rows.calibration_inputs))
        quantizer = quantization.GraphQuantizer(
            graph_path, self.kernels, list(iterate_batches(rows.calibration_inputs)), directory
        )
        if not quantizer.layer_count:
            raise UserError("--quantize found no Conv or MatMul node of a backbone in the graph.")
        expected = quantization.run_graph(graph_path, iterate_batches(rows.compared_inputs))
        trials = []
        for layer_names in quantizer.list_layer_selections():
            count = len(layer_names)
            path = directory / str(count) / graph_path.name
            path.parent.mkdir()
            quantizer.write_graph(path, layer_names)
            actual = quantization.run_graph(path, iterate_batches(rows.compared_inputs))
            change = rows.comparison_set.compare_predictions(expected, actual)
            trials.append((change, count, path))
            description = _describe_change(change, rows)
            log.info("Quantizing %d of %d layers %s.", count, quantizer.layer_count, description)
            if change.conservative_change <= self.tolerance:
                break
        change, count, path = min(trials, key=lambda trial: trial[0].conservative_change)
        if change.is_clearly_worse(self.tolerance):
            advice = "Export without --quantize, or raise --tolerance."
            if rows.estimate == "training":
                advice += " A run with data.validation_fraction > 0 gives an unbiased estimate."
            raise UserError(
                f"The quantized graph was not written: it {_describe_change(change, rows)},"
                f" expected an increase within --tolerance={self.tolerance:g}. {advice}"
            )
        if change.conservative_change > self.tolerance:
            log.warning(
                "Keeping the graph with %d quantized layers: these rows show neither that its"
                " increase in error is within --tolerance=%g, nor that it is above.",
                count,
                self.tolerance,
            )
        graph_path.with_name(onnx_export.WEIGHTS_FILE).unlink(missing_ok=True)
        for file in list(path.parent.iterdir()):
            file.replace(graph_path.with_name(file.name))
        shutil.rmtree(directory)
        return {
            "metric": rows.comparison_set.task.primary_metric,
            "float_error": change.original_error,
            "quantized_error": change.approximate_error,
            "relative_change": change.relative_change,
            "interval": change.interval,
            "tolerance": self.tolerance,
            "estimate": rows.estimate,
            "compared_rows": len(rows.compared_inputs),
            "calibration_rows": len(rows.calibration_inputs),
            "quantized_layers": count,
            "backbone_layers": quantizer.layer_count,
        }


def export_run(
    workdir: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    settings: dict[str, Any] | None = None,
    *,
    student_only: bool = False,
    quantize: bool = False,
    tolerance: float = DEFAULT_TOLERANCE,
    overwrite: bool = False,
    data: Dataset | None = None,
    backbone: nn.Module | None = None,
) -> ExportSummary:
    """Writes the model of a stored run for ONNX Runtime.

    Args:
      workdir: The run directory.
      output_directory: Where to write `model.onnx`, `model.json` and the preprocessing code.
      settings: For `quantize`, the new paths of data that has moved, such as `{"data.dir": "x"}`.
      student_only: Whether to export the student without its teacher.
      quantize: Whether the backbones compute in 8-bit integers.
      tolerance: The accepted increase in error from `quantize`, as a fraction of the error.
      overwrite: Whether to replace files that are not unedited outputs of a command.
      data: For `quantize`, the data set that was passed to `train`, if any.
      backbone: The module that was passed to `train`, if any.

    Returns:
      The graph's size, and the measured effect of `quantize`.

    Raises:
      UserError: If the quantized graph is clearly worse. No file is then written or changed.
    """
    if not 0 < tolerance < np.inf:
        raise UserError(f"--tolerance={tolerance}, expected a positive fraction such as 0.01.")
    if settings and not quantize:
        raise UserError(f"{format_names(settings)}: only --quantize reads the training data.")
    predictor = load(workdir, backbone)
    predictor.run.remove_training_state()
    predictor = predictor.student if student_only else predictor
    quantize_graph = None
    if quantize:
        if not (kernels := list_backbone_kernels(predictor.model)):
            raise UserError(
                f"--quantize has nothing to quantize in {workdir}: the model predicts without a"
                " backbone, and probes, solvers and heads stay in float32. Export without it."
            )
        rows = select_quantization_rows(predictor, settings, data)
        quantize_graph = _CheckedQuantization(kernels=kernels, rows=rows, tolerance=tolerance)
    summary = onnx_export.export_model(predictor, Path(output_directory), overwrite, quantize_graph)
    cache.evict_lru_entries()
    return summary
