"""Rewrites the output of jax2onnx with operators that ONNX Runtime can fuse and quantize."""

import re

import onnx_ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

_PLAIN_GEMM = {"alpha": 1, "beta": 0, "transA": 0, "transB": 0}


def _get_producer(node: onnx_ir.Node | None, op_type: str) -> onnx_ir.Node | None:
    """Returns the node that computes the first input of `node`, if it is an `op_type`."""
    producer = node.inputs[0].producer() if node is not None and node.inputs[0] else None
    return producer if producer is not None and producer.op_type == op_type else None


def _replace_einsum(node: onnx_ir.Node) -> None:
    """Turns the Einsum `...k,kn->...n` into a MatMul, whose constant operand is prepacked."""
    if re.fullmatch(r"(\w*)(\w),\2(\w)->\1\3", node.attributes["equation"].as_string()):
        node.op_type = "MatMul"
        del node.attributes["equation"]


def _replace_gemm(node: onnx_ir.Node) -> None:
    """Turns a Gemm with `beta=0` into a MatMul. The quantizer fails on its unused scalar bias."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if "beta" in attributes and attributes.items() <= _PLAIN_GEMM.items():
        node.op_type = "MatMul"
        node.resize_inputs(2)
        node.attributes.clear()


def _fuse_padding(max_pool: onnx_ir.Node) -> None:
    """Moves the padding of a ResNet's `Relu -> Pad -> Transpose -> MaxPool` into the MaxPool."""
    transpose = _get_producer(max_pool, "Transpose")
    pad = _get_producer(transpose, "Pad")
    if transpose is None or pad is None or _get_producer(pad, "Relu") is None:
        return
    operands = [x.const_value.numpy().tolist() for x in pad.inputs[1:] if x and x.const_value]
    if operands == [[0, 1, 1, 0, 0, 1, 1, 0], 0] and len(transpose.outputs[0].uses()) == 1:
        transpose.replace_input_with(0, pad.inputs[0])
        max_pool.attributes.pop("auto_pad", None)
        max_pool.attributes["pads"] = onnx_ir.AttrInt64s("pads", [1, 1, 1, 1])


def simplify_graph(model: onnx_ir.Model) -> None:
    """Applies the rewrites to `model` in place. They do not change its outputs."""
    for node in model.graph:
        if node.op_type == "Einsum":
            _replace_einsum(node)
        elif node.op_type == "Gemm":
            _replace_gemm(node)
        elif node.op_type == "MaxPool":
            _fuse_padding(node)
    RemoveUnusedNodesPass()(model)
