"""optimization=llama_cpp: starts llama-server on a GGUF file."""

import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from runner.backends import served
from runner.backends.server import words
from runner.backends.server.fields import HONOURED, LLAMA_CPP
from runner.backends.server.known import KnownServer
from runner.errors import RefusedError, UnsupportedError
from runner.job import SERVED, Job, Model
from runner.result import Measurement
from runner.system import machine

CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
_SLOTS_AT_A_RATE, _MAX_SLOTS = 16, 256  # llama.cpp has no more sequences than that
_MIN_CONTEXT = 256  # llama.cpp rounds a slot's context up to a multiple of this
# The name in llama.cpp's system info of each CPU flag that its kernels use.
_VECTOR_FEATURES = {
    **{"avx": "AVX", "avx2": "AVX2", "fma": "FMA", "f16c": "F16C", "avx_vnni": "AVX_VNNI"},
    **{"avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI", "avx512_bf16": "AVX512_BF16"},
    **{"amx_int8": "AMX_INT8", "asimd": "NEON", "asimddp": "DOTPROD", "i8mm": "MATMUL_INT8"},
}


@dataclass(frozen=True)
class LlamaCpp(KnownServer):
    cache_type: CacheType | None = None

    key_flags: ClassVar[dict[str, tuple[str, ...]]] = {
        "slots": ("--parallel", "-np"),
        "context": ("--ctx-size", "-c"),
        "cache_type": ("--cache-type-k", "-ctk", "--cache-type-v", "-ctv"),
        "batch_tokens": ("--batch-size", "-b", "--ubatch-size", "-ub"),
        "draft": ("--spec-type", "--spec-draft-model", "--model-draft", "-md"),
    }
    key_values: ClassVar[dict[str, list[Any]]] = {
        "slots": [4],
        "cache_type": [None, "q8_0", "q4_0"],
        "batch_tokens": [32, 128, None, 2048],  # its own computes 512 at once
        "draft": [None, "lookup"],
    }
    precisions = (SERVED, "fp32", "fp16", "bf16", "int8", "int4")  # which the file must hold
    decoding_settings = HONOURED[LLAMA_CPP]
    needs_gguf = True

    @property
    def sizes_context(self) -> bool:
        return not (self.context or self._given("context"))

    def with_context(self, tokens: int) -> Self:
        # A power of two, so that ever longer prompts start it again only a few times.
        return dataclasses.replace(self, context=1 << (tokens - 1).bit_length())

    def check_config(self, job: Job) -> None:
        super().check_config(job)
        if not (job.model.is_gguf or job.model.name):
            raise RefusedError("llama-server runs a GGUF file. Name one with model.file.")

    def check(self, job: Job) -> None:
        super().check(job)
        if self.draft not in (None, "lookup") and not Model(file=self.draft).local_file:
            raise UnsupportedError(
                "llama-server drafts by lookup, or with another GGUF file. Set optimization.draft "
                "to one of those."
            )

    def is_offered(self, job: Job) -> bool:
        return job.model.is_gguf

    def flags(self, job: Job, file: Path | None) -> list[str]:
        import psutil

        # Left alone, it counts the machine's cores, whatever a container may use.
        usable = machine.usable_cores()
        threads = job.hardware.threads or min(usable, psutil.cpu_count(logical=False) or usable)
        flags = ["--model", str(file), "--threads", str(threads)]
        flags += self._sizes(job)
        batch_tokens = self.batch_tokens
        if route := served.route_of(job):
            flags.append(f"--{route}")
            # An encoder takes a whole input in one batch.
            batch_tokens = batch_tokens or self.context or _MIN_CONTEXT
        if batch_tokens:
            flags += ["--batch-size", str(batch_tokens), "--ubatch-size", str(batch_tokens)]
        if self.cache_type:
            flags += ["--cache-type-k", self.cache_type, "--cache-type-v", self.cache_type]
        if draft_file := Model(file=self.draft).local_file:
            flags += ["--spec-type", "draft-simple", "--model-draft", str(draft_file)]
        elif self.draft:
            flags += ["--spec-type", "ngram-simple"]
        flags += ["--device", "none"] if job.hardware.device == "cpu" else []
        flags += ["--alias", self.served_name] if self.served_name else []
        # It would copy each idle slot to RAM, for prompts that are never read from there.
        return flags if self.prefix_cache else [*flags, "--cache-ram", "0"]

    def _sizes(self, job: Job) -> list[str]:
        """Left alone, it has 4 slots, and sets aside a cache for all of the model's positions."""
        flags, given = [], self._given("slots")
        if given.isdigit() and int(given):
            slots = int(given)
        else:
            at_once = job.get("workload.concurrency") or job.get("workload.batch_size")
            slots = self.slots or min(at_once or _SLOTS_AT_A_RATE, _MAX_SLOTS)
            flags += ["--parallel", str(slots)]
        if not self._given("context"):
            blocks = math.ceil((self.context or _MIN_CONTEXT) / _MIN_CONTEXT)
            flags += ["--ctx-size", str(slots * blocks * _MIN_CONTEXT)]
        elif not given:  # as with its own 4 slots, one request may take all of that context
            flags += ["--kv-unified"]
        return flags

    def variables(self, job: Job) -> dict[str, str]:
        key = self.api_key()
        return super().variables(job) | ({"LLAMA_API_KEY": key} if key else {})

    def observe(self, job: Job, log: str) -> Measurement:
        report, features = Measurement(), features_in(log)
        if threads := re.search(r"system_info: n_threads = (\d+)", log):
            report.observed = {"threads": int(threads[1]), "server_features": " ".join(features)}
        if not self._is_on_cpu(job):
            return report
        report.observed["device"] = "cpu"
        if threads and (missing := missing_features(features, machine.instruction_sets())):
            report.warn(
                f"This llama-server was built without {', '.join(missing)}, and so is slow. Build "
                "llama.cpp on this machine, and name its llama-server with optimization.command."
            )
        return report

    def _is_on_cpu(self, job: Job) -> bool:
        if job.hardware.device == "cpu":
            return not {"--device", "-dev"} & set(words(self.args))
        listing = machine.output_of(*words(self.command), "--list-devices")
        return listing is not None and set(re.findall(r"^ +(\w+):", listing, re.M)) <= {"BLAS"}


def features_in(log: str) -> list[str]:
    """What the build says it uses, in the system info that it logs as it starts."""
    line = re.search(r"system_info: .*", log)
    return re.findall(r"\b([A-Z][A-Z\d_]*) = 1\b", line[0]) if line else []


def missing_features(features: list[str], cpu_flags: list[str]) -> list[str]:
    """The vector instructions that the CPU has, and the build does not use."""
    needed = [name for flag, name in _VECTOR_FEATURES.items() if flag in cpu_flags]
    if "AVX512_VNNI" in features:  # its kernels then have no use for the narrower kind
        needed = [name for name in needed if name != "AVX_VNNI"]
    return [name for name in needed if name not in features]
