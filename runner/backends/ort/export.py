"""Exports an encoder to ONNX, with its attention fused. Runs in a process of its own."""

import shutil
from collections.abc import Sequence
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
from runner.inputs import synthetic
from runner.inputs.tokens import Row
from runner.models.checkpoint import BASE_MODELS

FILE = "model.onnx"
_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_CALIBRATION_IMAGES = 32
_MASKED = -1e4  # within fp16's range
_sdpa = torch.nn.functional.scaled_dot_product_attention


def export(
    source: Harness,
    folder: Path,
    head: str,
    half: bool,
    recipe: str | None,
    reduce_range: bool,
    token_types: bool = False,
    calibration: Sequence[Any] = (),
    processor: str | None = None,
) -> None:
    """`calibration` holds rows of tokens. An image model has its `processor`'s settings instead."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    source.load(head)
    source.channel.stage("exporting to ONNX")
    raw = folder / "raw" / FILE
    raw.parent.mkdir()
    if processor:
        samples = _images(source, is_needed=recipe in ("smooth", "static"))
        pixels = [torch.tensor(sample["pixel_values"]) for sample in samples[:3]]
        traced, other = ({"pixel_values": torch.cat(pixels[:rows])} for rows in (2, 3))
    else:
        names, end_id = _INPUTS[: 2 + token_types], source.tokenizer.eos_token_id
        samples = [_feed(Row(*row), names) for row in calibration]
        examples = (_example(*shape, end_id) for shape in ((2, 8), (3, 13)))
        traced, other = (dict(zip(names, tensors, strict=False)) for tensors in examples)
    encoder = _MainOutput(source.model, list(traced)).eval()
    with torch.no_grad():
        expected = encoder(*other.values()).numpy()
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
        model = int8.quantize(raw, recipe, reduce_range, samples)
    else:
        model = onnx.load(raw)
    if half:
        model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    onnx.save(model, folder / FILE, save_as_external_data=True, location=f"{FILE}.data")
    shutil.rmtree(raw.parent)


class _MainOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return main_output(self.model(**dict(zip(self.names, inputs, strict=True))))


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
        inputs = (query, key, value, *(() if bias is None else (absent, absent, bias)))
        node = g.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads, scale_f=scale)
        return node.setType(query.type())


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
    if query.ndim != 4 or options.get("is_causal") or options.get("enable_gqa"):
        return _sdpa(query, key, value, attn_mask, **options)
    heads, size = int(query.shape[1]), int(query.shape[3])
    if (bias := attn_mask) is not None:
        is_mask = bias.dtype == torch.bool
        bias = torch.where(bias, 0.0, _MASKED) if is_mask else bias.clamp(min=_MASKED)
        bias = bias.expand(-1, -1, query.shape[2], -1)
    flat = (x.transpose(1, 2).reshape(x.shape[0], -1, heads * size) for x in (query, key, value))
    output = _FusedAttention.apply(*flat, bias, heads, options.get("scale") or size**-0.5)
    return output.reshape(output.shape[0], -1, heads, size).transpose(1, 2)


def _images(source: Harness, is_needed: bool) -> list[int8.Feed]:
    """Made by code, and none that is ever measured. The trace takes the first three."""
    task: Any = source.task
    task.load(source.checkpoint, None)
    images = synthetic.calibration_images(_CALIBRATION_IMAGES if is_needed else 3)
    rows = list(map(task.preprocess, images))
    if len({row.shape for row in rows}) > 1:
        raise UnsupportedError(
            "This processor gives images of several sizes. Use optimization=eager."
        )
    return [{"pixel_values": row[None]} for row in rows]


def _feed(row: Row, names: list[str]) -> int8.Feed:
    values = (row.ids, [1] * len(row.ids), row.types or [0] * len(row.ids))
    return {name: np.array([value]) for name, value in zip(names, values, strict=False)}


def _example(rows: int, length: int, end_id: int | None) -> tuple[torch.Tensor, ...]:
    """Makes inputs with padding, since otherwise the trace would drop the mask."""
    ids = torch.randint(5, 20, (rows, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[-1, length // 2 :] = 0
    if end_id is not None:  # BART's head reads the state of this token
        ids[torch.arange(rows), mask.sum(1) - 1] = end_id
    return ids, mask, torch.zeros_like(ids)


def _trace(encoder: torch.nn.Module, inputs: Any, path: Path, output: str, dimensions: int) -> None:
    axes = {name: {0: "batch", 1: "length"} for name in [*inputs, output]}
    if dimensions == 2:
        axes[output] = {0: "batch"}
    if "pixel_values" in inputs:
        axes["pixel_values"] = {0: "batch"}
    try:
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention):
            torch.onnx.export(
                encoder,
                tuple(inputs.values()),
                str(path),
                input_names=list(inputs),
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
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (actual,) = session.run(None, arrays)
    if expected.ndim == 3:
        expected, actual = (x[arrays["attention_mask"] > 0] for x in (expected, actual))
    if not np.allclose(actual, expected, atol=1e-3 * np.abs(expected).max()):
        raise UnsupportedError("The ONNX export gives other answers. Try optimization=optimum.")
