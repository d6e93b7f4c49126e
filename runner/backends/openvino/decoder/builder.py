"""Builds a decoder's graph in the patterns that OpenVINO fuses. It does the prefill and each step.

Rows are padded on the left. The cache is the graph's state, and only the last token reaches the
head.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.backends.decoder import conversion
from runner.backends.decoder.blocks import Blocks
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.parts import Decoder, Layer, Norm
from runner.backends.harness import Harness
from runner.backends.openvino.decoder.engine import Engine
from runner.backends.openvino.graph import PADDING, save
from runner.backends.openvino.library import Request, ops, ov
from runner.backends.scheme import DecoderScheme, restored

_MASKED = -3e38  # finite, in bf16 too, so that a row of padding gives no NaN


def export(
    source: Harness, folder: Path, bf16: bool, scheme: Any, calibration: list[list[int]]
) -> None:
    def open_graph(decoder: Decoder) -> Engine:
        return Engine(Request(_Builder(decoder, scheme=None).graph()))

    scheme, name = restored(scheme), "OpenVINO"
    decoder = conversion.checked_decoder(source, folder, scheme, calibration, name, open_graph)
    save(_Builder(decoder, scheme).graph(), folder, bf16)


class _Builder:
    def __init__(self, decoder: Decoder, scheme: DecoderScheme | None) -> None:
        self.decoder, self.scheme = decoder, scheme
        self.ids = ops.parameter([-1, -1], np.int64, "input_ids")
        self.positions = ops.parameter([-1, -1], np.int64, "position_ids")
        # Each cached token's position, and -1 for padding.
        self.cached = ops.parameter([-1, -1], np.int64, "cached_positions")
        # OpenVINO keeps a cache in place only where its rows can be reordered.
        self.order = ops.parameter([-1], np.int32, "beam_idx")
        self.table = _floats(decoder.embeddings)
        self.masks = {window: self.mask(window) for window in {x.window for x in decoder.layers}}
        self.sinks: list[Any] = []
        self.padding = 0  # the zeros that fill the last blocks
        if decoder.frequencies is not None:
            self.turned = 2 * len(decoder.frequencies)  # of each head's channels
            angles = ops.unsqueeze(ops.convert(self.positions, np.float32), _ints([1, 3]))
            angles = angles * _floats(decoder.frequencies.repeat(2))
            scale = _floats(decoder.rotary_scale)
            self.cos, self.sin = ops.cos(angles) * scale, ops.sin(angles) * scale

    def graph(self) -> Any:
        decoder = self.decoder
        x = ops.gather(self.table, self.ids, 0) * _floats(decoder.embedding_scale)
        if decoder.positions is not None:
            x = x + ops.gather(_floats(decoder.positions), self.positions, 0)
        for layer in decoder.layers:
            attended = self.attention(layer, self.norm(layer.attention_norm, x))
            if layer is decoder.layers[-1]:  # no later layer reads the other tokens
                attended, x = (ops.gather(y, _ints([-1]), 1) for y in (attended, x))
            x = x + self.linear(layer.out, attended)
            x = x + self.mlp(layer, self.norm(layer.mlp_norm, x))
        logits = ops.result(self.linear(decoder.head, self.norm(decoder.norm, x)))
        model = ov.Model([logits], self.sinks, [self.ids, self.positions, self.cached, self.order])
        model.set_rt_info(self.padding, PADDING)
        return model

    def mask(self, window: int | None) -> Any:
        keys = ops.unsqueeze(self.cached, _ints([1, 2]))
        age = ops.unsqueeze(self.positions, _ints([1, 3])) - keys
        seen = ops.logical_and(*(ops.greater_equal(n, _ints(0)) for n in (keys, age)))
        if window:
            seen = ops.logical_and(seen, ops.less(age, _ints(window)))
        return ops.select(seen, _floats(0), _floats(_MASKED))

    def attention(self, layer: Layer, x: Any) -> Any:
        decoder, size = self.decoder, self.decoder.head_size
        heads = (decoder.heads, decoder.kv_heads, decoder.kv_heads)
        parts = ops.variadic_split(self.linear(layer.qkv, x), -1, _ints(heads) * size).outputs()
        qkv = [
            ops.reshape(y, _ints([0, 0, n, size]), True) for y, n in zip(parts, heads, strict=True)
        ]
        for part, norm in enumerate(layer.head_norms):
            qkv[part] = self.norm(norm, qkv[part])
        query, key, value = (ops.transpose(y, _ints([0, 2, 1, 3])) for y in qkv)
        if layer.rotates:
            query, key = self.rotate(query), self.rotate(key)
        mask, scale = self.masks[layer.window], _floats(decoder.attention_scale)
        y = ops.scaled_dot_product_attention(query, self.cache(key), self.cache(value), mask, scale)
        return ops.reshape(
            ops.transpose(y, _ints([0, 2, 1, 3])), _ints([0, 0, decoder.heads * size]), True
        )

    def rotate(self, x: Any) -> Any:
        if self.turned == self.decoder.head_size:
            return self.rotate_all(x)
        turned = self.rotate_all(_channels(x, 0, self.turned))
        return ops.concat([turned, _channels(x, self.turned)], -1)

    def rotate_all(self, x: Any) -> Any:
        first, second = _channels(x, 0, self.turned // 2), _channels(x, self.turned // 2)
        return x * self.cos + ops.concat([second * _floats(-1), first], -1) * self.sin

    def cache(self, x: Any) -> Any:
        """Returns the past keys or values with the new ones, once for each query head."""
        heads, kv_heads, size = self.decoder.heads, self.decoder.kv_heads, self.decoder.head_size
        info = ov.op.util.VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, kv_heads, -1, size]), ov.Type.f32
        info.variable_id = f"cache.{len(self.sinks)}"
        variable = ov.op.util.Variable(info)
        rows = ops.gather(ops.shape_of(self.ids), _ints([0]), 0)
        empty = ops.broadcast(_floats(0), ops.concat([rows, _ints([kv_heads, 0, size])], 0))
        whole = ops.concat([ops.gather(ops.read_value(empty, variable), self.order, 0), x], 2)
        self.sinks.append(ops.assign(whole, variable))
        if heads == kv_heads:
            return whole
        ones = np.ones((1, 1, heads // kv_heads, 1, 1), np.float32)
        repeated = ops.multiply(ops.unsqueeze(whole, _ints(2)), ones)
        return ops.reshape(repeated, _ints([0, heads, -1, size]), True)

    def mlp(self, layer: Layer, x: Any) -> Any:
        parts = [self.linear(layer.up, x)]
        if self.decoder.is_gated:
            parts = ops.split(parts[0], -1, 2).outputs()
        is_silu = self.decoder.activation == "silu"
        active = ops.swish(parts[0]) if is_silu else ops.gelu(parts[0], "TANH")
        return self.linear(layer.down, ops.multiply(active, parts[1]) if parts[1:] else active)

    def linear(self, linear: Linear, x: Any) -> Any:
        if self.scheme and (blocks := self.scheme.quantize(linear, linear is self.decoder.head)):
            weight = decompressed(blocks)
            if blocks.order is not None:
                x = ops.gather(x, blocks.order.numpy(), 2)
            if padding := -linear.weight.shape[1] % blocks.size:
                x = ops.pad(x, _ints([0, 0, 0]), _ints([0, 0, padding]), "constant")
                self.padding += padding * len(linear.weight)
        elif linear.weight.data_ptr() == self.decoder.embeddings.data_ptr():
            weight = self.table
        else:
            weight = _floats(linear.weight)
        y = ops.matmul(x, weight, False, True)
        return y if linear.bias is None else y + _floats(linear.bias)

    def norm(self, norm: Norm, x: Any) -> Any:
        if norm.bias is not None:
            normed = ops.mvn(x, _ints([-1]), True, norm.epsilon, "inside_sqrt")
            return normed * _floats(norm.weight) + _floats(norm.bias)
        squares = ops.reduce_mean(ops.power(x, _floats(2)), _ints([-1]), True)
        inverse = ops.power(ops.sqrt(squares + _floats(norm.epsilon)), _floats(-1))
        return _floats(norm.weight) * (x * inverse)


def decompressed(blocks: Blocks) -> Any:
    """OpenVINO folds these steps into the matrix product, and keeps the integers."""
    outputs, count = blocks.scales.shape
    shape = [outputs, count, blocks.size] if count > 1 else [outputs, blocks.size]
    kind = ov.Type.u8 if blocks.bits == 8 else ov.Type.u4
    stored = ov.Tensor(kind, ov.Shape(shape))
    stored.data.reshape(-1)[:] = blocks.packed.numpy().reshape(-1)
    levels = ov.op.Constant(stored, shared_memory=False)
    zero = ov.op.Constant(kind, ov.Shape([1] * len(shape)), [2 ** (blocks.bits - 1)])
    if blocks.zeros is not None:
        zero = ov.op.Constant(kind, ov.Shape([*shape[:-1], 1]), blocks.zeros.flatten().tolist())
    weight = ops.convert(levels, np.float32) - ops.convert(zero, np.float32)
    weight = weight * _floats(blocks.scales.reshape(*shape[:-1], 1))
    return ops.reshape(weight, _ints([outputs, -1]), False) if count > 1 else weight


def _channels(x: Any, start: int, stop: int = np.iinfo(np.int64).max) -> Any:
    return ops.slice(x, _ints([start]), _ints([stop]), _ints([1]), _ints([3]))


def _floats(values: torch.Tensor | float) -> Any:
    array = torch.as_tensor(values, dtype=torch.float32).contiguous().numpy()
    return ov.op.Constant(array, shared_memory=True)


def _ints(values: Any) -> np.ndarray:
    return np.array(values, np.int64)
