"""Converts image and volume files to the input of an exported `model.onnx`.

An export holds a copy of this module and of those that it imports, as the package `preprocessing`.
It needs NumPy and Pillow, and by format: tifffile and imagecodecs (TIFF, 16-bit color), pydicom and
imagecodecs (DICOM), pi-heif (HEIC), nibabel and SciPy (volumes).
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rankmatch_jax.data.decoding.input_spec import InputSpec
from rankmatch_jax.data.decoding.names import normalize_name


def load_batch(paths: Iterable[str | os.PathLike], model_json: str | os.PathLike) -> np.ndarray:
    """Decodes files exactly as training and `predict` do.

    Args:
      paths: image or volume files.
      model_json: the path of the export's `model.json`.

    Returns:
      uint8 `[files, height, width, 3]` for images, or `[files, x, y, z, 1]` for volumes.
    """
    batches = load_inputs([{"": path} for path in paths], model_json)
    if list(batches) != ["inputs"]:
        raise ValueError(f"The graph has the inputs {list(batches)}. Call load_inputs instead.")
    return batches["inputs"]


def _is_blank(value: Any) -> bool:
    return value is None or str(value).strip().lower() in ("", "nan", "<na>")


def _encode_feature(value: Any, categories: Sequence[str]) -> list[float]:
    """Returns a number, or a one-hot encoding. A blank or an unseen category gives NaN."""
    if not categories:
        return [np.nan if _is_blank(value) else float(value)]
    is_whole = isinstance(value, float) and value.is_integer()
    category = normalize_name(str(int(value) if is_whole else value))
    if value is None or category not in categories:
        return [np.nan] * len(categories)
    return [float(category == other) for other in categories]


def _decode_file(path: Any, spec: InputSpec, size: Any, name: str) -> np.ndarray:
    if not name:
        return spec.decode(Path(path), size)
    if _is_blank(path):
        return spec.decode(None, size)
    pixels = np.array(spec.decode(Path(path), size))
    pixels.flat[0] |= not pixels.any()  # The graph takes an image of only zeros as absent.
    return pixels


def load_inputs(
    rows: Sequence[Mapping[str, Any]], model_json: str | os.PathLike
) -> dict[str, np.ndarray]:
    """Builds every input of the graph from samples with named inputs.

    Args:
      rows: for each sample, its files and its metadata, by the names of the training columns.
        A missing file or value is None. The file of a model with one input has the key "".
      model_json: the path of the export's `model.json`.

    Returns:
      A batch by input name, for `InferenceSession.run`.
    """
    metadata = json.loads(Path(model_json).read_bytes())
    parts, columns = InputSpec.from_json(metadata["input_spec"]).parts, metadata["feature_columns"]
    names = [name for name, spec in parts.items() if spec.is_spatial]
    names += [column["name"] for column in columns]
    if any(name not in row for name in names for row in rows):
        raise ValueError(f"Each of the rows for load_inputs must have the keys {names}.")
    batches = {}
    for graph_input in metadata["inputs"]:
        name, size = graph_input["part"], graph_input["size"]
        if parts[name].is_spatial:
            arrays = [_decode_file(row[name], parts[name], size, name) for row in rows]
        else:
            arrays = [
                np.concatenate([_encode_feature(row[c["name"]], c["categories"]) for c in columns])
                for row in rows
            ]
        batches[graph_input["name"]] = np.stack(arrays).astype(graph_input["type"])
    return batches
