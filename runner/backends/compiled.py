"""A transformers model, run through torch.compile."""

import functools
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from runner import cache
from runner.backends.pytorch import Eager
from runner.errors import JobError, UnsupportedError, one_line


class Compiled(Eager):
    _graphs_when_primed: int | None = None

    def load(self, task: str) -> None:
        if self.job.precision.quantized:
            raise UnsupportedError("bitsandbytes layers are not compiled. Use optimization=eager.")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache.root() / "inductor")
        super().load(task)
        # Past its limit on recompiles, PyTorch would go on in eager mode without a word.
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        self._graphs_at_start = _graphs()
        if self.job.workload.mode == "generate":
            self._compile_decode_step()
        elif self.job.workload.mode == "train":
            self.model.forward = torch.compile(self.model.forward)
        else:
            # Freezing lets the CPU's kernels repack the weights once.
            options: dict[str, Any] = {"freezing": not self.device.is_cuda}
            self.model.forward = torch.compile(self.model.forward, dynamic=True, options=options)

    def _compile_decode_step(self) -> None:
        """`generate` on a compiled model would call the plain one, so replace `forward` itself."""
        plain, compiled = self.model.forward, torch.compile(self.model.forward)

        @functools.wraps(plain)
        def forward(**inputs: Any) -> Any:
            # Not the first step, whose shape changes with each prompt and which makes the cache.
            held = inputs.get("past_key_values", inputs.get("cache"))
            is_made = (
                held is not None and getattr(held, "self_attention_cache", held).is_initialized
            )
            ids = inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"]
            is_later = is_made and ids.shape[1] == 1
            return (compiled if is_later else plain)(**inputs)

        self.model.forward = forward
        self.generation_settings = {"cache_implementation": "static", "disable_compile": True}

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:
        self.found.metrics["compile_s"] = 0.0
        for call in calls:
            self.channel.progress("compiling")
            before, start = _graphs(), time.perf_counter()
            try:
                call()
            except torch._dynamo.exc.TorchDynamoException as error:
                raise UnsupportedError(f"torch.compile failed: {one_line(error)}") from error
            self.device.synchronize()
            if _graphs() > before:
                self.found.metrics["compile_s"] += time.perf_counter() - start
        self._graphs_when_primed = _graphs()

    def observe(self) -> dict[str, Any]:
        graphs = _graphs() - self._graphs_at_start
        if self._graphs_when_primed is not None:
            if not graphs:
                raise JobError(
                    "Nothing was compiled. Unset TORCHDYNAMO_DISABLE; to generate, ask for at "
                    "least 2 new tokens."
                )
            if _graphs() > self._graphs_when_primed:
                self.warn("A graph was compiled after the set-up, so the times may include that.")
        return super().observe() | {"compiled_graphs": graphs}


def _graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])
