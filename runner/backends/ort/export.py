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
from runner.inputs.tokens import Row
from runner.models.checkpoint import BASE_MODELS

FILE = "model.onnx"
_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_MASKED = -1e4  # within fp16's range
_sdpa = torch.nn.functional.scaled_dot_product_attention


def export(
    source: Harness,
    folder: Path,
    head: str,
    half: bool,
    recipe: str | None,
    reduce_range: bool,
    token_types: bool,
    calibration: list[Any],
) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source.load(head)
    source.channel.stage("exporting to ONNX")
    raw = folder / "raw" / FILE
    raw.parent.mkdir()
    encoder = _MainOutput(source.model).eval()
    end_id = source.tokenizer.eos_token_id
    traced, other = (_example(*shape, end_id)[: 2 + token_types] for shape in ((2, 8), (3, 13)))
    with torch.no_grad():
        expected = encoder(*other).numpy()
    output = "last_hidden_state" if head in BASE_MODELS else "logits"
    _trace(encoder, traced, raw, output, expected.ndim)
    structure = onnx.load(raw, load_external_data=False)
    structure.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = expected.shape[-1]
    if expected.ndim == 2:
        first_token.prune(structure.graph)
    onnx.save(structure, raw)
    _check(expected, other, raw)
    if recipe:
        source.channel.stage("quantizing to int8")
        model = int8.quantize(raw, recipe, reduce_range, [Row(*row) for row in calibration])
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

    def forward(self, *inputs: torch.Tensor) -> Any:
        return main_output(self.model(**dict(zip(_INPUTS, inputs, strict=False))))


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


def _example(rows: int, length: int, end_id: int | None) -> tuple[torch.Tensor, ...]:
    """Makes inputs with padding, since otherwise the trace would drop the mask."""
    ids = torch.randint(5, 20, (rows, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[-1, length // 2 :] = 0
    if end_id is not None:  # BART's head reads the state of this token
        ids[torch.arange(rows), mask.sum(1) - 1] = end_id
    return ids, mask, torch.zeros_like(ids)


def _trace(encoder: torch.nn.Module, inputs: Any, path: Path, output: str, dimensions: int) -> None:
    names = _INPUTS[: len(inputs)]
    axes = {name: {0: "batch", 1: "length"} for name in [*names, output]}
    if dimensions == 2:
        axes[output] = {0: "batch"}
    try:
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention):
            torch.onnx.export(
                encoder,
                inputs,
                str(path),
                input_names=names,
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


def _check(expected: np.ndarray, inputs: Any, path: Path) -> None:
    """A trace can freeze a shape or a branch, so compare with PyTorch on another shape."""
    arrays = {name: tensor.numpy() for name, tensor in zip(_INPUTS, inputs, strict=False)}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, arrays)
    if expected.ndim == 3:
        expected, actual = (x[arrays["attention_mask"] > 0] for x in (expected, actual))
    if not np.allclose(actual, expected, atol=1e-3 * np.abs(expected).max()):
        raise UnsupportedError("The ONNX export gives other answers. Try optimization=optimum.")
