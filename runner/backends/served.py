"""What a workload knows of a back end that is a server: `ServedBackend`, and its `Connection`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from runner.backends.interface import Backend, Decoding
from runner.channel import Alone
from runner.inputs.records import Message
from runner.job import Job
from runner.result import Measurement

T = TypeVar("T")
Prompt = str | list[Message] | list[int]
UNKNOWN = "unknown"  # in `observed`, for what a server does not tell


@dataclass(slots=True)
class Reply:
    """One streamed answer. Times are of `time.perf_counter`."""

    sent_at: float
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    ended_at: float = 0.0
    text: str = ""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    has_reasoning: bool = False
    error: str | None = None  # why it failed
    status: int | None = None  # of HTTP


class Connection(ABC):
    """A server that is ready. One that was started for it ends with it."""

    # The local tokenizer's count of a text, for a server that reports no usage.
    count_tokens: Callable[[str], int] | None = None

    @abstractmethod
    def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs `work()`, which may call `send`. It starts over if the server refuses its first
        request for an extension to OpenAI's API, which later requests then leave out."""

    @abstractmethod
    async def send(
        self, prompt: Prompt, decoding: Decoding, on_first_token: Callable[[], None] | None = None
    ) -> Reply:
        """A request that fails gives a reply with an `error`. Raises JobError if all would."""

    @abstractmethod
    def begin_timing(self) -> None:
        """Makes `report` leave out the replies up to now."""

    @abstractmethod
    def report(self, has_new_prompts: bool = False) -> Measurement:
        """What the server says of itself, what its replies have shown, and the memory peaks.

        `has_new_prompts` tells that no prompt can have been in a prefix cache.
        """


@dataclass(frozen=True)
class ServedBackend(Backend):
    modes = ("generate",)
    is_served = True

    @abstractmethod
    def connect(self, job: Job, channel: Alone) -> Connection:
        """Starts the server if the job is to, and waits until it is ready."""

    @abstractmethod
    def preflight(self, job: Job, channel: Alone) -> None:
        """Raises JobError for what can be told quickly, with no server started."""


def backend_of(job: Job) -> ServedBackend:
    assert isinstance(job.optimization, ServedBackend)
    return job.optimization
