"""Writes a decoder's weights as the kernels read them, in a process of its own.

kernels/products.h describes a matrix. NOTES holds the structs, with an offset for each pointer.
"""

import collections
import dataclasses
import json
from pathlib import Path
from typing import IO, Any

import torch

from runner.backends.decoder import conversion
from runner.backends.decoder.blocks import Blocks, from_bytes, in_bytes
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.parts import Decoder, Layer, Norm
from runner.backends.decoder.rotation import Rotated
from runner.backends.harness import Harness
from runner.backends.native import compiler
from runner.backends.native.engine import ALIGNMENT, NOTES, TABLES, WEIGHTS, Engine
from runner.backends.native.structs import TILE
from runner.backends.scheme import DecoderScheme, restored


def export(
    source: Harness, folder: Path, kernels: str, scheme: Any, calibration: list[list[int]]
) -> None:
    def open_engine(decoder: Decoder) -> Engine:
        write(decoder, folder, scheme=None)
        return Engine(folder, source.device.threads, is_mapped=True)

    source.channel.stage("compiling the kernels")
    compiler.copy_to(folder, kernels)
    scheme = restored(scheme)
    name = "the native engine"
    decoder = conversion.checked_decoder(
        source, folder, scheme, calibration, name, open_engine, kernels
    )
    write(decoder, folder, scheme)


def write(decoder: Decoder, folder: Path, scheme: DecoderScheme | None) -> None:
    with (folder / WEIGHTS).open("wb") as weights, (folder / TABLES).open("wb") as tables:
        notes = _Writer(weights, tables, scheme).notes(decoder) | {"size": weights.tell()}
    (folder / NOTES).write_text(json.dumps(notes))


class _Writer:
    def __init__(self, weights: IO[bytes], tables: IO[bytes], scheme: DecoderScheme | None) -> None:
        self.weights, self.tables, self.scheme = weights, tables, scheme
        self.bytes_by_dtype: collections.Counter[str] = collections.Counter()
        self.block_sizes: collections.Counter[int] = collections.Counter()
        self.quantized: list[Linear] = []
        self.rotations: dict[int, int] = {}  # the offset of each size's
        self.mlps: list[dict[str, Any]] = []
        self.expert_bytes: list[int] = []  # of each MLP, and 0 for a dense layer's
        self.token_expert_bytes = 0

    def notes(self, decoder: Decoder) -> dict[str, Any]:
        layers = [self.layer(layer, decoder.chosen_experts) for layer in decoder.layers]
        model = {
            "norm": self.norm(decoder.norm),
            "head": self.matrix(decoder.head, is_head=True),
            "layer_count": len(layers),
            "heads": decoder.heads,
            "kv_heads": decoder.kv_heads,
            "head_size": decoder.head_size,
            "rotary_pairs": len(decoder.rotaries[0].frequencies) if decoder.rotaries else 0,
            "is_gelu": decoder.activation == "gelu_tanh",
            "is_parallel": decoder.is_parallel,
            "chosen": decoder.chosen_experts,
            "renormalizes": decoder.renormalizes,
            "attention_scale": decoder.attention_scale,
            "attention_cap": decoder.attention_cap or 0,
        }
        tables = [table for table in (decoder.embeddings, decoder.positions) if table is not None]
        looked_up = sum(table.numel() for table in tables)
        multiplied = sum(linear.weight.numel() for linear in decoder.matrices)
        quantized = sum(linear.weight.numel() for linear in self.quantized)
        # Such a head is stored twice, but is no more parameters than the embeddings.
        is_repeated = decoder.has_tied_head and decoder.head not in self.quantized
        repeated = decoder.head.weight.numel() if is_repeated else 0
        return {
            "model": model,
            "layers": layers,
            "mlps": self.mlps,
            "expert_bytes": self.expert_bytes,
            "token_expert_bytes": self.token_expert_bytes,
            "tables": [self.table(table) for table in tables],
            "embedding_scale": decoder.embedding_scale,
            "rotaries": [dataclasses.asdict(rotary) for rotary in decoder.rotaries],
            "logit_scale": decoder.logit_scale,
            "logit_cap": decoder.logit_cap,
            "bytes_by_dtype": self.bytes_by_dtype,
            "block_size": max(self.block_sizes, key=self.block_sizes.__getitem__, default=None),
            "quantized_layers": len(self.quantized),
            "stored_values": multiplied + looked_up,
            "parameters": [quantized, multiplied + looked_up - repeated, looked_up],
        }

    def layer(self, layer: Layer, chosen_experts: int) -> dict[str, Any]:
        names = ("attention_norm", "mlp_norm", "attention_output_norm", "mlp_output_norm")
        norms = {name: getattr(layer, name) for name in names}
        norms |= zip(("query_norm", "key_norm"), layer.head_norms, strict=False)
        values: dict[str, Any] = {name: self.norm(norm) for name, norm in norms.items() if norm}
        values |= {"qkv": self.matrix(layer.qkv), "out": self.matrix(layer.out)}
        values["first_mlp"] = len(self.mlps)
        if layer.router:
            values["router"] = self.written(layer.router, rounded=None)
        for mlp in layer.mlps:
            start = self.weights.tell()
            self.mlps.append({"up": self.matrix(mlp.up), "down": self.matrix(mlp.down)})
            self.expert_bytes.append(self.weights.tell() - start if layer.router else 0)
        self.token_expert_bytes += chosen_experts * self.expert_bytes[-1]
        rotary = -1 if layer.rotary is None else layer.rotary
        return values | {"rotary": rotary, "window": layer.window or 0}

    def norm(self, norm: Norm) -> dict[str, Any]:
        values: dict[str, Any] = {"weight": self.floats(norm.weight), "size": len(norm.weight)}
        values |= {"epsilon": norm.epsilon or 0, "only_scales": norm.epsilon is None}
        if norm.bias is not None:
            values["bias"] = self.floats(norm.bias)
        return values

    def matrix(self, linear: Linear, is_head: bool = False) -> dict[str, Any]:
        return self.written(linear, self.scheme.quantize(linear, is_head) if self.scheme else None)

    def written(self, linear: Linear, rounded: Blocks | Rotated | None) -> dict[str, Any]:
        outputs, inputs = linear.weight.shape
        values = {"outputs": outputs, "inputs": inputs}
        if linear.bias is not None:
            values["bias"] = self.floats(torch.nn.functional.pad(linear.bias, (0, -outputs % TILE)))
        if isinstance(rounded, Rotated):
            assert isinstance(rounded.integers, Blocks)
            values["rotation"], rounded = self.rotation(rounded.rotation), rounded.integers
        if rounded:
            self.quantized.append(linear)
            self.bytes_by_dtype[f"int{rounded.bits}"] += rounded.packed.nbytes
            self.bytes_by_dtype["float32"] += rounded.scales.nbytes
            self.block_sizes[rounded.size] += 1
            words = _words_of(rounded)
            values |= {"bits": rounded.bits, "block": rounded.size}
            values["float_inputs"] = not (self.scheme and self.scheme.int8_activations)
            if rounded.zeros is not None:
                self.bytes_by_dtype["int32"] += rounded.scales.nbytes
                values["has_zeros"] = True
            if rounded.order is not None:
                self.bytes_by_dtype["int32"] += 4 * inputs
                values["order"] = _append(self.weights, rounded.order.int())
        else:
            words = self.narrowest(linear.read()).view(torch.int32)
            values["bits"] = 32 * words.shape[1] // inputs
        return values | {"words": _append(self.weights, _in_tiles(words))}

    def rotation(self, rotation: torch.Tensor) -> int:
        if len(rotation) not in self.rotations:
            tile = torch.block_diag(*[rotation] * (TILE // len(rotation)))
            self.rotations[len(rotation)] = self.floats(tile)
        return self.rotations[len(rotation)]

    def table(self, table: torch.Tensor) -> dict[str, Any]:
        """As `numpy.memmap` takes it. NumPy has no bf16."""
        stored = self.narrowest(table)
        dtype = "uint16" if stored.dtype == torch.bfloat16 else "float32"
        return {"offset": _append(self.tables, stored), "dtype": dtype, "shape": list(table.shape)}

    def narrowest(self, values: torch.Tensor) -> torch.Tensor:
        """In bf16 where that loses no bit, as in a checkpoint that was saved so."""
        half = values.bfloat16()
        if values.shape[1] % 2 == 0 and torch.equal(half.float(), values):
            values = half
        self.bytes_by_dtype[str(values.dtype).removeprefix("torch.")] += values.nbytes
        return values.contiguous()

    def floats(self, values: torch.Tensor) -> int:
        self.bytes_by_dtype["float32"] += values.nbytes
        return _append(self.weights, values)


def _words_of(blocks: Blocks) -> torch.Tensor:
    """Returns outputs x words: each block's integers, any zero point, and its scale."""
    packed = blocks.packed
    if blocks.bits == 8:
        packed = packed ^ 0x80  # to signed bytes
    elif blocks.bits == 10:  # in eight pairs, as `unpacked` reads them
        upper = (packed[..., : blocks.size] ^ 0x80).unflatten(2, (-1, 4, 2, 2)).transpose(-1, -2)
        lower = from_bytes(packed[..., blocks.size :], 2).unflatten(2, (-1, 8, 2)).transpose(-1, -2)
        packed = torch.cat([upper.flatten(3), in_bytes(lower.flatten(3), 2)], -1).flatten(2)
    else:  # four levels in a word's lower halves, and the next four in its upper ones
        levels = from_bytes(packed, 4).unflatten(2, (-1, 2, 4))
        packed = (levels[..., 0, :] | levels[..., 1, :] << 4).flatten(2)
    words = [packed.contiguous().view(torch.int32)]
    if blocks.zeros is not None:
        words.append(2 ** (blocks.bits - 1) - blocks.zeros[..., None].int())
    words.append(blocks.scales[..., None].contiguous().view(torch.int32))
    return torch.cat(words, -1).flatten(1)


def _in_tiles(words: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(words, (0, 0, 0, -len(words) % TILE))
    return padded.view(-1, TILE, words.shape[1]).transpose(1, 2)


def _append(file: IO[bytes], values: torch.Tensor) -> int:
    """Returns their offset."""
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.write(values.contiguous().view(torch.uint8).numpy().data)
    return offset
