"""Rewrites a traced ONNX graph's matrix products for the recipe `smooth`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from runner.tasks.forward import Arrays


def quantize(path: Path, max_level: int, samples: list[Arrays]) -> Any:
    """Returns the model in int8 arithmetic, with a scale for each token and each weight column."""
    model = onnx.load(path)
    graph, stored = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    readers = defaultdict(list)  # an activation's name, and the matrix products that read it
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in stored:
            readers[node.input[0]].append(node)

    def constant(name: str, value: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    step, zero = constant("int8.step", np.float32(1 / 127)), constant("int8.zero", np.uint8(128))
    replaced: dict[str, list[Any]] = {}
    for x, largest in _largest_by_channel(path, list(readers), samples).items():
        weights = [numpy_helper.to_array(stored[node.input[1]]) for node in readers[x]]
        largest_weights = np.max([np.abs(weight).max(1) for weight in weights], axis=0)
        factor = np.sqrt(_floored(largest) / _floored(largest_weights))
        quantize_input = [
            helper.make_node("Mul", [x, constant(f"{x}.smoothing", 1 / factor)], [f"{x}.smooth"]),
            helper.make_node("Abs", [f"{x}.smooth"], [f"{x}.size"]),
            helper.make_node("ReduceMax", [f"{x}.size"], [f"{x}.scale"], axes=[-1]),
            helper.make_node("Div", [f"{x}.smooth", f"{x}.scale"], [f"{x}.unit"]),
            helper.make_node("QuantizeLinear", [f"{x}.unit", step, zero], [f"{x}.int8"]),
        ]
        for node, weight in zip(readers[x], weights, strict=True):
            y, smoothed = node.output[0], weight * factor[:, None]
            scales = np.maximum(np.abs(smoothed).max(0), 1e-12) / max_level
            packed = constant(f"{y}.weight", np.round(smoothed / scales).astype(np.int8))
            inputs = [f"{x}.int8", packed, step, constant(f"{y}.scales", scales), zero]
            replaced[y] = [
                *quantize_input,
                helper.make_node(
                    "MatMulIntegerToFloat", inputs, [f"{y}.raw"], domain="com.microsoft"
                ),
                helper.make_node("Mul", [f"{y}.raw", f"{x}.scale"], [y]),
            ]
            quantize_input = []

    nodes = [new for node in graph.node for new in replaced.get(node.output[0], [node])]
    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    return model


def _floored(sizes: np.ndarray) -> np.ndarray:
    """Raises small ranges to the median, since a channel may be larger on other texts."""
    return np.maximum(sizes, max(np.median(sizes), 1e-6)).astype(np.float32)


def _largest_by_channel(path: Path, names: list[str], samples: list[Arrays]) -> dict[str, Any]:
    probe, copy = onnx.load(path, load_external_data=False), path.with_name("probe.onnx")
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    onnx.save(probe, copy)
    session = onnxruntime.InferenceSession(copy, providers=["CPUExecutionProvider"])
    largest: dict[str, Any] = dict.fromkeys(names, 0)
    for sample in samples:
        values = session.run(names, {i.name: sample[i.name] for i in session.get_inputs()})
        for name, value in zip(names, values, strict=False):
            by_channel = np.abs(value).reshape(-1, value.shape[-1]).max(0)
            largest[name] = np.maximum(largest[name], by_channel)
    return largest
