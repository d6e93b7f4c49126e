"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from runner.backends.harness import Harness
from runner.backends.ort.decoder import builder, parts, quantization
from runner.backends.ort.decoder.engine import Engine, Rotary
from runner.errors import UnsupportedError

FILE, NOTES = "model.onnx", "notes.json"
_PROMPTS, _TARGETS = [[5, 9, 14, 7, 11, 6, 13], [4, 16, 3]], [[8, 12, 10], [15, 5, 9]]


def export(
    source: Harness,
    folder: Path,
    half: bool,
    bits: int | None,
    block_size: int,
    int8_activations: bool,
    calibration: list[list[int]],
) -> None:
    """With `calibration`, the weights are smoothed before they are quantized."""
    source.load()
    expected = source.loaded.teacher_force(source.loaded.place_prompts(_PROMPTS), _TARGETS)
    decoder, path = parts.read(source.model), folder / FILE
    if calibration:
        source.channel.stage("calibrating")
        quantization.smooth(decoder, source.model, calibration)
    frequencies = decoder.frequencies
    rotary = None if frequencies is None else Rotary(frequencies.tolist(), decoder.rotary_scale)

    def quantize(linear: parts.Linear) -> quantization.Blocks | None:
        own = 8 if linear is decoder.head else bits  # the head's errors reach the logits whole
        if not (bits and own):
            return None
        return quantization.to_blocks(linear.weight, own, block_size, int8_activations)

    source.channel.stage("exporting to ONNX")
    step_bytes = builder.write(decoder, path, half=False)
    _check(np.stack(expected), path, rotary)
    if half or bits:
        step_bytes = builder.write(decoder, path, half, quantize)
    (folder / NOTES).write_text(json.dumps({"step_bytes": step_bytes, "rotary": rotary}))


def _check(expected: np.ndarray, path: Path, rotary: Any) -> None:
    """A config can switch on what the graph lacks, so compare its logits with PyTorch's."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of each weight
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    engine, fed = Engine(session, "cpu", rotary), np.array(_TARGETS).T
    steps = [engine.prefill(_PROMPTS, len(fed)).copy()]
    steps += [engine.step(tokens).copy() for tokens in fed[:-1]]
    if not np.isfinite(expected).all():
        raise UnsupportedError("The model gives NaN or infinity in FP32, so no export is checked.")
    if not np.allclose(np.stack(steps, 1), expected, atol=1e-3 * np.abs(expected).max()):
        raise UnsupportedError(
            "The ONNX graph gives other logits than the model. Use optimization=eager."
        )
