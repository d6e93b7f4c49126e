"""A causal model that generates in our own kernels."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.backends import scheme_choice
from runner.backends.decoder.model import DecoderModel
from runner.backends.decoder.row import DecoderRow
from runner.backends.harness import Harness
from runner.backends.native.engine import Engine
from runner.backends.scheme import NATIVE_DECODER
from runner.errors import UnsupportedError
from runner.system import profiling


class NativeDecoder(DecoderModel):
    engine: Engine

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        if harness.device.is_cuda:
            raise UnsupportedError(
                "optimization=native has no CUDA. Use hardware=cpu, or optimization=compile."
            )
        harness.device.rest_torch()
        if not harness.is_draft:
            harness.channel.profiler = self._profile
        self.scheme = scheme_choice.choose(harness, NATIVE_DECODER)
        folder = harness.exported or self._export()
        harness.channel.stage("loading the model")
        with harness.timed("load_s"):
            self.use(Engine(folder, harness.device.threads), folder)
        notes = self.engine.notes
        metrics = harness.measurement.metrics
        metrics["weights_bytes"] = sum(notes["bytes_by_dtype"].values())
        metrics["bits_per_weight"] = 8 * metrics["weights_bytes"] / notes["stored_values"]
        if self.scheme:
            harness.record_quantized(*notes["parameters"])

    def _export(self) -> Path:
        from runner.backends.native import builder, compiler

        return self.export(builder.export, kernels=compiler.identity())

    def observe(self) -> dict[str, Any]:
        notes = self.engine.notes
        observed = {
            "engine": f"native {self.engine.build}",
            "device": "cpu",
            "threads": self.engine.team.threads,
            "dtype": "float32",
            "attention": "native",
            "bytes_by_dtype": notes["bytes_by_dtype"],
            "quantized_layers": notes["quantized_layers"],
        }
        if self.scheme:
            observed["quantization"] = next(
                name for name in ("int4", "int8", "int10") if name in notes["bytes_by_dtype"]
            )
            observed["block_size"] = notes["block_size"]
        return observed

    def decoder_bytes(self) -> tuple[int, int]:
        notes = self.engine.notes
        return notes["size"] - sum(notes["expert_bytes"]) + notes["token_expert_bytes"], 4

    def further_expert_bytes(self, rows: int) -> int:
        return self.engine.expert_reads.further_bytes(rows)

    def _profile(self, calls: Callable[[], None], folder: Path) -> None:
        team = self.engine.team
        team.restart_clocks()
        start = time.perf_counter()
        calls()
        seconds = time.perf_counter() - start
        phases = team.seconds_by_phase() | {"Python": seconds - team.seconds}
        times_us = {(name, name): round(1e6 * own) for name, own in phases.items()}
        profiling.save_totals(times_us, team.passes, folder)


class NativeRow(DecoderRow, NativeDecoder):
    """For a draft or a prefix cache."""

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        self.use_costs(checking=0.03, token=0.2 if self.engine.build == "avx2" else 0.045)
        if self._draft:
            assert isinstance(self._draft, NativeRow)
            self._draft.engine.team = self.engine.team  # two would spin against each other
