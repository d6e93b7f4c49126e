"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

import json
from pathlib import Path

import onnxruntime
import torch

from runner.backends.decoder.conversion import Conversion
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

    conversion, path = Conversion(source, calibration), folder / FILE
    decoder, frequencies = conversion.decoder, conversion.decoder.frequencies
    rotary = None if frequencies is None else Rotary(frequencies.tolist(), decoder.rotary_scale)
    source.channel.stage("exporting to ONNX")
    step_bytes = builder.write(decoder, path, half=False)
    conversion.check(_engine(path, rotary), "ONNX")
    if half or bits:
        quantize = conversion.quantizer(convert, bits, float_head)
        step_bytes = builder.write(decoder, path, half, quantize, recipe != "weight_only")
    (folder / NOTES).write_text(json.dumps({"step_bytes": step_bytes, "rotary": rotary}))


def _engine(path: Path, rotary: Rotary | None) -> Engine:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of each weight
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return Engine(session, "cpu", rotary)
