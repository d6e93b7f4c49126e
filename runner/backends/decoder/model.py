"""A causal model that generates in a graph of our own."""

import inspect
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from runner.backends import check_inputs
from runner.backends.check_inputs import Limit
from runner.backends.stepping import SteppedModel
from runner.errors import UnsupportedError
from runner.inputs.texts import Texts
from runner.job import Data

LIMIT = "limit.json"  # beside the graph: its `Limit`, or null
_BITS = {"int8": 8, "int4": 4}
_BLOCK_SIZE = 32
# Not the built-in prompts, on which an agreement is measured.
_CALIBRATION_TEXTS, _CALIBRATION_COUNT = "comments.csv", 16


class Steps(Protocol):
    """Runs a graph. See `SteppedModel`. `first_position` lets a check start near the last one."""

    def prefill(
        self, rows: list[list[int]], new_tokens: int, first_position: int = 0
    ) -> np.ndarray: ...

    def step(self, tokens: np.ndarray) -> np.ndarray: ...


class DecoderModel(SteppedModel):
    def use(self, engine: Steps, folder: Path) -> None:
        """Takes the engine that runs the graph in `folder`."""
        limit = json.loads((folder / LIMIT).read_bytes())
        self.engine, self._limit = engine, Limit(*limit) if limit else None

    def check_convertible(self) -> None:
        from runner.backends.decoder import parts

        name = self.job.optimization.name
        if self.job.model.file:
            raise UnsupportedError(
                f"optimization={name} builds a decoder's graph itself. Unset model.file, or use "
                "optimization=optimum."
            )
        parts.check(self.harness.config, name)

    @property
    def block_size(self) -> int:
        return self.job.precision.block_size or _BLOCK_SIZE

    def choose_recipe(self, recipes: list[str]) -> str | None:
        """The first is the default. A model in floats has none."""
        if not self.job.precision.quantized:
            return None
        if (recipe := self.job.precision.recipe or recipes[0]) not in recipes:
            raise UnsupportedError(
                f"optimization={self.job.optimization.name} cannot generate with {recipe} here. "
                f"Set precision.recipe to {' or '.join(recipes)}."
            )
        self.harness.measurement.observed["recipe"] = recipe
        return recipe

    def export(
        self, convert: Callable[..., None], recipe: str | None, /, *more: Path, **settings: Any
    ) -> Path:
        """`convert` gets `bits`, `block_size`, `float_head` and `calibration` too."""
        folders = (Path(__file__).parent, Path(inspect.getfile(convert)).parent)
        sources = [path for folder in folders for path in sorted(folder.glob("*.py"))]
        sources += check_inputs.GENERATOR_SOURCES
        settings |= {"bits": _BITS.get(self.job.precision.format), "block_size": self.block_size}
        settings["float_head"] = bool(self.job.precision.float_head)
        settings["calibration"] = self._calibration() if recipe in ("smooth", "rotated") else []
        return self.harness.export(convert, *sources, *more, **settings)

    def _calibration(self) -> list[list[int]]:
        task: Any = self.harness.task
        records = itertools.islice(Texts(Data(), _CALIBRATION_TEXTS), _CALIBRATION_COUNT)
        rows = task.tokenize([task.built_in(record.text) for record in records])
        # A longer row would pass the last position, or change the rotary frequencies.
        positions = self.checkpoint.positions
        limit = check_inputs.limit(self.harness.config, positions)
        return [row[: limit.length if limit else positions] for row in rows]

    def prefill(self, prompts: list[list[int]], new_tokens: int) -> np.ndarray:
        longest = max(map(len, prompts))
        if self._limit and longest + new_tokens > self._limit.length:
            raise UnsupportedError(
                f"optimization={self.job.optimization.name} takes up to {self._limit.length:,} "
                f"tokens with this model, which has {self._limit.reason}. The prompt has "
                f"{longest:,}, and up to {new_tokens:,} new ones follow. Use fewer tokens, or "
                "optimization=eager."
            )
        return self.engine.prefill(prompts, new_tokens)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        return self.engine.step(tokens)
