"""Exported graphs, run by a Python that can import only ONNX Runtime and NumPy."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

from rankmatch_jax import UserError, from_arrays, get_config, load, train
from rankmatch_jax.experiments.export import export_run
from rankmatch_jax.inference import onnx_export
from rankmatch_jax.inference.onnx_export import export_model
from tests.data.image_files import HEIC_CONTENT, write_dicom
from tests.helpers import ROOT, make_toy_arrays, unpack_tiny_model
from tests.inference.onnx_graphs import list_fused_operators

RUNTIME = """
import sys, numpy, onnxruntime
x, session = numpy.load("x.npy"), onnxruntime.InferenceSession("model.onnx")
outputs = [session.run(None, {"inputs": batch})[0] for batch in (x[:1], x[1:])]
numpy.save("y.npy", numpy.concatenate(outputs))
"""


def assert_export_matches(model, x, output_directory):
    export_model(model, output_directory)
    np.save(output_directory / "x.npy", x)
    for name in ("numpy", "onnxruntime"):
        package_directory = Path(importlib.import_module(name).__file__).parent
        for path in (package_directory, package_directory.with_suffix(".libs")):
            (output_directory / path.name).symlink_to(path)
    subprocess.run([sys.executable, "-S", "-E", "-c", RUNTIME], cwd=output_directory, check=True)
    np.testing.assert_allclose(np.load(output_directory / "y.npy"), model.predict(x), atol=1e-3)
    return json.loads((output_directory / "model.json").read_text())


@pytest.mark.parametrize(
    ("task", "teacher", "student"),
    [("distribution", "siglip", "resnet"), ("regression", "registers", "cnn")],
)
def test_export_of_image_ensemble_and_student_matches_predict(tmp_path, task, teacher, student):
    rng = np.random.default_rng(0)
    size, colors = {"siglip": 18, "registers": 16}[teacher], rng.uniform(0.1, 1, (200, 3))
    x = (rng.integers(0, 50, (200, size, size, 3)) + 200 * colors[:, None, None]).astype(np.uint8)
    settings = {
        "model.teacher": unpack_tiny_model(tmp_path, teacher),
        "model.image_size": 8,
        "model.precision": "float32",
    }
    settings |= {
        "model.backbone": "cnn" if student == "cnn" else unpack_tiny_model(tmp_path, student)
    }
    settings |= {"model.student_share": 0.5, "train.steps": 5, "data.num_labeled": 40}
    data = from_arrays(x, colors if task == "distribution" else colors[:, 0] ** 2, task=task)
    train(get_config("custom", settings), tmp_path / "run", data=data)
    metadata = assert_export_matches(load(tmp_path / "run"), x[:7], tmp_path / "ensemble")
    assert (metadata["image_size"], metadata["target_names"]) == (size, list(data.target_names))
    assert_export_matches(load(tmp_path / "run").student, x[:7], tmp_path / "student")
    if student == "resnet":
        options = {"student_only": True, "quantize": True, "tolerance": 0.1, "data": data}
        assert export_run(tmp_path / "run", tmp_path / "int8", **options).quantization
        operators = list_fused_operators(tmp_path / "int8/model.onnx")
        assert operators >= {"QLinearConv", "QLinearAdd"}
        assert not operators & {"Conv", "FusedConv", "BatchNormalization", "Pad"}
    with pytest.raises(UserError, match="a run"):
        export_model(load(tmp_path / "run"), tmp_path / "run")


@pytest.mark.parametrize(
    "method", ["clss", "ucvme", "gct", "ridge", "knn", "df_ldl", "ldl_lrr", "sldlf"]
)
def test_export_of_vector_model_matches_predict(tmp_path, method):
    x, y = make_toy_arrays(
        "regression" if method in ("clss", "ucvme", "ridge") else "distribution", 80
    )
    x[::7, 4] = np.nan
    settings = {
        "train.steps": 5,
        "model.student_share": 0.5,
        "recipe": "default" if method == "clss" else "paper",
    }
    train(
        get_config("custom", settings, method=method),
        tmp_path / "run",
        data=from_arrays(pd.DataFrame(x, columns=list("abcdef")), y),
    )
    metadata = assert_export_matches(
        load(tmp_path / "run"), x[:9].astype(np.float32), tmp_path / "out"
    )
    assert metadata["feature_names"] == list("abcdef")


def test_export_of_matern_kernel_with_large_weights_is_accurate_in_float32(tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 20))
    data = from_arrays(x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2])
    train(get_config("custom", {"data.pool_size": 0}, recipe="quick"), tmp_path / "run", data=data)
    model = load(tmp_path / "run")
    assert np.abs(model.model.terms[0].weights).max() > 1000
    assert_export_matches(model, x[:50].astype(np.float32), tmp_path / "export")


SNIPPET_RUNNER = """
import json, sys
sys.modules["rankmatch_jax"] = sys.modules["jax"] = None
results = []
for path in sys.argv[2:]:
    namespace = {}
    exec(sys.argv[1].replace("photo.jpg", path), namespace)
    results += namespace["predictions"].tolist()
print(json.dumps(results))
"""


def write_mixed_images(directory):
    """Returns image files of every decoding path, and their exposures."""
    exif = Image.Exif()
    exif[274] = 6
    writers = {
        "16.png": lambda path, x: Image.fromarray((x * 65535).astype("u2")).save(path),
        "10.png": lambda path, x: Image.fromarray((x * 1023).astype("u2")).save(path),
        "float.tif": lambda path, x: tifffile.imwrite(path, x.astype("f4")),
        "window.dcm": lambda path, x: write_dicom(
            path, (x * 80).astype("u2"), WindowCenter=40, WindowWidth=80
        ),
        "alpha.png": lambda path, x: Image.fromarray((np.dstack([x, x]) * 255).astype("u1")).save(
            path
        ),
        "exif.jpg": lambda path, x: Image.fromarray((x * 255).astype("u1")).save(path, exif=exif),
    }
    rng, paths, exposures = np.random.default_rng(0), [], np.linspace(0.4, 1, 24)
    for index, (name, write) in enumerate(4 * list(writers.items())):
        paths.append(directory / f"{index}-{name}")
        write(paths[-1], exposures[index] * rng.uniform(0.5, 1, (40, 48)))
    (directory / "heic.jpg").write_bytes(HEIC_CONTENT)
    return [*paths, directory / "heic.jpg"], np.append(exposures, 0.5)


def test_documented_snippet_on_every_image_format_matches_predict(tmp_path, monkeypatch):
    paths, exposures = write_mixed_images(tmp_path)
    settings = {"model.backbone": unpack_tiny_model(tmp_path), "model.precision": "float32"}
    train(
        get_config("custom", settings, recipe="quick"),
        tmp_path / "run",
        data=from_arrays(paths, exposures),
    )
    model, output_directory = load(tmp_path / "run"), tmp_path / "exported"
    monkeypatch.setattr(onnx_export, "MAX_EMBEDDED_BYTES", 0)
    export_model(model, output_directory)
    assert (output_directory / "model.onnx.data").stat().st_size > 5000

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/advice.md").read_text(), re.S)
    (snippet,) = [block for block in blocks if "load_batch" in block]
    command = [sys.executable, "-c", SNIPPET_RUNNER, snippet, *paths]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout
    expected = model.predict(paths)
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(json.loads(output), expected, atol=1e-3)
