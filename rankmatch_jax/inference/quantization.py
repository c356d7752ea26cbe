"""Quantizes the backbones of an ONNX graph to 8 bits, with ONNX Runtime's static quantization.

Activations are uint8 with calibrated ranges, so a prediction does not depend on its batch. Weights
are int8 with a scale for each output channel. They use 7 bits (`reduce_range`), because on x86 CPUs
without VNNI the sum of two products saturates at 16 bits.
"""

import collections
import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.quant_utils import add_pre_process_metadata

from rankmatch_jax.utils import cache
from rankmatch_jax.utils.root_logger import preserve_root_logger

Batch = Mapping[str, np.ndarray]

# The fractions of the layers that successive attempts keep in float32.
FLOAT_FRACTIONS = (0, 0.25, 0.5)
_DENSE_OPS = ("MatMul", "Gemm")
# Between convolutions, these operators run on integers too.
_CONNECTING_OPS = ("Add", "MaxPool", "Pad", "Relu")
_SMOOTHING_BATCH_COUNT = 4
_EPSILON = 1e-6


class _ChannelStatistics(NamedTuple):
    """The largest magnitude and the mean square of a layer's inputs, each `[channels]`."""

    maximum: np.ndarray
    mean_square: np.ndarray


class _BatchReader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Batch]) -> None:
        self._iterator = iter(batches)

    def get_next(self) -> Batch | None:
        return next(self._iterator, None)


def run_graph(path: Path, batches: Iterable[Batch]) -> np.ndarray:
    """Returns the predictions of the graph at `path` for all `batches`, `[rows, targets]`."""
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, batch)[0] for batch in batches], dtype=np.float64)


def _hash_kernel(kernel: np.ndarray) -> str:
    return cache.hash_bytes(np.asarray(kernel, np.float32))


def _fold_graph(graph_path: Path, folded_path: Path) -> onnx.ModelProto:
    """Folds constants, BatchNorm and transposes, with only standard operators in the result."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folded_path)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{folded_path.name}.data"
    )
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(graph_path, options, disabled_optimizers=["MatMulAddFusion"])
    model = onnx.load(folded_path)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"
    return model


def _find_dense_nodes(
    graph: onnx.GraphProto, kernels: Collection[np.ndarray]
) -> list[onnx.NodeProto]:
    """Returns the matrix products whose right operand equals one of `kernels`."""
    digests = {_hash_kernel(kernel) for kernel in kernels if kernel.ndim == 2}
    names = {
        tensor.name
        for tensor in graph.initializer
        if len(tensor.dims) == 2 and _hash_kernel(numpy_helper.to_array(tensor)) in digests
    }
    return [node for node in graph.node if node.op_type in _DENSE_OPS and node.input[1] in names]


def _measure_dense_inputs(
    graph_path: Path, nodes: Sequence[onnx.NodeProto], batches: Sequence[Batch]
) -> dict[str, _ChannelStatistics]:
    """Returns the statistics of the left operands of `nodes`, by the name of their kernel."""
    model = onnx.load(graph_path, load_external_data=False)
    names = sorted({node.input[0] for node in nodes})
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    instrumented_path = graph_path.with_name("instrumented.onnx")
    onnx.save(model, instrumented_path)
    session = onnxruntime.InferenceSession(instrumented_path)
    maxima, mean_squares = collections.defaultdict(list), collections.defaultdict(list)
    for batch in batches:
        values = dict(zip(names, session.run(names, batch), strict=True))
        for node in nodes:
            x = values[node.input[0]]
            x = np.abs(x.reshape(-1, x.shape[-1]))
            maxima[node.input[1]].append(x.max(0))
            mean_squares[node.input[1]].append(np.square(x).mean(0))
    return {
        name: _ChannelStatistics(
            maximum=np.max(maxima[name], 0), mean_square=np.mean(mean_squares[name], 0)
        )
        for name in maxima
    }


def _smooth_dense_layers(
    graph: onnx.GraphProto, statistics: Mapping[str, _ChannelStatistics]
) -> dict[str, float]:
    """Moves the scale of outlier input channels into the kernels, which keeps the function.

    `x @ W` becomes `(x / s) @ (s * W)`, where `s = sqrt(max |x| / max |W|)` for each input channel.
    Reference: Xiao et al., "SmoothQuant", ICML 2023.

    Args:
      graph: Is changed in place.
      statistics: The result of `_measure_dense_inputs`.

    Returns:
      By node name, the ratio of the peak to the RMS of `x / s`. Rounding noise grows with it.
    """
    peak_ratios = {}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in statistics]:
        name, kernel = tensor.name, numpy_helper.to_array(tensor)
        maximum, mean_square = statistics[name]
        # A channel that is inactive in these few rows may be active in others.
        maximum = np.maximum(maximum, max(0.1 * maximum.mean(), _EPSILON))
        scale = np.sqrt(maximum / np.maximum(np.abs(kernel).max(1), _EPSILON))
        tensor.CopyFrom(numpy_helper.from_array(kernel * scale[:, None], name))
        graph.initializer.append(numpy_helper.from_array(1 / scale, f"{name}_smoothing"))
        rms = np.sqrt(np.mean(mean_square / scale**2))
        peak_ratios[name] = float(np.max(maximum / scale) / max(rms, _EPSILON))
    nodes, ratios_by_node = [], {}
    for node in map(copy.deepcopy, graph.node):
        if node.op_type in _DENSE_OPS and node.input[1] in statistics:
            operands, name = [node.input[0], f"{node.input[1]}_smoothing"], f"{node.name}_input"
            nodes.append(onnx.helper.make_node("Mul", operands, [name], name))
            node.input[0], ratios_by_node[node.name] = name, peak_ratios[node.input[1]]
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return ratios_by_node


def _find_connecting_nodes(graph: onnx.GraphProto, layer_names: Collection[str]) -> list[str]:
    """Returns the names of the operators between the convolutions among `layer_names`."""
    constants = {"", *(tensor.name for tensor in graph.initializer)}
    convolution_inputs: set[str] = set()
    for node in reversed(graph.node):
        is_connecting = node.op_type in _CONNECTING_OPS and node.output[0] in convolution_inputs
        if is_connecting or (node.op_type == "Conv" and node.name in layer_names):
            convolution_inputs.update(node.input)
    names, integer_values = [], set[str]()
    for node in graph.node:
        is_connecting = node.op_type in _CONNECTING_OPS and node.output[0] in convolution_inputs
        if node.op_type == "Conv" and node.name in layer_names:
            integer_values.update(node.output)
        elif is_connecting and integer_values & (set(node.input) - constants):
            names.append(node.name)
            integer_values.update(node.output)
    return names


class GraphQuantizer:
    """Writes quantized versions of one graph. Heads, probes and links stay in float32."""

    def __init__(
        self,
        graph_path: Path,
        kernels: Collection[np.ndarray],
        batches: Sequence[Batch],
        temporary_directory: Path,
    ) -> None:
        """Prepares a graph for quantization.

        Args:
          graph_path: The float32 graph.
          kernels: The backbones' kernels, which identify their dense layers in the graph.
          batches: The calibration inputs, by the names of the graph's inputs.
          temporary_directory: An empty directory for intermediate graphs.
        """
        self._batches, self._path = batches, temporary_directory / "prepared.onnx"
        source = onnx.load(graph_path, load_external_data=False)
        self._has_external_data = any(tensor.external_data for tensor in source.graph.initializer)
        del source
        folded_path = temporary_directory / "folded.onnx"
        model, peak_ratios = _fold_graph(graph_path, folded_path), {}
        if dense_nodes := _find_dense_nodes(model.graph, kernels):
            sample = batches[:_SMOOTHING_BATCH_COUNT]
            statistics = _measure_dense_inputs(folded_path, dense_nodes, sample)
            peak_ratios = _smooth_dense_layers(model.graph, statistics)
        # Each list starts with its most sensitive layers: the first convolutions, and the dense
        # layers with the largest outliers.
        self._layer_lists = (
            [node.name for node in model.graph.node if node.op_type == "Conv"],
            sorted(peak_ratios, key=lambda name: -peak_ratios[name]),
        )
        add_pre_process_metadata(model)
        onnx.save(model, self._path, save_as_external_data=True, location="prepared.onnx.data")

    @property
    def layer_count(self) -> int:
        """The number of convolutions and dense layers in the graph's backbones."""
        return sum(map(len, self._layer_lists))

    def list_layer_selections(self) -> list[tuple[str, ...]]:
        """Returns the layers to quantize for each distinct attempt, the largest selection first."""
        selections = (
            tuple(name for x in self._layer_lists for name in x[int(fraction * len(x)) :])
            for fraction in FLOAT_FRACTIONS
        )
        return list(dict.fromkeys(selections))

    @preserve_root_logger()
    def write_graph(self, path: Path, layer_names: Collection[str]) -> None:
        """Calibrates the graph, and writes it to `path` with `layer_names` quantized."""
        graph = onnx.load(self._path, load_external_data=False).graph
        quantization.quantize_static(
            self._path,
            path,
            _BatchReader(self._batches),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=["Conv", *_DENSE_OPS, *_CONNECTING_OPS],
            nodes_to_quantize=[*layer_names, *_find_connecting_nodes(graph, layer_names)],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            use_external_data_format=self._has_external_data,
            extra_options={"OpTypesToExcludeOutputQuantization": list(_DENSE_OPS)},
        )
