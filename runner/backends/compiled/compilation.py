"""Makes a model's `forward` and `generate` run compiled code."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from runner.backends.compiled import check_compiler
from runner.backends.compiled.aot import Library, Origin, UntraceableError
from runner.backends.compiled.decoding import Decoder, takes_static_cache
from runner.errors import UnsupportedError, one_line
from runner.system import cache

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_MAX_GRAPHS = 64  # of one function


@contextlib.contextmanager
def settings() -> Iterator[None]:
    """The context that compiled code must be called in."""
    previous = os.environ.get(_CACHE_VARIABLE)
    cache.claim(folder := cache.root() / "inductor")
    # Inductor's keys leave out the vector width, which its code is written for.
    for_cpu = folder / torch.backends.cpu.get_cpu_capability().lower()
    os.environ[_CACHE_VARIABLE], before = str(for_cpu), _compiles()
    try:
        # Past its limit on recompiles, PyTorch would silently fall back to eager mode.
        limits = {"recompile_limit": _MAX_GRAPHS, "fail_on_recompile_limit_hit": True}
        with torch._dynamo.config.patch(limits):
            yield
    except torch._dynamo.exc.FailOnRecompileLimitHit as error:
        raise UnsupportedError(
            f"This model compiles anew for over {_MAX_GRAPHS} shapes of these inputs. Give inputs "
            "of fewer sizes, or use optimization=eager."
        ) from error
    except torch._dynamo.exc.TorchDynamoException as error:
        raise UnsupportedError(f"torch.compile failed: {one_line(error)}") from error
    finally:
        if _compiles() != before:
            cache.record(folder)
        del os.environ[_CACHE_VARIABLE]
        if previous:
            os.environ[_CACHE_VARIABLE] = previous


class Compilation:
    """Patches both methods, since `generate` on a compiled module calls the eager `forward`."""

    def __init__(
        self,
        model: Any,
        attention: str,
        origin: Origin | None = None,
        trains: bool = False,
        records_shapes: bool = False,
    ) -> None:
        """With `records_shapes`, `forward` replays CUDA graphs, and overwrites its last output."""
        check_compiler()
        self.loop: str | None = None  # the decode loop that ran last: runner or transformers
        self._eager_calls = self._compiled_calls = 0  # in the last run of transformers' loop
        self._graphs_at_start, self.eager_forward = _traced_graphs(), model.forward
        # Inductor's pattern matcher would turn eager or math attention into a fused kernel.
        options: dict[str, Any] = {"pattern_matcher": attention not in ("eager", "math")}
        self._step = torch.compile(self.eager_forward, options=options)
        self._route = self._step
        if not trains:
            recorded = options | {"triton.cudagraphs": True} if records_shapes else options
            self._route = torch.compile(self.eager_forward, dynamic=True, options=recorded)
        self.decoder = None
        if getattr(model, "can_generate", bool)():
            if not takes_static_cache(model):  # its cache grows at each step
                self._step = self._route
            self.decoder, self._generate = Decoder(model, options, origin), model.generate
            model.generate = self.generate
        model.forward = functools.wraps(self.eager_forward)(lambda *a, **k: self._route(*a, **k))

    @property
    def graphs(self) -> int:
        libraries = len(self.decoder.libraries) if self.decoder else 0
        return _traced_graphs() - self._graphs_at_start + libraries

    def generate(self, *inputs: Any, **arguments: Any) -> Any:
        assert self.decoder
        previous = self._route
        try:
            if len(inputs) < 2 and self.decoder.supports(arguments):
                self.loop, self._route = "runner", self.eager_forward
                try:
                    return self._generate(*inputs, **arguments, custom_generate=self.decoder.loop)
                except UntraceableError:
                    self.decoder.supports_model = False
            self.loop, self._route = "transformers", self._compile_later_steps
            defaults: dict[str, Any] = {"disable_compile": True}
            has_cache = arguments.keys() & {"cache", "past_key_values"}
            if takes_static_cache(self.decoder.model) and not has_cache:
                defaults["cache_implementation"] = "static"
            self._eager_calls = self._compiled_calls = 0
            output = self._generate(*inputs, **defaults | arguments)
            if self._eager_calls > 1 and not self._compiled_calls:
                raise UnsupportedError(
                    "This model has no decode step over a plain cache of keys and values, which "
                    "is what gets compiled. Use optimization=eager."
                )
            return output
        finally:
            self._route = previous

    def _compile_later_steps(self, *args: Any, **inputs: Any) -> Any:
        """Runs the prefill eagerly, since it creates the cache and each prompt has a new shape."""
        kv_cache = inputs.get("past_key_values", inputs.get("cache"))
        kv_cache = getattr(kv_cache, "self_attention_cache", kv_cache)
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        if getattr(kv_cache, "is_initialized", False) and ids is not None and ids.shape[1] == 1:
            self._compiled_calls += 1
            return self._step(*args, **inputs)
        self._eager_calls += 1
        return self.eager_forward(*args, **inputs)


def _compiles() -> tuple[int, int]:
    return _traced_graphs(), Library.built


def _traced_graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])
