"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

import json
from pathlib import Path

import onnxruntime
import torch

from runner.backends.decoder import conversion
from runner.backends.decoder.parts import Decoder
from runner.backends.decoder.quantization import Blocks, to_blocks
from runner.backends.harness import Harness
from runner.backends.ort.decoder import builder, rotation
from runner.backends.ort.decoder.engine import NOTES, Engine, Rotary
from runner.backends.ort.model import FILE


def export(
    source: Harness,
    folder: Path,
    half: bool,
    bits: int | None,
    block_size: int,
    float_head: bool,
    recipe: str | None,
    row_bits: int | None,
    calibration: list[list[int]],
) -> None:
    """With `row_bits`, rotated weights have that many bits, and no blocks."""

    def convert(weight: torch.Tensor, bits: int) -> Blocks | rotation.Rotated:
        if recipe != "rotated":
            return to_blocks(weight, bits, block_size)
        return rotation.quantize(weight, row_bits or bits, None if row_bits else block_size)

    path, step_bytes = folder / FILE, 0

    def open_graph(decoder: Decoder) -> Engine:
        nonlocal step_bytes
        step_bytes = builder.write(decoder, path, half=False)
        return _engine(path, _rotary(decoder))

    decoder = conversion.checked_decoder(source, folder, calibration, "ONNX", open_graph)
    if half or bits:
        quantize = conversion.quantizer(decoder, convert, bits, float_head)
        step_bytes = builder.write(decoder, path, half, quantize, recipe != "weight_only")
    (folder / NOTES).write_text(json.dumps({"step_bytes": step_bytes, "rotary": _rotary(decoder)}))


def _rotary(decoder: Decoder) -> Rotary | None:
    if decoder.frequencies is None:
        return None
    return Rotary(decoder.frequencies.tolist(), decoder.rotary_scale)


def _engine(path: Path, rotary: Rotary | None) -> Engine:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of each weight
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return Engine(session, "cpu", rotary)
