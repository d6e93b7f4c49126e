"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

from functools import partial
from pathlib import Path

from runner.backends.decoder.conversion import Conversion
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
    conversion = Conversion(source, calibration)
    source.channel.stage("converting to OpenVINO")
    conversion.check(Engine(Request(builder.build(conversion.decoder))), "OpenVINO")
    quantize = conversion.quantizer(partial(to_blocks, size=block_size), bits, float_head)
    graph.save(builder.build(conversion.decoder, quantize), folder, bf16)
