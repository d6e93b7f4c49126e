"""optimization=vllm: starts `vllm serve`. Written from vLLM's documentation and source."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from runner.backends.server.fields import HONOURED, VLLM
from runner.backends.server.known import KnownServer
from runner.errors import RefusedError, UnsupportedError
from runner.job import DTYPE_NAMES, SERVED, Job
from runner.models.files import Files
from runner.result import Measurement

_DRAFT_TOKENS = 4


@dataclass(frozen=True)
class Vllm(KnownServer):
    key_flags: ClassVar[dict[str, tuple[str, ...]]] = {
        "slots": ("--max-num-seqs", "--max_num_seqs"),
        "context": ("--max-model-len", "--max_model_len"),
        "cache_type": ("--kv-cache-dtype", "--kv_cache_dtype"),
        "batch_tokens": ("--max-num-batched-tokens", "--max_num_batched_tokens"),
        "draft": ("--speculative-config", "--speculative_config", "-sc"),
    }
    key_values: ClassVar[dict[str, list[Any]]] = {
        "slots": [None],
        "cache_type": [None, "fp8"],
        "batch_tokens": [512, None, 16384],  # its own lies between, and depends on the GPU
        "draft": [None, "lookup"],
    }
    precisions = (SERVED, *DTYPE_NAMES)
    decoding_settings = HONOURED[VLLM]

    def check_config(self, job: Job) -> None:
        super().check_config(job)
        if not job.model.name:
            raise RefusedError("vllm serve needs a model. Name one with model.name.")

    def check(self, job: Job) -> None:
        super().check(job)
        if job.model.subfolder:
            raise UnsupportedError("vLLM takes no model.subfolder. Name that folder itself.")

    def flags(self, job: Job, file: Path | None) -> list[str]:
        model = job.model
        name = str(model.folder or model.name)
        has_tokenizer = file and not Files(model).is_gguf_only
        values: dict[str, Any] = {
            "--tokenizer": model.tokenizer or (has_tokenizer and name),
            "--revision": model.revision,
            "--served-model-name": self.served_name,
            "--dtype": DTYPE_NAMES.get(job.precision.format),
        }
        for key, (flag, *_) in self.key_flags.items():
            values[flag] = self._speculation() if key == "draft" else getattr(self, key)
        flags = [word for flag, value in values.items() if value for word in (flag, str(value))]
        flags += ["--trust-remote-code"] if model.trust_remote_code else []
        return [str(file or name), *flags, "--enable-prompt-tokens-details"]

    def _speculation(self) -> str | None:
        if not self.draft:
            return None
        source = {"method": "ngram"} if self.draft == "lookup" else {"model": self.draft}
        return json.dumps(source | {"num_speculative_tokens": _DRAFT_TOKENS})

    def variables(self, job: Job) -> dict[str, str]:
        variables = super().variables(job) | {"VLLM_NO_USAGE_STATS": "1"}
        if threads := job.hardware.threads:
            # Bound to cores, its CPU back end would set the number of threads itself.
            variables |= {"OMP_NUM_THREADS": str(threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        return variables | ({"VLLM_API_KEY": key} if (key := self.api_key()) else {})

    def observe(self, job: Job, log: str) -> Measurement:
        """Its engine logs its config as it starts."""
        patterns = {
            "dtype": r", dtype=torch\.(\w+)",
            "quantization": r", quantization=(?!None)([\w-]+)",
            "device": r", device_config=(\w+)",
        }
        logged = {key: m[1] for key, text in patterns.items() if (m := re.search(text, log))}
        asked = DTYPE_NAMES.get(job.precision.format)
        ran = logged.get("quantization") or logged.get("dtype", asked)
        if asked and ran != asked:
            raise UnsupportedError(f"vLLM runs this model in {ran}, not {asked}. Unset precision.")
        return Measurement(observed=logged)
