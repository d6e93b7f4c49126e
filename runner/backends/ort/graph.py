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
    for graph in (graph for path in paths for graph in _graphs(_read(path))):
        nodes += graph.node
        for tensor in graph.initializer:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            sizes[dtype.name] += math.prod(tensor.dims) * dtype.itemsize
            counts[tensor.name] = math.prod(tensor.dims)
            data_files |= {item.value for item in tensor.external_data if item.key == "location"}
            if len(tensor.dims) > 1 and dtype.name in ("int8", "uint8", "int4", "uint4"):
                integer_weights.add(tensor.name)
    quantized = [
        n for n in nodes if n.op_type != "Gather" and integer_weights.intersection(n.input)
    ]
    for node in (node for node in quantized if node.op_type == "MatMulNBits"):
        # Its weights are padded and packed, and its scales and zero points are no parameters.
        counts.subtract({name: counts[name] for name in node.input[2:4]})
        counts[node.input[1]] = math.prod(a.i for a in node.attribute if a.name in ("K", "N"))
    for node in (node for node in quantized if node.op_type == "MatMulIntegerToFloat"):
        counts.subtract({name: counts[name] for name in node.input[2:6]})  # likewise
    tables = {node.input[0] for node in nodes if node.op_type == "Gather"} - integer_weights
    parameters = [sum(counts[name] for name in names) for names in (integer_weights, tables)]
    dtype_name = max(_FORMATS, key=lambda name: sizes[name])
    bits = [a.i for node in quantized for a in node.attribute if a.name == "bits"]
    bits += [4 for node in quantized if "Bnb4" in node.op_type or sizes["int4"] or sizes["uint4"]]
    return Contents(
        format=f"int{min(bits, default=8)}" if quantized else _FORMATS[dtype_name],
        dtype=dtype_name,
        bytes_by_dtype=dict(sizes),
        quantized_layers=len(quantized),
        fused_attention_layers=sum(node.op_type in _ATTENTION for node in nodes),
        data_files=data_files,
        parameters=(parameters[0], counts.total(), parameters[1]),
        block_size=next(
            (a.i for n in quantized for a in n.attribute if a.name == "block_size"), None
        ),
    )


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
