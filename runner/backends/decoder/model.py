"""A causal model that generates in a graph of our own."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from runner.backends.scheme import DecoderScheme
from runner.backends.stepping import SteppedModel
from runner.errors import UnsupportedError
from runner.job import Data
from runner.tasks.generative import GenerativeTask

LIMIT = "limit.json"  # beside the graph: the most tokens that it takes and why, or null
# Not the built-in prompts, on which an agreement is measured.
_CALIBRATION_TEXTS, _CALIBRATION_COUNT = "comments.csv", 16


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

    def export(self, convert: Callable[..., None], **settings: Any) -> Path:
        """Returns the graph's folder. `convert` also gets `scheme` and `calibration`."""
        from runner.backends.decoder import parts

        parts.check(self.harness.config, self.job.optimization.name)
        scheme = self.scheme
        settings["scheme"] = scheme.identity if scheme else None
        settings["calibration"] = self._calibration() if scheme and scheme.calibrates else []
        return self.harness.export(convert, **settings)

    def _calibration(self) -> list[list[int]]:
        from runner.inputs.reader import Reader
        from runner.models import check_inputs

        task = self.harness.task
        assert isinstance(task, GenerativeTask)
        records = itertools.islice(Reader(Data(), _CALIBRATION_TEXTS), _CALIBRATION_COUNT)
        rows = task.tokenize([task.built_in(record.text) for record in records])
        # A longer row would pass the last position, or change the rotary frequencies.
        positions = self.checkpoint.positions
        limit = check_inputs.limit(self.harness.config, positions)
        return [row[: limit.length if limit else positions] for row in rows]

    def prefill(self, prompts: list[list[int]], new_tokens: int) -> np.ndarray:
        longest = max(map(len, prompts))
        if self.limit and longest + new_tokens > self.limit[0]:
            length, reason = self.limit
            raise UnsupportedError(
                f"optimization={self.job.optimization.name} takes up to {length:,} tokens with "
                f"this model, which has {reason}. The prompt has {longest:,}, and up to "
                f"{new_tokens:,} new ones follow. Use fewer tokens, or optimization=eager."
            )
        return self.engine.prefill(prompts, new_tokens)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        return self.engine.step(tokens)
