"""What a back end loads: a model that runs requests in a worker."""

from __future__ import annotations

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from runner.errors import UnsupportedError
from runner.models.protocols import WORK, ForwardModel

if TYPE_CHECKING:
    import numpy as np

    from runner.backends.harness import Harness

P = TypeVar("P")


class LoadedModel(ABC):
    """A model that is ready to run. A subclass adds the methods of `runner.models.protocols`."""

    namespace = "numpy"  # of the arrays that `place` and `forward` return
    uses_torch_memory = False  # or else PyTorch's counters miss its GPU memory
    records_shapes = False  # whether each shape of a batch costs a CUDA graph, so that few are best

    def __init__(self, harness: Harness) -> None:
        self.harness, self.job, self.checkpoint = harness, harness.job, harness.checkpoint
        self.xp: Any = importlib.import_module(self.namespace)

    @abstractmethod
    def observe(self) -> dict[str, Any]:
        """Reads back what really ran: `device`, `dtype` and `threads` at least."""

    def as_a(self, protocol: Callable[..., P]) -> P:
        """Returns itself, or raises UnsupportedError. It is slow: call it outside a timed call."""
        if not isinstance(self, cast(type, protocol)):
            raise UnsupportedError(
                f"optimization={self.job.optimization.name} has no {WORK[protocol]}. "
                "Use optimization=eager."
            )
        return cast(P, self)

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Turns a batch's named arrays into what the model takes, before the clock starts."""
        return {name: self.xp.asarray(rows) for name, rows in inputs.items()}

    def place_prompts(self, rows: list[list[int]]) -> Any:
        """As `place`, for token ids of any lengths that `generate` is to get."""
        return rows

    def to_numpy(self, array: Any) -> np.ndarray:
        return array

    def seed(self, seed: int) -> None:  # noqa: B027
        """Runs before each call of `generate`, so that every run samples the same tokens."""

    def forget_prefix(self, kept: int) -> None:  # noqa: B027
        """Lets the next call reuse no more than so many tokens from a prefix cache."""

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:  # noqa: B027
        """Gets a call for each shape before any is timed. A back end that compiles makes them."""

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        """The context that a call of `module` needs, such as autocast."""
        return contextlib.nullcontext()

    @property
    def module(self) -> Any:
        """Something to call as a transformers model is called, for a workload that does so."""
        forward = self.as_a(ForwardModel).forward
        return lambda **inputs: (forward(inputs),)

    def decoder_bytes(self) -> tuple[int, int] | None:
        """The weights that a decode step reads, and the size of one cached value, if known."""
        return None

    def further_expert_bytes(self, rows: int) -> int | None:
        """Of a mixture whose `decoder_bytes` counts one token's experts: what a batch adds."""
        return None
