"""A causal model that generates in a graph of our own."""

import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.backends.stepping import SteppedModel
from runner.errors import UnsupportedError
from runner.inputs.texts import Texts
from runner.job import Data

if TYPE_CHECKING:
    from runner.backends.decoder.conversion import Steps

_BITS = {"int8": 8, "int4": 4}
_BLOCK_SIZE = 32
# Not the built-in prompts, on which an agreement is measured.
_CALIBRATION_TEXTS, _CALIBRATION_COUNT = "comments.csv", 16


class DecoderModel(SteppedModel):
    engine: "Steps"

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
        settings |= {"bits": _BITS.get(self.job.precision.format), "block_size": self.block_size}
        settings["float_head"] = bool(self.job.precision.float_head)
        settings["calibration"] = self._calibration() if recipe in ("smooth", "rotated") else []
        return self.harness.export(convert, *sources, *more, **settings)

    def _calibration(self) -> list[list[int]]:
        task: Any = self.harness.task
        records = itertools.islice(Texts(Data(), _CALIBRATION_TEXTS), _CALIBRATION_COUNT)
        return list(task.tokenize([task.built_in(record.text) for record in records], 1))

    def prefill(self, prompts: list[list[int]], new_tokens: int) -> np.ndarray:
        return self.engine.prefill(prompts, new_tokens)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        return self.engine.step(tokens)
