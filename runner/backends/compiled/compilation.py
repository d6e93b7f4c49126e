"""Makes a model's `forward` and `generate` run compiled code."""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from typing import Any

import torch

from runner.backends.compiled.aot import UntraceableError
from runner.backends.compiled.decoding import Decoder
from runner.errors import UnsupportedError, one_line
from runner.system import cache

_FOLDER = "TORCHINDUCTOR_CACHE_DIR"


def check_compiler() -> None:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise UnsupportedError("Compiling needs a C++ compiler. Install g++, or set CXX.")


@contextlib.contextmanager
def settings() -> Iterator[None]:
    """What compiled code is called in."""
    usual = os.environ.get(_FOLDER)
    os.environ[_FOLDER] = str(cache.root() / "inductor")
    try:
        # Past its limit on recompiles, PyTorch would go on in eager mode without a word.
        with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
            yield
    except torch._dynamo.exc.TorchDynamoException as error:
        raise UnsupportedError(f"torch.compile failed: {one_line(error)}") from error
    finally:
        del os.environ[_FOLDER]
        os.environ.update({_FOLDER: usual} if usual else {})


class Compilation:
    """Replaces the two methods, since `generate` on a compiled module would call the plain one."""

    def __init__(self, model: Any, attention: str, identity: Any = None, trains: bool = False):
        self.loop: str | None = None  # whose loop generated last
        self._graphs_at_start, self._plain = _traced_graphs(), model.forward
        # Inductor would turn attention that is spelled out into a fused kernel.
        options: dict[str, Any] = {"pattern_matcher": attention not in ("eager", "math")}
        self._step = torch.compile(self._plain, options=options)
        self._route = self._step
        if not trains:
            self._route = torch.compile(self._plain, dynamic=True, options=options)
        self.decoder = None
        if getattr(model, "can_generate", bool)():
            self.decoder, self._generate = Decoder(model, options, identity), model.generate
            model.generate = self.generate
        model.forward = functools.wraps(self._plain)(lambda *a, **k: self._route(*a, **k))

    @property
    def graphs(self) -> int:
        libraries = len(self.decoder.libraries) if self.decoder else 0
        return _traced_graphs() - self._graphs_at_start + libraries

    def generate(self, *inputs: Any, **arguments: Any) -> Any:
        assert self.decoder
        usual = self._route
        try:
            if len(inputs) < 2 and self.decoder.takes(arguments):
                self.loop, self._route = "runner", self._plain
                try:
                    return self._generate(*inputs, **arguments, custom_generate=self.decoder.loop)
                except UntraceableError:
                    self.decoder.suits_model = False
            self.loop, self._route = "transformers", self._compile_later_steps
            static = {"cache_implementation": "static", "disable_compile": True}
            if arguments.keys() & {"cache", "past_key_values"}:
                static.pop("cache_implementation")
            return self._generate(*inputs, **static | arguments)
        finally:
            self._route = usual

    def _compile_later_steps(self, *given: Any, **inputs: Any) -> Any:
        """Not the first step, whose shape changes with each prompt and which makes the cache."""
        held = inputs.get("past_key_values", inputs.get("cache"))
        is_made = held is not None and getattr(held, "self_attention_cache", held).is_initialized
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        is_later = is_made and ids is not None and ids.shape[1] == 1
        return (self._step if is_later else self._plain)(*given, **inputs)


def _traced_graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])
