"""Builds a causal model's graph, and checks it. Runs in a process of its own."""

from pathlib import Path
from typing import Any

from runner.backends.decoder import conversion
from runner.backends.decoder.parts import Decoder
from runner.backends.harness import Harness
from runner.backends.openvino import graph
from runner.backends.openvino.decoder import builder
from runner.backends.openvino.decoder.engine import Engine
from runner.backends.openvino.library import Request
from runner.backends.scheme import restored


def export(
    source: Harness, folder: Path, bf16: bool, scheme: Any, calibration: list[list[int]]
) -> None:
    scheme = restored(scheme)
    decoder = conversion.checked_decoder(
        source, folder, scheme, calibration, "OpenVINO", _open_graph
    )
    graph.save(builder.build(decoder, conversion.quantizer(decoder, scheme)), folder, bf16)


def _open_graph(decoder: Decoder) -> Engine:
    return Engine(Request(builder.build(decoder)))
