"""Exports an encoder to ONNX, with its attention fused. Runs in a process of its own."""

import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import onnxruntime
import torch

from runner.backends.conversions import unsupported_on_error
from runner.backends.converting import output_name
from runner.backends.harness import Harness
from runner.backends.ort import first_token
from runner.backends.ort.model import FILE
from runner.backends.tracing import Tracing
from runner.tasks.forward import Arrays

_FIX = "Try optimization=openvino, or use optimization=eager."
_MASKED = -1e4  # within fp16's range
_sdpa = torch.nn.functional.scaled_dot_product_attention


def export(source: Harness, folder: Path, half: bool, head: str, **settings: Any) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    tracing = Tracing(source, head, **settings)
    source.channel.stage("exporting to ONNX")
    raw = folder / "raw" / FILE
    raw.parent.mkdir()
    with unsupported_on_error(f"The ONNX export failed. {_FIX}"):
        _trace(tracing, raw, output_name(source.task, head))
    if tracing.output_rank == 2:
        structure = onnx.load(raw, load_external_data=False)
        first_token.prune(structure.graph)
        onnx.save(structure, raw)
    _check(tracing, raw)
    if scheme := tracing.scheme:
        source.channel.stage(f"quantizing to {scheme.format}")
        model = scheme.convert_onnx(raw, tracing.samples)
    else:
        model = onnx.load(raw)
    if half:
        model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    onnx.save(model, folder / FILE, save_as_external_data=True, location=f"{FILE}.data")
    shutil.rmtree(raw.parent)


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
    is_plain = query.ndim == 4 and not (options.get("is_causal") or options.get("enable_gqa"))
    if not is_plain or not _have_same_heads(query, key, value):
        return _sdpa(query, key, value, attn_mask, **options)
    heads, size = int(query.shape[1]), int(query.shape[3])
    if (bias := attn_mask) is not None:
        is_mask = bias.dtype == torch.bool
        bias = torch.where(bias, 0.0, _MASKED) if is_mask else bias.clamp(min=_MASKED)
        bias = bias.expand(-1, -1, query.shape[2], -1)
    flat = (x.transpose(1, 2).reshape(x.shape[0], -1, heads * size) for x in (query, key, value))
    output = _FusedAttention.apply(*flat, bias, heads, options.get("scale") or size**-0.5)
    return output.reshape(output.shape[0], -1, heads, size).transpose(1, 2)


def _have_same_heads(*tensors: torch.Tensor) -> bool:
    """Falcon's keys have one head, and DeepSeek's values are narrower than its queries."""
    return len({(int(tensor.shape[1]), int(tensor.shape[3])) for tensor in tensors}) == 1


def _trace(tracing: Tracing, path: Path, output: str) -> None:
    output_axes = {0: "batch", 1: "positions"} if tracing.output_rank == 3 else {0: "batch"}
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", _attention):
        torch.onnx.export(
            tracing.module,
            tuple(tracing.inputs.values()),
            str(path),
            input_names=list(tracing.inputs),
            output_names=[output],
            dynamic_axes=tracing.axes | {output: output_axes},
            opset_version=17,
            custom_opsets={"com.microsoft": 1},
            dynamo=False,
        )


def _check(tracing: Tracing, path: Path) -> None:
    with unsupported_on_error(f"ONNX Runtime cannot open the export. {_FIX}"):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [node.name for node in session.get_inputs()]  # the trace drops one that is not read

    def run(feed: Arrays) -> Any:
        return session.run(None, {name: feed[name] for name in names})[0]

    tracing.check(run, "The ONNX export", "openvino")
