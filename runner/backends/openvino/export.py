"""Converts an encoder to OpenVINO's format, and calibrates it. Runs in a process of its own."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch

from runner.backends.conversions import unsupported_on_error
from runner.backends.harness import Harness
from runner.backends.openvino import first_token, graph
from runner.backends.openvino.library import Request, ov
from runner.backends.tracing import Tracing

_MASKED = -1e9  # it stays finite in bf16, as FP32's lowest value does not
_sdpa = torch.nn.functional.scaled_dot_product_attention


def export(source: Harness, folder: Path, bf16: bool, **settings: Any) -> None:
    tracing = Tracing(source, **settings)
    source.channel.stage("converting to OpenVINO")
    with unsupported_on_error("OpenVINO cannot convert this model. Try optimization=onnx."):
        model = _convert(tracing)
        # The file is what runs later, and it can differ from the graph in memory.
        graph.save(model, folder, bf16=False)
        request = Request(folder / graph.FILE)
    tracing.check(request, "OpenVINO's graph", "onnx")
    del request
    if scheme := tracing.scheme:
        source.channel.stage(f"quantizing to {scheme.format}")
        model = scheme.convert_openvino(model, tracing.samples, source.checkpoint.is_convolutional)
    if bf16 or scheme:
        graph.save(model, folder, bf16)


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
    """Padding that lies past a window attends to nothing, which is NaN in OpenVINO's kernel."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, _MASKED)
    return _sdpa(query, key, value, attn_mask, **options)


def _convert(tracing: Tracing) -> Any:
    shapes = []
    for name, tensor in tracing.inputs.items():
        varying = tracing.axes.get(name, {})
        sizes = [-1 if axis in varying else size for axis, size in enumerate(tensor.shape)]
        shapes.append(ov.PartialShape(sizes))
    example = tuple(tracing.inputs.values())
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention):
        model = ov.convert_model(tracing.module, example_input=example, input=shapes)
    for port, name in zip(model.inputs, tracing.inputs, strict=True):
        port.get_tensor().set_names({name})
        # A tensor gains the names of nodes that are fused into it. Its node keeps this one.
        port.get_node().set_friendly_name(name)
    if tracing.output_rank == 2:
        first_token.prune(model)
    return model
