"""Writes a decoder's blocks in compressed-tensors' pack-quantized format, in a process of its own.

That format has our levels in our order, eight or four to an int32, and takes scales of either sign.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from runner.backends import layer_types
from runner.backends.decoder import conversion, parts
from runner.backends.decoder.blocks import Blocks
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.original import Original
from runner.backends.harness import Harness
from runner.backends.scheme import DecoderScheme, restored
from runner.errors import UnsupportedError
from runner.models import mapped
from runner.models.published.config import COMPRESSED_TENSORS

NAMES = _CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_FORMAT = "pack-quantized"

Tensors = dict[str, torch.Tensor]


def write(source: Harness, folder: Path, scheme: Any, calibration: list[list[int]]) -> None:
    scheme, checkpoint = restored(scheme), source.checkpoint
    tensors = dict(mapped.Tensors((checkpoint.merged or checkpoint).fetch_weights()))
    changes_head = scheme.calibrates or scheme.bits_of(layer_types.HEAD)
    if checkpoint.config.model_type == "gemma2" and changes_head:
        raise UnsupportedError(
            "vLLM takes Gemma 2's embeddings for its head, so that cannot be rounded or smoothed. "
            "Use precision.recipe=dynamic and precision.float_head=true."
        )
    _check_fit(parts.read(Original(source).model), scheme, tensors)
    decoder = conversion.rounded_decoder(source, folder, scheme, calibration)
    targets: dict[int, list[str]] = defaultdict(list)  # by their bits
    for linear in decoder.matrices:
        if blocks := scheme.quantize(linear, linear is decoder.head):
            _put_blocks(tensors, linear, blocks)
            targets[blocks.bits] += linear.sources
        else:
            _put_changed_floats(tensors, linear)
        if linear.bias is not None:
            tensors |= _split(linear, "bias", linear.bias)
    for layer in decoder.layers:
        if layer.router:
            _put_changed_floats(tensors, layer.router)
    for norm, reader in _norms(decoder):
        if reader.input_scale is not None:
            _put_norm(tensors, norm)
    save_file(tensors, folder / _WEIGHTS, {"format": "pt"})

    config = checkpoint.saved_config | (source.job.model.config or {})
    config["vocab_size"] = len(decoder.embeddings)  # an adapter may have added tokens
    if any(key.startswith(f"{decoder.head.sources[0]}.weight") for key in tensors):
        config["tie_word_embeddings"] = False
    config["quantization_config"] = _config(decoder, targets, scheme)
    (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _check_fit(decoder: parts.Decoder, scheme: DecoderScheme, tensors: Tensors) -> None:
    """Refuses what the format cannot hold, before the rounding takes its minutes."""
    size = scheme.weights_per_block
    for linear in decoder.matrices:
        is_saved = all(f"{name}.weight" in tensors for name in linear.sources)
        is_linear = all(isinstance(module, torch.nn.Linear) for module in linear.modules)
        if not (is_linear and (is_saved or linear is decoder.head)):
            raise UnsupportedError(
                f"compressed-tensors holds plain linear layers under their names in the model, and "
                f"{linear.sources[0]} is not saved as one. Export it without --format."
            )
        if scheme.bits_of(linear.name) and (inputs := linear.weight.shape[1]) % size:
            raise UnsupportedError(
                f"compressed-tensors has only whole groups, and {linear.sources[0]} has {inputs} "
                f"inputs, no multiple of {size}. Use a precision.block_size that divides them."
            )
    has_own_norms = not decoder.is_parallel and all(norm.source for norm, _ in _norms(decoder))
    if scheme.calibrates and not has_own_norms:
        raise UnsupportedError(
            f"The recipe {scheme.name} needs a norm of their own before attention and the MLP, "
            "which this model's checkpoint lacks. Use precision.recipe=dynamic."
        )


def _norms(decoder: parts.Decoder) -> list[tuple[parts.Norm, Linear]]:
    """Each norm that smoothing can change, with a matrix that reads it."""
    pairs = [(decoder.norm, decoder.head)]
    for layer in decoder.layers:
        pairs += [(layer.attention_norm, layer.qkv), (layer.mlp_norm, layer.mlps[0].up)]
    return pairs


def _put_blocks(tensors: Tensors, linear: Linear, blocks: Any) -> None:
    if not isinstance(blocks, Blocks) or blocks.zeros is not None or blocks.order is not None:
        raise UnsupportedError(
            "This recipe makes no plain blocks of integers. Use precision.recipe=smooth."
        )
    tensors |= _split(linear, "weight_packed", blocks.packed.flatten(1).view(torch.int32))
    tensors |= _split(linear, "weight_scale", blocks.scales)
    for name, module in zip(linear.sources, linear.modules, strict=True):
        tensors[f"{name}.weight_shape"] = torch.tensor(module.get_parameter("weight").shape)
        tensors.pop(f"{name}.weight", None)  # a tied head has none


def _put_changed_floats(tensors: Tensors, linear: Linear) -> None:
    if linear.input_scale is not None or linear.output_scale is not None:
        tensors |= _split(linear, "weight", linear.read())


def _put_norm(tensors: Tensors, norm: parts.Norm) -> None:
    tensors[f"{norm.source}.weight"] = norm.weight - norm.offset
    if norm.bias is not None:
        tensors[f"{norm.source}.bias"] = norm.bias


def _split(linear: Linear, part: str, values: torch.Tensor) -> Tensors:
    """Gives each of a stacked matrix's modules its own rows."""
    pieces = values.split([len(module.get_parameter("weight")) for module in linear.modules])
    pairs = zip(linear.sources, pieces, strict=True)
    return {f"{name}.{part}": piece.clone() for name, piece in pairs}


def _config(decoder: parts.Decoder, targets: dict[int, list[str]], scheme: DecoderScheme) -> Any:
    """vLLM fuses q, k and v, and gate and up. They share a type here too, as one matrix."""
    groups = {}
    for number, (bits, names) in enumerate(sorted(targets.items())):
        weights = {"num_bits": bits, "type": "int", "symmetric": True, "dynamic": False}
        weights |= {"strategy": "group", "group_size": scheme.weights_per_block}
        if number == 0:  # by its class, all but the head, which is no Linear in vLLM
            names = ["Linear", *(name for name in names if name in decoder.head.sources)]
        groups[f"group_{number}"] = {"targets": names, "weights": weights, "format": _FORMAT}
    linears = [*decoder.matrices, *(layer.router for layer in decoder.layers if layer.router)]
    quantized = {name for names in targets.values() for name in names}
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for linear in linears for name in linear.sources if name not in quantized],
    }
