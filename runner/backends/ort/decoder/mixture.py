"""The nodes of a mixture of experts. A step reads only the experts that its tokens choose."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto

from runner.backends.decoder.blocks import Blocks
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.parts import Decoder, Mlp
from runner.backends.ort.decoder.writer import MICROSOFT, Writer, packed_zeros

_FIRST_FUSED_VERSION = (1, 32)  # in which QMoE is known to have the kernels of MatMulNBits


class Mixtures:
    def __init__(self, writer: Writer, decoder: Decoder, activate: Callable[[str], str]) -> None:
        self.writer, self.decoder, self.activate = writer, decoder, activate
        self.op, self.constant = writer.op, writer.constant
        self.counts: list[str] = []  # of each layer: the tokens that chose each expert
        self.expert_bytes: list[int] = []
        self.token_bytes = 0

    def add(self, router: Linear, mlps: list[Mlp], x: str) -> str:
        writer, chosen = self.writer, self.decoder.chosen_experts
        tokens = self.op("Flatten", x, axis=2)
        chances = self.op("Softmax", writer.multiply(router, None, tokens))
        weights, experts = writer.ops("TopK", [chances, self.constant([chosen])], 2)
        experts = self.op("Reshape", experts, self.constant([-1]))
        matches = self.op("Equal", experts, self.constant(np.arange(len(mlps))[:, None]))
        matches = self.op("Cast", matches, to=TensorProto.INT64)
        self.counts.append(self.op("ReduceSum", matches, self.constant([1]), keepdims=0))

        before = writer.step_bytes
        ups = {mlp.up: writer.rounded(mlp.up) for mlp in mlps}
        downs = {mlp.down: writer.rounded(mlp.down) for mlp in mlps}
        if self._can_fuse(ups | downs):
            y = self._fused([*ups.values()], [*downs.values()], x, chances)
        else:
            total = self._one_by_one(ups, downs, tokens, experts, weights)
            y = self.op("Reshape", total, self.op("Shape", x))
        size = (writer.step_bytes - before) // len(mlps)
        writer.step_bytes = before + chosen * size
        self.expert_bytes += [size] * len(mlps)
        self.token_bytes += chosen * size
        return y

    def _one_by_one(
        self, ups: dict[Linear, Any], downs: dict[Linear, Any], x: str, experts: str, weights: str
    ) -> str:
        """Gives each choice of an expert a row, and sorts the rows by expert."""
        chosen, counts = self.decoder.chosen_experts, self.counts[-1]
        order = self._sorting_order(experts)
        rows = self.op("Gather", x, self.op("Div", order, self.constant(chosen)))
        active = self.activate(self.writer.products(ups, rows, 1, counts))
        y = self.writer.products(downs, active, 1, counts)
        places = self.op("Reshape", self._sorting_order(order), self.constant([-1, chosen]))
        if self.decoder.renormalizes:
            weights = self.op("Div", weights, self.op("ReduceSum", weights, self.constant([1])))
        weights = self.op("Unsqueeze", weights, self.constant([1]))
        return self.op("MatMul", weights, self.op("Gather", y, places))

    def _sorting_order(self, values: str) -> str:
        return self.writer.ops("TopK", [values, self.op("Shape", values)], 2, largest=0)[1]

    def _can_fuse(self, rounded: dict[Linear, Any]) -> bool:
        """Whether one operator can do it all. An idle expert's own nodes take microseconds."""
        writer, first = self.writer, next(iter(rounded.values()))
        version = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
        is_cpu = writer.dtype == np.float32  # CUDA's kernel takes another layout
        if version < _FIRST_FUSED_VERSION or not is_cpu or self.decoder.activation != "silu":
            return False
        return all(
            isinstance(blocks, Blocks)
            and (blocks.bits, blocks.size) == (first.bits, first.size)
            and (blocks.zeros is None) == (first.zeros is None)
            and blocks.order is None
            and linear.weight.shape[1] % blocks.size == 0
            and (blocks.bits == 4 or writer.int8_activations)  # it has no other kernel for 8
            for linear, blocks in rounded.items()
        )

    def _fused(self, ups: list[Blocks], downs: list[Blocks], x: str, chances: str) -> str:
        def stored(values: Callable[[Blocks], torch.Tensor]) -> list[str]:
            """In the first matrix, the rows of the gate take turns with the others."""
            up, down = (torch.stack([values(one).flatten(1) for one in of]) for of in (ups, downs))
            in_turns = up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
            return [self.writer.weight(in_turns), self.writer.weight(down)]

        levels, scales = stored(lambda one: one.packed), stored(lambda one: one.scales)
        zeros = ["", ""] if ups[0].zeros is None else stored(packed_zeros)
        inputs = [x, chances, levels[0], scales[0], "", levels[1], scales[1], "", "", "", ""]
        # Without `chances` as its last input, it would always renormalize.
        inputs += [*zeros, "", chances]
        return self.op(
            "QMoE",
            *inputs,
            domain=MICROSOFT,
            k=self.decoder.chosen_experts,
            normalize_routing_weights=int(self.decoder.renormalizes),
            activation_type="swiglu",
            swiglu_fusion=1,
            activation_alpha=1.0,
            activation_beta=0.0,
            expert_weight_bits=ups[0].bits,
            block_size=ups[0].size,
            accuracy_level=4 if self.writer.int8_activations else 0,
        )
