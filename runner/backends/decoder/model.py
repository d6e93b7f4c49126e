"""A causal model that generates in a graph of our own."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from runner.backends.decoder.refill import refilling
from runner.backends.scheme import DecoderScheme
from runner.backends.stepping import SteppedModel
from runner.errors import UnsupportedError

LIMIT = "limit.json"  # beside the graph: the most tokens that it takes and why, or null
ORIGINAL_LENGTH = "original_length.json"  # see `Decoder.original_length`


class Steps(Protocol):
    """Runs a graph. See `SteppedModel`. `first_position` lets a check start near the last one."""

    def prefill(
        self, rows: list[list[int]], new_tokens: int, first_position: int = 0
    ) -> np.ndarray: ...

    def step(self, tokens: np.ndarray) -> np.ndarray: ...


class DecoderModel(SteppedModel):
    scheme: DecoderScheme | None

    def use(self, engine: Steps, folder: Path) -> None:
        """Takes the engine that runs the graph in `folder`."""
        self.engine = engine
        self.limit: tuple[int, str] | None = json.loads((folder / LIMIT).read_bytes())
        self.original_length: int | None = json.loads((folder / ORIGINAL_LENGTH).read_bytes())
        self._steps = refilling(engine, self.original_length)

    def export(self, convert: Callable[..., None], **settings: Any) -> Path:
        """Returns the graph's folder. `convert` also gets `scheme` and `calibration`."""
        from runner.backends.decoder import calibration, parts

        parts.check(self.harness.config, self.job.optimization.name)
        scheme = self.scheme
        settings["scheme"] = scheme.identity if scheme else None
        settings["calibration"] = calibration.prompts(self.harness, scheme)
        return self.harness.export(convert, **settings)

    def layer_harms(self) -> dict[str, Any]:
        from runner.backends.decoder import harm

        assert self.scheme, "floats do no harm"
        return harm.of(self.harness, self.scheme)

    def prefill(self, prompts: list[list[int]], new_tokens: int) -> np.ndarray:
        longest = max(map(len, prompts))
        if self.limit and longest + new_tokens > self.limit[0]:
            length, reason = self.limit
            raise UnsupportedError(
                f"optimization={self.job.optimization.name} takes up to {length:,} tokens with "
                f"this model, which has {reason}. The prompt has {longest:,}, and up to "
                f"{new_tokens:,} new ones follow. Use fewer tokens, or optimization=eager."
            )
        return self._steps.prefill(prompts, new_tokens)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        return self._steps.step(tokens)
