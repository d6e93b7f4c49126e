"""Exports an encoder to ONNX, with its attention fused. Runs in a process of its own."""

import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch

from runner.backends.harness import Harness
from runner.backends.ort import first_token, int8
from runner.backends.transformers_model import main_output
from runner.errors import UnsupportedError, one_line
from runner.models.checkpoint import BASE_MODELS

FILE = "model.onnx"
_INPUTS = ["input_ids", "attention_mask"]
_MASKED = -1e4  # within fp16's range
_sdpa = torch.nn.functional.scaled_dot_product_attention


def export(
    source: Harness, folder: Path, head: str, half: bool, recipe: str | None, reduce_range: bool
) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source.load(head)
    source.channel.stage("exporting to ONNX")
    raw = folder / "raw" / FILE
    raw.parent.mkdir()
    encoder = _MainOutput(source.model).eval()
    with torch.no_grad():
        expected = encoder(*_example(3, 13)).numpy()
    _trace(encoder, raw, "last_hidden_state" if head in BASE_MODELS else "logits", expected.ndim)
    structure = onnx.load(raw, load_external_data=False)
    structure.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = expected.shape[-1]
    if expected.ndim == 2:
        first_token.prune(structure.graph)
    onnx.save(structure, raw)
    _check(expected, raw)
    if recipe:
        source.channel.stage("quantizing to int8")
        max_length = source.checkpoint.positions
        model = int8.quantize(raw, recipe, reduce_range, source.tokenizer, max_length)
    else:
        model = onnx.load(raw)
    if half:
        model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    onnx.save(model, folder / FILE, save_as_external_data=True, location=f"{FILE}.data")
    shutil.rmtree(raw.parent)


class _MainOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return main_output(self.model(input_ids=input_ids, attention_mask=attention_mask))


class _FusedAttention(torch.autograd.Function):
    """Traces as one MultiHeadAttention node. Pattern matching after the export is brittle."""

    @staticmethod
    def forward(_: Any, query: torch.Tensor, *rest: Any) -> torch.Tensor:
        return query.clone()  # tracing needs only the shape

    @staticmethod
    def symbolic(
        g: Any, query: Any, key: Any, value: Any, bias: Any, heads: int, scale: float
    ) -> Any:
        absent = g.op("prim::Constant")
        absent.setType(torch._C.OptionalType.ofTensor())
        inputs = (query, key, value, absent, absent, bias)
        node = g.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads, scale_f=scale)
        return node.setType(query.type())


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
    if attn_mask is None or options.get("is_causal") or options.get("enable_gqa"):
        return _sdpa(query, key, value, attn_mask, **options)
    heads, size = int(query.shape[1]), int(query.shape[3])
    is_mask = attn_mask.dtype == torch.bool
    bias = torch.where(attn_mask, 0.0, _MASKED) if is_mask else attn_mask.clamp(min=_MASKED)
    bias = bias.expand(-1, -1, query.shape[2], -1)
    flat = (x.transpose(1, 2).reshape(x.shape[0], -1, heads * size) for x in (query, key, value))
    output = _FusedAttention.apply(*flat, bias, heads, options.get("scale") or size**-0.5)
    return output.reshape(output.shape[0], -1, heads, size).transpose(1, 2)


def _example(rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Makes inputs with padding, since otherwise the trace would drop the mask."""
    ids = torch.randint(5, 20, (rows, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[-1, length // 2 :] = 0
    return ids, mask


def _trace(encoder: torch.nn.Module, path: Path, output: str, dimensions: int) -> None:
    axes = {name: {0: "batch", 1: "length"} for name in [*_INPUTS, output]}
    if dimensions == 2:
        axes[output] = {0: "batch"}
    try:
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention):
            torch.onnx.export(
                encoder,
                _example(2, 8),
                str(path),
                input_names=_INPUTS,
                output_names=[output],
                dynamic_axes=axes,
                opset_version=17,
                custom_opsets={"com.microsoft": 1},
                dynamo=False,
            )
    except Exception as error:
        raise UnsupportedError(
            f"The ONNX export failed. Try optimization=optimum. ({one_line(error, 200)})"
        ) from error


def _check(expected: np.ndarray, path: Path) -> None:
    """A trace can freeze a shape or a branch, so compare with PyTorch on another shape."""
    ids, mask = _example(3, 13)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
    if expected.ndim == 3:
        expected, actual = (x[mask.bool().numpy()] for x in (expected, actual))
    if not np.allclose(actual, expected, atol=1e-3 * np.abs(expected).max()):
        raise UnsupportedError("The ONNX export gives other answers. Try optimization=optimum.")
