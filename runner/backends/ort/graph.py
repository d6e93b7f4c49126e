"""Inspects the weights and operators that an ONNX file really holds."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from runner.errors import JobError, one_line
from runner.job import DTYPE_NAMES

_FORMATS = {dtype: name for name, dtype in DTYPE_NAMES.items()}
_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention", "QAttention")
# How many inputs after the weights are scales and zero points, which are no parameters.
_SCALE_INPUTS = {"MatMulNBits": 2, "MatMulIntegerToFloat": 4}
# Of QMoE's inputs: its two stacks of matrices, and their scales and zero points.
_EXPERT_WEIGHTS, _EXPERT_SCALES = (2, 5), (3, 6, 11, 12)


@dataclass
class Contents:
    format: str
    dtype: str
    bytes_by_dtype: dict[str, int]
    quantized_layers: int
    fused_attention_layers: int
    data_files: set[str]
    parameters: tuple[int, int, int]  # quantized, in all, and in float embeddings
    block_size: int | None


def inspect(paths: Sequence[Path]) -> Contents:
    sizes: Counter[str] = Counter()
    nodes: list[Any] = []
    integer_weights, data_files = set(), set()
    counts: Counter[str] = Counter()
    shapes = {}
    for graph in (graph for path in paths for graph in _graphs(_read(path))):
        nodes += graph.node
        for tensor in graph.initializer:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            bits = 4 if dtype.name in ("int4", "uint4") else 8 * dtype.itemsize
            sizes[dtype.name] += math.prod(tensor.dims) * bits // 8
            shapes[tensor.name], counts[tensor.name] = tensor.dims, math.prod(tensor.dims)
            data_files |= {item.value for item in tensor.external_data if item.key == "location"}
            if len(tensor.dims) > 1 and dtype.name in ("int8", "uint8", "int4", "uint4"):
                integer_weights.add(tensor.name)
    quantized = [
        n for n in nodes if n.op_type != "Gather" and integer_weights.intersection(n.input)
    ]
    matrices = 0
    for node in quantized:
        for name in node.input[2 : 2 + _SCALE_INPUTS.get(node.op_type, 0)]:
            counts[name] = 0
        if node.op_type == "MatMulNBits":  # whose weights are padded and packed
            counts[node.input[1]] = math.prod(a.i for a in node.attribute if a.name in ("K", "N"))
        if node.op_type == "QMoE":
            (bits,) = _attributes([node], "expert_weight_bits")
            for index in _EXPERT_WEIGHTS:
                counts[node.input[index]] *= 8 // bits
                matrices += shapes[node.input[index]][0]
            for index in _EXPERT_SCALES:
                counts[node.input[index]] = 0
        else:
            matrices += 1
    for node in nodes:
        if node.op_type in ("Gather", "GatherElements"):  # such as the order of a matrix's inputs
            counts[node.input[1]] = 0
    tables = {node.input[0] for node in nodes if node.op_type == "Gather"} - integer_weights
    in_integers = sum(counts[name] for name in integer_weights)
    in_tables = sum(counts[name] for name in tables)
    dtype_name = max(_FORMATS, key=lambda name: sizes[name])
    has_4_bits = sizes["int4"] or sizes["uint4"] or any("Bnb4" in n.op_type for n in quantized)
    widths = [*_attributes(quantized, "bits"), *_attributes(quantized, "expert_weight_bits")]
    fewest_bits = 4 if has_4_bits else min(widths, default=8)
    return Contents(
        format=f"int{fewest_bits}" if quantized else _FORMATS[dtype_name],
        dtype=dtype_name,
        bytes_by_dtype=dict(sizes),
        quantized_layers=matrices,
        fused_attention_layers=sum(node.op_type in _ATTENTION for node in nodes),
        data_files=data_files,
        parameters=(in_integers, counts.total(), in_tables),
        block_size=next(_attributes(quantized, "block_size"), None),
    )


def _attributes(nodes: list[Any], name: str) -> Iterator[int]:
    return (attribute.i for node in nodes for attribute in node.attribute if attribute.name == name)


def _read(path: Path) -> Any:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception as error:
        raise JobError(f"{path} is no whole ONNX file. Replace it. ({one_line(error)})") from error


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)
