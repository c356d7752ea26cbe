"""Exports a model as one ONNX graph, by tracing its prediction function."""

import contextlib
import dataclasses
import functools
import importlib.resources
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from rankmatch_jax.data.decoding.input_spec import InputSpec, Size, get_height_and_width
from rankmatch_jax.data.samples import Inputs
from rankmatch_jax.inference import output_files
from rankmatch_jax.inference.predictor import Predictor
from rankmatch_jax.models.base import Featurizer, Model
from rankmatch_jax.models.featurizers import VectorScaler, resize_images
from rankmatch_jax.models.student import StudentModel
from rankmatch_jax.networks.cpu_kernels import cpu_ops
from rankmatch_jax.utils import files
from rankmatch_jax.utils.errors import UserError

OPSET = 21
OUTPUT_NAME = "predictions"
GRAPH_FILE, WEIGHTS_FILE = "model.onnx", "model.onnx.data"
# Protobuf cannot serialize 2 GiB. The margin is for the graph's nodes.
MAX_EMBEDDED_BYTES = 2**31 - 2**26
_SPATIAL_BATCH_SIZE, _VECTOR_BATCH_SIZE = 4, 256


def _get_preprocessing_sources() -> dict[str, str]:
    """Returns the decoding modules as a standalone package: source text by file name."""
    package = importlib.resources.files("rankmatch_jax.data.decoding")
    imports = re.compile(r"^from rankmatch_jax\.data\.decoding\.?", re.MULTILINE)
    sources = {
        file.name: imports.sub("from .", file.read_text("utf-8"))
        for file in package.iterdir()
        if file.name.endswith(".py")
    }
    sources["__init__.py"] = sources.pop("preprocessing.py")
    return sources


class GraphInput(NamedTuple):
    """An input of the graph.

    Attributes:
      name: Its name in the graph.
      part: The name of the sample's input that it holds; empty if a sample has one.
      size: The size at which that is decoded; 0 for vectors.
      example: A random batch, on the scale of the training inputs.
    """

    name: str
    part: str
    size: Size
    example: np.ndarray


class ExportSummary(NamedTuple):
    """The result of an export.

    Attributes:
      byte_count: The size of the graph with its weights.
      quantization: The entry of that name in `model.json`; None for a float32 graph.
      smaller_options: The ways to get a smaller graph, as phrases.
    """

    byte_count: int
    quantization: dict[str, Any] | None
    smaller_options: list[str]


def _make_example(spec: InputSpec, size: Size, featurizer: Featurizer, name: str) -> np.ndarray:
    """Returns a random batch of the input `name`. A named image is absent from the last row."""
    rng, shape = np.random.default_rng(list(name.encode()) or 0), (2, *spec.get_shape(size))
    if spec.is_spatial:
        pixels = rng.uniform(0, 255, shape).astype(np.uint8)
        pixels[-1] *= not name
        return pixels
    example, scaler = rng.random(shape), getattr(featurizer, "featurizer", featurizer)
    if isinstance(scaler, VectorScaler):
        example = example * scaler.scale + scaler.imputed_value
    return example.astype(np.float32)


def _list_graph_inputs(model: Model, input_spec: InputSpec) -> list[GraphInput]:
    """Returns an input for each part that `model` reads, or one for each size of a volume.

    The graph resizes an image from the largest size that a featurizer reads to the others.
    """
    graph_inputs = []
    for part, spec in input_spec.parts.items():
        featurizers = [f for f in model.featurizers if f.input_name == part]
        sizes = sorted({f.decode_size for f in featurizers}, key=_count_pixels, reverse=True)
        sizes = [size for size in sizes if size or not spec.is_spatial]
        for index, size in enumerate(sizes if spec.is_volume else sizes[:1]):
            name = (part or "inputs") + (f"_{size}" if index else "")
            name += "_" * (name == OUTPUT_NAME)
            example = _make_example(spec, size, featurizers[0], part)
            graph_inputs.append(GraphInput(name=name, part=part, size=size, example=example))
    return graph_inputs


def _count_pixels(size: Size) -> int:
    return math.prod(get_height_and_width(size))


def iterate_input_batches(
    graph_inputs: Sequence[GraphInput], inputs: Inputs
) -> Iterator[dict[str, np.ndarray]]:
    """Yields batches of validated `inputs`, by the names of `graph_inputs`."""
    batch_size = _SPATIAL_BATCH_SIZE if inputs.input_spec.is_spatial else _VECTOR_BATCH_SIZE
    parts = [inputs.get_part(graph_input.part) for graph_input in graph_inputs]
    arrays = [
        part.decode(graph_input.size) if graph_input.size else np.asarray(part.values, np.float32)
        for part, graph_input in zip(parts, graph_inputs, strict=True)
    ]
    for start in range(0, len(inputs), batch_size):
        indices = np.arange(start, min(start + batch_size, len(inputs)))
        yield {x.name: array[indices] for x, array in zip(graph_inputs, arrays, strict=True)}


def _write_graph(model: Model, graph_inputs: Sequence[GraphInput], directory: Path) -> None:
    """Writes the graph to `directory`, and checks its predictions for the inputs' examples."""
    try:
        import jax2onnx
        import onnx_ir
        import onnxruntime

        from rankmatch_jax.inference import onnx_rewrites
    except ImportError as error:
        raise UserError(
            "Export needs the extra `export`: in the checkout, pip install '.[export]'."
        ) from error

    def predict(*arrays: jax.Array) -> jax.Array:
        def get_features(featurizer: Featurizer) -> jax.Array:
            by_size = {
                graph_input.size: x.astype(np.float32)
                for graph_input, x in zip(graph_inputs, arrays, strict=True)
                if graph_input.part == featurizer.input_name
            }
            x = by_size.get(featurizer.decode_size, next(iter(by_size.values())))
            is_present = x.max(tuple(range(1, x.ndim))) > 0  # An absent image is all zeros.
            if x.ndim == 4 and featurizer.decode_size:
                x = resize_images(x, featurizer.decode_size)
            return featurizer.apply(x, is_present)

        return model(functools.cache(get_features))

    examples = {graph_input.name: graph_input.example for graph_input in graph_inputs}
    batches: Any = [
        jax.ShapeDtypeStruct(("batch", *x.shape[1:]), x.dtype) for x in examples.values()
    ]
    with cpu_ops.use_standard_ops(), jax.default_matmul_precision("highest"):
        (expected,) = jaxpr_as_fun(jax.make_jaxpr(predict)(*examples.values()))(*examples.values())
    with cpu_ops.use_standard_ops():
        exported = jax2onnx.to_onnx(
            predict,
            batches,
            opset=OPSET,
            input_names=list(examples),
            output_names=[OUTPUT_NAME],
            return_mode="ir",
            normalization_mode="prefer_native",
        )
    onnx_rewrites.simplify_graph(exported)
    # The shapes of intermediate values are stale after jax2onnx has moved transposes.
    for node in exported.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None
    weight_bytes = sum(value.const_value.nbytes for value in exported.graph.initializers.values())
    external_data = WEIGHTS_FILE if weight_bytes > MAX_EMBEDDED_BYTES else None
    onnx_ir.save(exported, directory / GRAPH_FILE, external_data=external_data)
    session = onnxruntime.InferenceSession(directory / GRAPH_FILE)
    (actual,) = session.run(None, examples)
    if not np.allclose(actual, expected, rtol=1e-3, atol=1e-3 * np.abs(expected).max()):
        raise UserError(
            "The ONNX graph was not written: its predictions differ from the model's by up to"
            f" {np.abs(actual - expected).max():.3g}, expected a relative error below 0.001."
        )


@contextlib.contextmanager
def _create_staging_directory(output_directory: Path) -> Iterator[Path]:
    """Yields a temporary subdirectory, and afterwards removes new directories that are empty."""
    new_directories = [p for p in (output_directory, *output_directory.parents) if not p.exists()]
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(".partial", prefix=".", dir=output_directory) as staging:
            yield Path(staging)
    finally:
        for directory in new_directories:
            with contextlib.suppress(OSError):
                directory.rmdir()


def export_model(
    predictor: Predictor,
    output_directory: Path,
    overwrite: bool = False,
    quantize_graph: Callable[[Path, Sequence[GraphInput]], dict[str, Any]] | None = None,
) -> ExportSummary:
    """Writes a model for ONNX Runtime.

    The files are `model.onnx`, `model.json` with its inputs and outputs, `model.onnx.data` for
    weights of about 2 GiB or more, and the package `preprocessing` for images and volumes.

    Args:
      predictor: The model.
      output_directory: Where to write the files. It must not be a run directory.
      overwrite: Whether to replace files that are not unedited outputs of a command.
      quantize_graph: Replaces the staged float32 graph at a path, and returns its metadata.
    """
    if output_directory.is_file() or (output_directory / "config.json").exists():
        raise UserError(
            f"--output={output_directory} is a file or a run, expected a directory for the export."
        )
    manifest, metadata_path = predictor.run.manifest, output_directory / "model.json"
    weights_path = output_directory / WEIGHTS_FILE
    sources = _get_preprocessing_sources() if manifest.input_spec.is_spatial else {}
    modules = {output_directory / "preprocessing" / name: text for name, text in sources.items()}
    for path in (output_directory / GRAPH_FILE, weights_path, metadata_path, *modules):
        output_files.check_output_path(path, overwrite)
    graph_inputs = _list_graph_inputs(predictor.model, manifest.input_spec)
    with (
        files.wrap_write_errors(output_directory),
        _create_staging_directory(output_directory) as staging,
    ):
        _write_graph(predictor.model, graph_inputs, staging)
        report = quantize_graph(staging / GRAPH_FILE, graph_inputs) if quantize_graph else None
        weights_path.unlink(missing_ok=True)
        staged_paths = list(staging.iterdir())
        graph_paths = [path.replace(output_directory / path.name) for path in staged_paths]
    for path, text in modules.items():
        files.write_text(path, text)
    spec = dataclasses.asdict(manifest.input_spec)
    descriptions = [
        {"name": name, "shape": ["batch", *example.shape[1:]], "type": example.dtype.name}
        for name, _, _, example in graph_inputs
    ]
    metadata = {
        "task": manifest.task.name,
        "target_names": manifest.target_names,
        "image_size": graph_inputs[0].size or None,
        "feature_names": manifest.feature_names,
        "feature_columns": [feature._asdict() for feature in manifest.features],
        "input": descriptions[0],
        "inputs": [
            description | {"part": graph_input.part, "size": graph_input.size or None}
            for description, graph_input in zip(descriptions, graph_inputs, strict=True)
        ],
        "windows": {"integers": spec.get("integer_window"), "floats": spec.get("float_window")},
        "input_spec": spec,
        "quantization": report,
    }
    files.write_json(metadata_path, metadata)
    for path in (*graph_paths, metadata_path, *modules):
        output_files.record_output(path)
    return ExportSummary(
        byte_count=sum(path.stat().st_size for path in graph_paths),
        quantization=report,
        smaller_options=_list_smaller_options(predictor, is_quantized=report is not None),
    )


def _list_smaller_options(predictor: Predictor, is_quantized: bool) -> list[str]:
    """Returns the ways to get a smaller graph than that of `predictor`, as phrases."""
    options, config = [], predictor.run.config
    if predictor.run.manifest.input_spec.is_spatial and not is_quantized:
        options.append("--quantize stores the backbone in 8 bits")
    if "student" in predictor.model.get_submodels():
        options.append("--student_only omits the teacher")
    is_student = predictor.submodel_name == "student" or isinstance(predictor.model, StudentModel)
    if is_student or not predictor.run.manifest.input_spec.is_spatial:
        return options
    if "train.steps" not in config or config.get("model.teacher", "none") != "none":
        options.append("a run with recipe=compact stores only a small network")
        key = "model.teacher" if "model.teacher" in config else "model.backbone"
        if not str(config.get(key)).startswith(("dinov2_small", "resnet")):
            options.append(f"a run with {key}=dinov2_small has a smaller encoder")
    return options
