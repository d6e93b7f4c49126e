"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

import json
from pathlib import Path
from typing import Any

import onnxruntime

from runner.backends.decoder import conversion
from runner.backends.decoder.parts import Decoder
from runner.backends.harness import Harness
from runner.backends.ort.decoder import builder
from runner.backends.ort.decoder.engine import NOTES, Engine, Rotary
from runner.backends.ort.model import FILE
from runner.backends.scheme import restored


def export(
    source: Harness, folder: Path, half: bool, scheme: Any, calibration: list[list[int]]
) -> None:
    scheme = restored(scheme)
    path, step_bytes = folder / FILE, 0

    def open_graph(decoder: Decoder) -> Engine:
        nonlocal step_bytes
        step_bytes = builder.write(decoder, path, half=False)
        return _engine(path, _rotary(decoder))

    decoder = conversion.checked_decoder(source, folder, scheme, calibration, "ONNX", open_graph)
    if half or scheme:
        int8_activations = bool(scheme and scheme.int8_activations)
        quantize = conversion.quantizer(decoder, scheme)
        step_bytes = builder.write(decoder, path, half, quantize, int8_activations)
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
