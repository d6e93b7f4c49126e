"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

from functools import partial
from pathlib import Path

from runner.backends.decoder import conversion
from runner.backends.decoder.parts import Decoder
from runner.backends.decoder.quantization import to_blocks
from runner.backends.harness import Harness
from runner.backends.openvino import graph
from runner.backends.openvino.decoder import builder
from runner.backends.openvino.decoder.engine import Engine
from runner.backends.openvino.library import Request


def export(
    source: Harness,
    folder: Path,
    bf16: bool,
    bits: int | None,
    block_size: int,
    float_head: bool,
    calibration: list[list[int]],
) -> None:
    decoder = conversion.checked_decoder(source, folder, calibration, "OpenVINO", _open_graph)
    quantize = conversion.quantizer(decoder, partial(to_blocks, size=block_size), bits, float_head)
    graph.save(builder.build(decoder, quantize), folder, bf16)


def _open_graph(decoder: Decoder) -> Engine:
    return Engine(Request(builder.build(decoder)))
