"""Writes a decoder's graph, in a process of its own. One graph does the prefill and each step.

Rows are padded on the right, and `lengths` holds each row's cached tokens after this call. The
cache is written in place, and only the tokens in `scored` reach the head.
"""

import itertools
import json
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper

from runner.backends.decoder import conversion
from runner.backends.decoder.blocks import Blocks
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.parts import Decoder, Layer, Norm
from runner.backends.decoder.rotation import Rotated, Rows
from runner.backends.harness import Harness
from runner.backends.ort.decoder.engine import NOTES, Engine
from runner.backends.ort.model import FILE
from runner.backends.scheme import DecoderScheme, restored

_MICROSOFT = "com.microsoft"
_ALIGNMENT = 4096  # so that ONNX Runtime can map a weight from the file


def export(
    source: Harness, folder: Path, half: bool, scheme: Any, calibration: list[list[int]]
) -> None:
    def open_graph(decoder: Decoder) -> Engine:
        _write(decoder, folder, half=False, scheme=None)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of each weight
        session = onnxruntime.InferenceSession(folder / FILE, options, ["CPUExecutionProvider"])
        return Engine(session, ("cpu", 0), folder)

    scheme = restored(scheme)
    decoder = conversion.checked_decoder(source, folder, scheme, calibration, "ONNX", open_graph)
    if half or scheme:
        _write(decoder, folder, half, scheme)


def _write(decoder: Decoder, folder: Path, half: bool, scheme: DecoderScheme | None) -> None:
    with (folder / f"{FILE}.data").open("wb") as data:
        builder = _Builder(decoder, data, np.dtype("f2" if half else "f4"), scheme)
        graph = builder.graph()
    versions = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, opset_imports=versions, ir_version=10), folder / FILE)
    notes: dict[str, Any] = {"step_bytes": builder.step_bytes, "rotary_scale": decoder.rotary_scale}
    if decoder.frequencies is not None:
        notes["frequencies"] = decoder.frequencies.tolist()
    (folder / NOTES).write_text(json.dumps(notes))


class _Builder:
    def __init__(
        self, decoder: Decoder, data: IO[bytes], dtype: Any, scheme: DecoderScheme | None
    ) -> None:
        self.decoder, self.data, self.dtype, self.scheme = decoder, data, dtype, scheme
        self.nodes: list[Any] = []
        self.tensors: list[Any] = []
        self.step_bytes, self._numbers = 0, itertools.count()

    def graph(self) -> Any:
        decoder, kind = self.decoder, helper.np_dtype_to_tensor_dtype(self.dtype)
        table = self.weight(decoder.embeddings, is_read_whole=False)
        residual = self.op("Gather", table, "input_ids")
        if decoder.embedding_scale != 1:
            residual = self.op("Mul", residual, self.constant(decoder.embedding_scale, self.dtype))
        inputs = {
            "input_ids": (TensorProto.INT64, ["rows", "tokens"]),
            "scored": (TensorProto.INT64, ["rows", "scored", 1]),  # indices in `input_ids`
            "lengths": (TensorProto.INT32, ["rows"]),  # less one, as GroupQueryAttention has it
            "longest": (TensorProto.INT32, []),
        }
        if decoder.positions is not None:
            inputs["position_ids"] = inputs["input_ids"]
            learned = self.weight(decoder.positions, is_read_whole=False)
            residual = self.op("Add", residual, self.op("Gather", learned, "position_ids"))
        if decoder.frequencies is not None:
            inputs |= dict.fromkeys(("cos", "sin"), (kind, ["slots", len(decoder.frequencies)]))

        added = None
        for index, layer in enumerate(decoder.layers):
            normed, residual = self.norm(layer.attention_norm, residual, added)
            attended = self.attention(layer, index, normed)
            if layer is decoder.layers[-1]:  # no later layer reads the other tokens
                attended, residual = map(self.scored_tokens, (attended, residual))
            normed, residual = self.norm(layer.mlp_norm, residual, self.linear(layer.out, attended))
            added = self.mlp(layer, normed)
        logits = self.head(self.norm(decoder.norm, residual, added)[0], table)
        self.nodes.append(helper.make_node("Cast", [logits], ["logits"], to=TensorProto.FLOAT))

        names = [f"{part}.{i}" for i in range(len(decoder.layers)) for part in ("key", "value")]
        cache = (kind, ["rows", decoder.kv_heads, "slots", decoder.head_size])
        inputs |= {f"past.{name}": cache for name in names}
        outputs = {"logits": (TensorProto.FLOAT, ["rows x scored", len(decoder.head.weight)])}
        outputs |= {f"present.{name}": cache for name in names}
        ends = (
            [helper.make_tensor_value_info(name, *typed) for name, typed in end.items()]
            for end in (inputs, outputs)
        )
        return helper.make_graph(self.nodes, "decoder", *ends, self.tensors)

    def attention(self, layer: Layer, index: int, x: str) -> str:
        decoder, qkv = self.decoder, [self.linear(layer.qkv, x), "", ""]
        if layer.head_norms:
            heads = (decoder.heads, decoder.kv_heads, decoder.kv_heads)
            sizes = self.constant([count * decoder.head_size for count in heads])
            qkv = self.ops("Split", [qkv[0], sizes], 3, axis=-1)
            for part, norm in enumerate(layer.head_norms):
                apart = self.op("Reshape", qkv[part], self.constant([0, 0, -1, decoder.head_size]))
                qkv[part] = self.op("Reshape", self.norm(norm, apart)[0], self.constant([0, 0, -1]))
        cache = [f"{part}.{index}" for part in ("key", "value")]
        inputs = [*qkv, *(f"past.{name}" for name in cache), "lengths", "longest"]
        if layer.rotates:
            inputs += ["cos", "sin"]
        self.nodes.append(
            helper.make_node(
                "GroupQueryAttention",
                inputs,
                [output := f"attended.{index}", *(f"present.{name}" for name in cache)],
                name=output,
                domain=_MICROSOFT,
                num_heads=decoder.heads,
                kv_num_heads=decoder.kv_heads,
                scale=float(decoder.attention_scale),
                do_rotary=int(layer.rotates),
                local_window_size=layer.window or -1,
            )
        )
        return output

    def mlp(self, layer: Layer, x: str) -> str:
        parts = [self.linear(layer.up, x)]
        if self.decoder.is_gated:
            parts = self.ops("Split", parts, 2, axis=-1, num_outputs=2)
        if self.decoder.activation == "silu":
            active = self.op("QuickGelu", parts[0], domain=_MICROSOFT, alpha=1.0)
        else:
            active = self.op("FastGelu", parts[0], domain=_MICROSOFT)
        return self.linear(layer.down, self.op("Mul", active, parts[1]) if parts[1:] else active)

    def head(self, x: str, table: str) -> str:
        head, x = self.decoder.head, self.op("Flatten", x, axis=2)
        is_tied = head.weight.data_ptr() == self.decoder.embeddings.data_ptr()
        weights = self.scheme.quantize(head, is_head=True) if self.scheme else None
        if weights or not is_tied:
            return self.product(head, weights, x)
        self.step_bytes += head.weight.numel() * self.dtype.itemsize
        return self.op("Gemm", x, table, transB=1)

    def linear(self, linear: Linear, x: str) -> str:
        weights = self.scheme.quantize(linear, is_head=False) if self.scheme else None
        return self.product(linear, weights, x)

    def product(self, linear: Linear, weights: Blocks | Rotated | None, x: str) -> str:
        integers = weights.integers if isinstance(weights, Rotated) else weights
        if isinstance(weights, Rotated):
            x = self.rotate(x, weights.rotation, axes=1 if linear is self.decoder.head else 2)
        if isinstance(integers, Rows):
            y = self.integer_product(x, integers)
        elif integers:
            y = self.block_product(x, integers, inputs=linear.weight.shape[1])
        else:
            y = self.op("MatMul", x, self.weight(linear.weight.T))
        return y if linear.bias is None else self.op("Add", y, self.weight(linear.bias))

    def rotate(self, x: str, rotation: torch.Tensor, axes: int) -> str:
        """`x` has `axes` axes before its channels."""
        groups = self.op("Reshape", x, self.constant([*[0] * axes, -1, len(rotation)]))
        mixed = self.op("MatMul", groups, self.constant(rotation.numpy(), self.dtype))
        return self.op("Reshape", mixed, self.constant([*[0] * axes, -1]))

    def block_product(self, x: str, blocks: Blocks, inputs: int) -> str:
        if blocks.order is not None:  # Gather would copy the values one by one
            order = self.op("Expand", self.constant(blocks.order.numpy(), np.int32), self.op("Shape", x))
            x = self.op("GatherElements", x, order, axis=-1)
        stored = [self.weight(blocks.packed), self.weight(blocks.scales)]
        if (zeros := blocks.zeros) is not None:
            if blocks.bits == 4:
                zeros = torch.nn.functional.pad(zeros, (0, zeros.shape[1] % 2))
                zeros = zeros[:, ::2] | zeros[:, 1::2] << 4
            stored.append(self.weight(zeros))
        shape = {"N": len(blocks.packed), "K": inputs, "bits": blocks.bits}
        level = {"accuracy_level": 4} if self.scheme and self.scheme.int8_activations else {}
        options: dict[str, Any] = {"domain": _MICROSOFT, "block_size": blocks.size, **level}
        return self.op("MatMulNBits", x, *stored, **shape, **options)

    def integer_product(self, x: str, rows: Rows) -> str:
        """Each token gets a scale of its own, so that no row of a batch changes another."""
        peak = self.op("ReduceMax", self.op("Abs", x), self.constant([-1]))
        step, zero = self.constant(1 / 127, self.dtype), self.constant(128, np.uint8)
        tokens = self.op("QuantizeLinear", self.op("Div", x, peak), step, zero)
        levels, scales, zeros = map(self.weight, (rows.levels.T, rows.scales, rows.zeros))
        inputs = (tokens, levels, step, scales, zero, zeros)
        return self.op("Mul", self.op("MatMulIntegerToFloat", *inputs, domain=_MICROSOFT), peak)

    def norm(self, norm: Norm, x: str, added: str | None = None) -> tuple[str, str]:
        """Returns the norm of `x` plus `added`, and that sum."""
        weights = [self.weight(w) for w in (norm.weight, norm.bias) if w is not None]
        name = "SimplifiedLayerNormalization" if norm.bias is None else "LayerNormalization"
        if added is None:
            return self.op(name, x, *weights, epsilon=norm.epsilon, axis=-1, stash_type=1), x
        options: dict[str, Any] = {"domain": _MICROSOFT, "epsilon": norm.epsilon}
        normed, total = self.ops(f"Skip{name}", [x, added, *weights], 2, **options)
        self.nodes[-1].output[:] = [normed, "", "", total]
        return normed, total

    def scored_tokens(self, x: str) -> str:
        return self.op("GatherND", x, "scored", batch_dims=1)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, list(inputs), 1, **attributes)[0]

    def ops(self, kind: str, inputs: list[str], count: int, **attributes: Any) -> list[str]:
        outputs = [f"{kind}.{next(self._numbers)}" for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        tensor = onnx.numpy_helper.from_array(np.array(value, dtype))
        return self.op("Constant", value=tensor)

    def weight(self, values: torch.Tensor, is_read_whole: bool = True) -> str:
        """Goes to the data file at once, so that the graph never holds a copy of the model."""
        array = values.numpy()
        array = np.ascontiguousarray(array, self.dtype if values.is_floating_point() else None)
        self.data.seek(offset := -(-self.data.tell() // _ALIGNMENT) * _ALIGNMENT)
        self.data.write(array.data)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=f"weight.{len(self.tensors)}", data_type=kind, dims=array.shape)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": Path(self.data.name).name, "offset": offset, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        if is_read_whole:
            self.step_bytes += array.nbytes
        return tensor.name
