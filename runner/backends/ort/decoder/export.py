"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

import json
from pathlib import Path

import onnxruntime

from runner.backends.decoder.conversion import Conversion
from runner.backends.harness import Harness
from runner.backends.ort.decoder import builder, rotation
from runner.backends.ort.decoder.engine import Engine, Rotary

FILE, NOTES = "model.onnx", "notes.json"


def export(
    source: Harness,
    folder: Path,
    half: bool,
    bits: int | None,
    block_size: int,
    int8_activations: bool,
    rotated_bits: int | None,
    calibration: list[list[int]],
) -> None:
    conversion, path = Conversion(source, calibration), folder / FILE
    decoder, frequencies = conversion.decoder, conversion.decoder.frequencies
    rotary = None if frequencies is None else Rotary(frequencies.tolist(), decoder.rotary_scale)
    source.channel.stage("exporting to ONNX")
    step_bytes = builder.write(decoder, path, half=False)
    conversion.check(_engine(path, rotary), "ONNX")
    if rotated_bits:
        step_bytes = builder.write(
            decoder, path, half, lambda linear: rotation.quantize(linear.weight, rotated_bits)
        )
    elif half or bits:
        quantize = conversion.quantizer(bits, block_size)
        step_bytes = builder.write(decoder, path, half, quantize, int8_activations)
    (folder / NOTES).write_text(json.dumps({"step_bytes": step_bytes, "rotary": rotary}))


def _engine(path: Path, rotary: Rotary | None) -> Engine:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of each weight
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return Engine(session, "cpu", rotary)
