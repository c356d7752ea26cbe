"""Inspects exported graphs."""

import tempfile

import onnx
import onnxruntime


def list_fused_operators(graph_path):
    """Returns the types of the operators that ONNX Runtime runs, after its fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = f"{directory}/fused.onnx"
        onnxruntime.InferenceSession(graph_path, options)
        return {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}
