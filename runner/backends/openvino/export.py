"""Converts an encoder to OpenVINO's format, and calibrates it. Runs in a process of its own."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch

from runner.backends.harness import Harness
from runner.backends.openvino import first_token, graph
from runner.backends.openvino.library import Request, import_nncf, ov
from runner.backends.tracing import Tracing
from runner.errors import UnsupportedError, one_line

_MASKED = -1e9  # it stays finite in bf16, as FP32's lowest value does not
_sdpa = torch.nn.functional.scaled_dot_product_attention


def export(source: Harness, folder: Path, bf16: bool, reduce_range: bool, **given: Any) -> None:
    """With `reduce_range`, int8 weights use only 7 bits."""
    tracing = Tracing(source, **given)
    source.channel.stage("converting to OpenVINO")
    try:
        model = _convert(tracing)
        # The file is what runs later, and it can differ from the graph in memory.
        graph.save(model, folder, bf16=False)
        request = Request(folder / graph.FILE)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"OpenVINO cannot convert this model. Try optimization=onnx. ({one_line(error, 200)})"
        ) from error
    tracing.check(request, "OpenVINO's graph", "onnx")
    del request
    if given["calibrates"]:
        source.channel.stage("quantizing to int8")
        nncf = import_nncf()
        # For a transformer, it smooths the activations first, and leaves the attention in floats.
        is_cnn = "pixel_values" in tracing.inputs and not source.checkpoint.has_attention
        kind = None if is_cnn else nncf.ModelType.TRANSFORMER
        fix = nncf.OverflowFix.ENABLE if reduce_range else nncf.OverflowFix.DISABLE
        model = nncf.quantize(
            model,
            nncf.Dataset(tracing.samples),
            subset_size=len(tracing.samples),
            model_type=kind,
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
        )
    if bf16 or given["calibrates"]:
        graph.save(model, folder, bf16)


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
    """Padding that lies past a window attends to nothing, which is NaN in OpenVINO's kernel."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, _MASKED)
    return _sdpa(query, key, value, attn_mask, **options)


def _convert(tracing: Tracing) -> Any:
    shapes = [
        ov.PartialShape([-1, *tensor.shape[1:]] if name == "pixel_values" else [-1, -1])
        for name, tensor in tracing.inputs.items()
    ]
    example = tuple(tracing.inputs.values())
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention):
        model = ov.convert_model(tracing.module, example_input=example, input=shapes)
    for port, name in zip(model.inputs, tracing.inputs, strict=True):
        port.get_tensor().set_names({name})
    if tracing.output_rank == 2:
        first_token.prune(model)
    return model
