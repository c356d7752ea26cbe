"""`export --quantize`: the graph, the rows that it reads, and its check of the error."""

import json
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from rankmatch_jax import UserError, from_arrays, get_config, load, tasks, train
from rankmatch_jax.diagnostics.error_change import ComparisonSet
from rankmatch_jax.experiments.export import export_run, select_quantization_rows
from rankmatch_jax.inference import quantization
from tests.helpers import make_toy_arrays, unpack_tiny_model, write_photo_table
from tests.inference.onnx_graphs import list_fused_operators


def list_integer_kernel_shapes(path):
    tensors = onnx.load(path).graph.initializer
    return [tuple(x.dims) for x in tensors if x.data_type == x.INT8 and len(x.dims) > 1]


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def photo_run(tmp_path_factory):
    """A probe on a ViT, whose data has moved from `data` to `moved`."""
    directory = tmp_path_factory.mktemp("quantization")
    settings = {
        "data.file": write_photo_table(directory / "data", 60),
        "data.pool_size": 0,
        "model.backbone": unpack_tiny_model(directory, "siglip"),
        "model.precision": "float32",
    }
    train(get_config("custom", settings, recipe="quick"), directory / "run")
    (directory / "data").rename(directory / "moved")
    return directory / "run", {"data.file": str(directory / "moved/votes.csv")}


def test_export_command_with_quantize_runs_backbones_on_integers(photo_run, tmp_path):
    run_directory, settings = photo_run
    flags = [f"--workdir={run_directory}", f"--output={tmp_path}/out", "--quantize"]
    main = runpy.run_module("rankmatch_jax.export")["main"]
    with pytest.raises(UserError, match="--config.data.file"):
        main(flags)
    assert not read_files(tmp_path)
    main([*flags, "--tolerance=10", f"--config.data.file={settings['data.file']}"])

    assert {x.name for x in (tmp_path / "out").iterdir()} == {
        "model.onnx",
        "model.json",
        "preprocessing",
    }
    report = json.loads((tmp_path / "out/model.json").read_text())["quantization"]
    assert (report["metric"], report["estimate"]) == ("kl", "out_of_fold")
    shapes = list_integer_kernel_shapes(tmp_path / "out/model.onnx")
    assert len(shapes) == report["quantized_layers"] == report["backbone_layers"]
    assert "MatMulIntegerToFloat" in list_fused_operators(tmp_path / "out/model.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    predictor = load(run_directory)
    inputs = select_quantization_rows(predictor, settings).compared_inputs
    x = inputs.decode(18)[np.arange(len(inputs))]
    (actual,) = session.run(None, {"inputs": x})
    assert np.abs(actual - predictor.predict(x)).mean() < 0.1 * actual.std()
    np.testing.assert_allclose(session.run(None, {"inputs": x[:1]})[0], actual[:1], atol=1e-4)


@pytest.mark.parametrize("validation_fraction", [0, 0.3])
def test_select_quantization_rows_are_disjoint_and_exclude_test_rows(tmp_path, validation_fraction):
    x, y = make_toy_arrays("regression", 80)
    data, settings = from_arrays(x, y), {"data.validation_fraction": validation_fraction}
    train(get_config("custom", settings, method="ridge"), tmp_path, data=data)
    predictor = load(tmp_path)
    rows = select_quantization_rows(predictor, data=data)
    splits = {row.input_digest: row.split for row in predictor.run.rows}
    calibration, compared = set(rows.calibration_inputs.digests), set(rows.compared_inputs.digests)
    assert not calibration & compared
    assert {splits[digest[:16]] for digest in calibration} == {"labeled"}
    expected = "validation" if validation_fraction else "labeled"
    assert {splits[digest[:16]] for digest in compared} == {expected}
    with pytest.raises(UserError, match="nothing to quantize"):
        export_run(tmp_path, tmp_path.parent / "nothing", quantize=True, data=data)


def test_select_quantization_rows_of_reordered_table_aligns_out_of_fold_rows(photo_run):
    run_directory, settings = photo_run
    table = run_directory.parent / "moved/votes.csv"
    header, *lines = table.read_text().splitlines()
    table.with_name("reversed.csv").write_text("\n".join([header, *lines[::-1]]))
    expected, actual = (
        select_quantization_rows(load(run_directory), {"data.file": str(path)}).comparison_set
        for path in (table, table.with_name("reversed.csv"))
    )
    np.testing.assert_array_equal(actual.out_of_fold_predictions, expected.out_of_fold_predictions)
    assert np.abs(actual.out_of_fold_predictions - actual.targets).mean() < 0.05


def test_export_run_with_clearly_worse_graph_keeps_earlier_export(tmp_path, monkeypatch):
    x, y = make_toy_arrays("regression")
    x[::7, 4] = np.nan
    data, settings = from_arrays(x, y), {"train.steps": 100, "model.teacher": "none"}
    train(get_config("custom", settings, method="supervised"), tmp_path / "run", data=data)
    output_directory = tmp_path / "new/exported"
    options = {"quantize": True, "tolerance": 0.5, "data": data}
    report = export_run(tmp_path / "run", output_directory, **options).quantization
    assert report["estimate"] == "training" and report["quantized_error"] != report["float_error"]
    shapes = list_integer_kernel_shapes(output_directory / "model.onnx")
    assert shapes and all(output_count > 1 for _, output_count in shapes)  # Not the head.

    write_graph, expected = quantization.GraphQuantizer.write_graph, read_files(tmp_path / "new")

    def write_corrupt_graph(self, path, layer_names):
        write_graph(self, path, layer_names)
        model = onnx.load(path)
        for x in model.graph.initializer:
            if x.data_type == x.INT8:
                x.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(x), x.name))
        onnx.save(model, path)

    monkeypatch.setattr(quantization.GraphQuantizer, "write_graph", write_corrupt_graph)
    for directory in (output_directory, tmp_path / "new/other/nested"):
        with pytest.raises(UserError, match="not written: it changes the mae.*--tolerance=0.5"):
            export_run(tmp_path / "run", directory, **options)
        assert read_files(tmp_path / "new") == expected


@pytest.mark.parametrize("task", [tasks.REGRESSION, tasks.DISTRIBUTION, tasks.MULTILABEL])
def test_compare_predictions_on_memorized_rows_estimates_held_out_change(task):
    rng = np.random.default_rng(0)
    logits, residuals, noise = rng.normal(size=(3, 250, 3))
    targets = np.asarray(task.link(logits), float)

    def predict(offsets):
        return np.asarray(task.link(logits + offsets), float)

    arguments = {"task": task, "targets": targets, "group_ids": np.arange(250)}
    expected = ComparisonSet(**arguments).compare_predictions(
        predict(residuals), predict(residuals + 0.1 * noise)
    )
    comparison_set = ComparisonSet(**arguments, out_of_fold_predictions=predict(residuals))
    actual = comparison_set.compare_predictions(predict(0), predict(0.1 * noise))
    assert actual.relative_change == pytest.approx(expected.relative_change, abs=1e-4)
    assert actual.interval[0] < actual.relative_change < actual.interval[1]
    assert not actual.is_clearly_worse(0.01)
    assert comparison_set.compare_predictions(predict(0), predict(noise)).is_clearly_worse(0.01)
    assert comparison_set.compare_predictions(targets, np.nan * targets).is_clearly_worse(0.01)
