"""Prunes a classifier's last layer to the first token, the only one that its head reads."""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

# In these operators, each token's output depends on that token alone.
_PER_TOKEN_OPS = ("Add", "Mul", "Div", "Erf", "Tanh", "Relu", "LayerNormalization", "MatMul")


def prune(graph: Any) -> None:
    """If the head takes `hidden[:, 0]`, drops the other tokens right after the last attention."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    readers = defaultdict(set)
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        for name in node.input:
            readers[name].add(index)

    def takes_first_token(node: Any) -> bool:
        along_tokens = node.op_type == "Gather" and [a.i for a in node.attribute] == [1]
        index = constants.get(node.input[1]) if along_tokens else None
        return index is not None and numpy_helper.to_array(index).tolist() == 0

    heads = {index for index, node in enumerate(graph.node) if takes_first_token(node)}
    tail: set[int] = set()
    for index, node in reversed(list(enumerate(graph.node))):
        is_per_token = node.op_type in _PER_TOKEN_OPS and (
            node.op_type != "MatMul" or node.input[1] in constants
        )
        if is_per_token and readers[node.output[0]] and readers[node.output[0]] <= heads | tail:
            tail.add(index)

    if not tail:
        return
    needs_no_slice = {*constants, *(graph.node[index].output[0] for index in tail)}
    zero, one = "first_token.zero", "first_token.one"
    graph.initializer.append(numpy_helper.from_array(np.array([0]), zero))
    graph.initializer.append(numpy_helper.from_array(np.array([1]), one))
    for index in sorted(tail, reverse=True):
        inputs = graph.node[index].input
        unsliced = [(i, name) for i, name in enumerate(inputs) if name not in needs_no_slice]
        for position, name in unsliced:
            inputs[position] = f"{name}.first.{index}.{position}"
            slicer = helper.make_node("Slice", [name, zero, one, one], [inputs[position]])
            graph.node.insert(index, slicer)
