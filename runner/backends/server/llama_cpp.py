"""optimization=llama_cpp: starts llama-server on a GGUF file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.backends.server import KnownServer, words
from runner.errors import RefusedError
from runner.job import SERVED, Job
from runner.system import machine


@dataclass(frozen=True)
class LlamaCpp(KnownServer):
    precisions = (SERVED, "fp32", "fp16", "bf16", "int8", "int4")  # which the file must hold

    def check_config(self, job: Job) -> None:
        super().check_config(job)
        if not job.model.is_gguf:
            raise RefusedError("llama-server runs a GGUF file. Name one with model.file.")

    def is_offered(self, job: Job) -> bool:
        return job.model.is_gguf

    def flags(self, job: Job, file: Path | None) -> list[str]:
        # Left alone, it counts the machine's cores, whatever a container may use.
        threads = job.hardware.threads or min(machine.usable_cores(), _physical_cores())
        flags = ["--model", str(file), "--threads", str(threads)]
        flags += ["--device", "none"] if job.hardware.device == "cpu" else []
        flags += ["--alias", self.served_name] if self.served_name else []
        # It would copy each idle slot to RAM, for prompts that are never read from there.
        return flags if self.prefix_cache else [*flags, "--cache-ram", "0"]

    def variables(self, job: Job) -> dict[str, str]:
        key = self.api_key()
        return super().variables(job) | ({"LLAMA_API_KEY": key} if key else {})

    def observe(self, job: Job, log: str) -> dict[str, Any]:
        observed: dict[str, Any] = {}
        if system := re.search(r"system_info: n_threads = (\d+)[^|]*\| (.*)", log):
            features = re.findall(r"(\w+) = 1\b", system[2])
            observed = {"threads": int(system[1]), "server_features": " ".join(features)}
        if self._is_on_cpu(job):
            observed["device"] = "cpu"
        return observed

    def doubts(self, observed: dict[str, Any]) -> list[str]:
        features = observed.get("server_features", "AVX2").split()
        if (
            observed.get("device") != "cpu"
            or "AVX2" in features
            or "avx2" not in machine.instruction_sets()
        ):
            return []
        return [
            "This llama-server was built without AVX2, and so is slow. Build llama.cpp "
            "on this machine, and name its llama-server with optimization.command."
        ]

    def _is_on_cpu(self, job: Job) -> bool:
        if job.hardware.device == "cpu":
            return not {"--device", "-dev"} & set(words(self.args))
        listing = machine.output_of(*words(self.command), "--list-devices")
        return listing is not None and set(re.findall(r"^ +(\w+):", listing, re.M)) <= {"BLAS"}


def _physical_cores() -> int:
    import psutil

    return psutil.cpu_count(logical=False) or machine.usable_cores()
