"""Writes a graph's nodes, and its matrix products with their weights."""

import itertools
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from runner.backends.decoder.blocks import Blocks
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.rotation import Rotated, Rows
from runner.backends.layer_types import HEAD
from runner.backends.scheme import DecoderScheme

MICROSOFT = "com.microsoft"
_ALIGNMENT = 4096  # so that ONNX Runtime can map a weight from the file


class Writer:
    def __init__(self, data: IO[bytes], dtype: Any, scheme: DecoderScheme | None) -> None:
        self.data, self.dtype, self.scheme = data, dtype, scheme
        self.nodes: list[Any] = []
        self.tensors: list[Any] = []
        self.step_bytes, self._numbers = 0, itertools.count()
        self.int8_activations = bool(scheme and scheme.int8_activations)

    def product(self, linear: Linear, x: str, axes: int = 2) -> str:
        """`x` has `axes` axes before its channels."""
        return self.add_bias(linear, self.products({linear: self.rounded(linear)}, x, axes))

    def products(
        self, matrices: dict[Linear, Any], x: str, axes: int, counts: str | None = None
    ) -> str:
        """Takes each matrix with what the scheme has made of it.

        With `counts`, each takes so many of the rows of `x`, in turn, and one that gets none is
        not read. All are of one type, so they share the work on their inputs.
        """
        linears, rounded = list(matrices), list(matrices.values())
        if isinstance(rounded[0], Rotated):
            x = self.rotate(x, rounded[0].rotation, axes)
            rounded = [one.integers for one in rounded]
        peak = None
        if isinstance(rounded[0], Rows):  # each token has a scale, so that no row changes another
            peak = self.op("ReduceMax", self.op("Abs", x), self.constant([-1]))
            x = self.op("QuantizeLinear", self.op("Div", x, peak), *self.step_and_zero())
        parts = self.ops("Split", [x, counts], len(linears), axis=0) if counts else [x]
        products = list(map(self.multiply, linears, rounded, parts))
        y = self.op("Concat", *products, axis=0) if counts else products[0]
        return self.op("Mul", y, peak) if peak else y

    def rounded(self, linear: Linear) -> Any:
        return self.scheme.quantize(linear, linear.name == HEAD) if self.scheme else None

    def multiply(self, linear: Linear, integers: Blocks | Rows | None, x: str) -> str:
        if isinstance(integers, Rows):
            return self.row_product(x, integers)
        if integers:
            return self.block_product(x, integers, inputs=linear.weight.shape[1])
        return self.op("MatMul", x, self.weight(linear.read().T))

    def add_bias(self, linear: Linear, y: str) -> str:
        return y if linear.bias is None else self.op("Add", y, self.weight(linear.bias))

    def rotate(self, x: str, rotation: torch.Tensor, axes: int) -> str:
        groups = self.op("Reshape", x, self.constant([*[0] * axes, -1, len(rotation)]))
        mixed = self.op("MatMul", groups, self.constant(rotation.numpy(), self.dtype))
        return self.op("Reshape", mixed, self.constant([*[0] * axes, -1]))

    def step_and_zero(self) -> tuple[str, str]:
        """Of inputs from -1 to 1, in 8 bits."""
        return self.constant(1 / 127, self.dtype), self.constant(128, np.uint8)

    def row_product(self, x: str, rows: Rows) -> str:
        step, zero = self.step_and_zero()
        levels, scales, zeros = map(self.weight, (rows.levels.T, rows.scales, rows.zeros))
        inputs = (x, levels, step, scales, zero, zeros)
        return self.op("MatMulIntegerToFloat", *inputs, domain=MICROSOFT)

    def block_product(self, x: str, blocks: Blocks, inputs: int) -> str:
        if blocks.order is not None:  # Gather would copy the values one by one
            order = self.op(
                "Expand", self.constant(blocks.order.numpy(), np.int32), self.op("Shape", x)
            )
            x = self.op("GatherElements", x, order, axis=-1)
        stored = [self.weight(blocks.packed), self.weight(blocks.scales)]
        if blocks.zeros is not None:
            stored.append(self.weight(packed_zeros(blocks)))
        shape = {"N": len(blocks.packed), "K": inputs, "bits": blocks.bits}
        level = {"accuracy_level": 4} if self.int8_activations else {}
        options: dict[str, Any] = {"domain": MICROSOFT, "block_size": blocks.size, **level}
        return self.op("MatMulNBits", x, *stored, **shape, **options)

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
        array = values.contiguous().numpy()  # NumPy transposes several times as slowly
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


def packed_zeros(blocks: Blocks) -> torch.Tensor:
    """As the levels are: two in a byte, if they have 4 bits."""
    assert blocks.zeros is not None
    if blocks.bits == 8:
        return blocks.zeros
    zeros = torch.nn.functional.pad(blocks.zeros, (0, blocks.zeros.shape[1] % 2))
    return zeros[:, ::2] | zeros[:, 1::2] << 4
