"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

from pathlib import Path

from runner.backends.decoder.conversion import Conversion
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
    calibration: list[list[int]],
) -> None:
    conversion = Conversion(source, calibration)
    source.channel.stage("converting to OpenVINO")
    conversion.check(Engine(Request(builder.build(conversion.decoder))), "OpenVINO")
    model = builder.build(conversion.decoder, conversion.quantizer(bits, block_size))
    graph.save(model, folder, bf16)
