"""What a workload knows of a back end that is a server: `ServedBackend`, and its `Connection`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from runner.backends.decoding import Decoding
from runner.backends.interface import Backend
from runner.channel import Alone
from runner.inputs import chats, media
from runner.job import Job
from runner.result import Measurement

T = TypeVar("T")
Prompt = str | list[int] | dict[str, Any]  # a text, its tokens, or what `chats.request` returns
# Gets each new text. Where the answer ends in it, returns the part that belongs to the answer.
EndFinder = Callable[[str], str | None]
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
    token_events: int = 0  # from the first text on
    hidden_tokens: int = 0  # of `output_tokens`, those that came before the first text
    has_reasoning: bool = False
    has_tool_calls: bool = False
    has_empty_start: bool = False  # whether the events or the counts show unshown thinking
    is_cut: bool = False  # whether the client ended it, at a stop string
    error: str | None = None  # why it failed
    status: int | None = None  # of HTTP
    retry_after_s: float | None = None

    @property
    def is_parsed(self) -> bool:
        """Whether the server has taken the model's text apart."""
        return self.has_reasoning or self.has_tool_calls or self.has_empty_start

    @property
    def later_tokens(self) -> int:
        """Those after the first text, which is taken to hold as many as the usual event does."""
        if self.has_tool_calls:  # the server has held back an unknown number, as the call's syntax
            return self.token_events - 1
        tokens, events = (self.output_tokens or 0) - self.hidden_tokens, max(1, self.token_events)
        # Rounded down from three quarters on, since an end token has no text.
        return max(0, tokens - max(1, int(tokens / events + 0.25)))


class Connection(ABC):
    """A server that is ready. One that was started for it ends with it."""

    @abstractmethod
    def use_checkpoint(self, checkpoint: Any) -> None:
        """Gives it the end tokens, and a tokenizer for a server that does not count."""

    @abstractmethod
    def check_decoding(self, decoding: Decoding) -> None:
        """Raises UnsupportedError, with the name of what this server would not apply."""

    @abstractmethod
    def make_room(self, prompts: Iterable[Prompt], new_tokens: int) -> None:
        """Sizes the context of a server that leaves that to the job. It may start it again."""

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


def with_image_urls(request: dict[str, Any]) -> dict[str, Any]:
    """Takes what `chats.request` returns, and sends each image as OpenAI's API does."""

    def as_url(part: dict[str, str]) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": media.data_url(part)}}

    return request | {"messages": chats.map_images(request["messages"], as_url)}


def has_images(prompt: Prompt) -> bool:
    """Takes a prompt as it is sent."""
    turns = prompt["messages"] if isinstance(prompt, dict) else ()
    contents = (turn["content"] for turn in turns if isinstance(turn["content"], list))
    return any(part["type"] == "image_url" for content in contents for part in content)


def mismatches(observed: dict[str, Any], config: Any) -> list[str]:
    """Warnings for a server whose model is not that of `config`. llama-server tells its sizes."""
    told, config = observed["server"], config.get_text_config()
    sizes = {"n_vocab": "vocab_size", "n_embd": "hidden_size"}
    return [
        f"The server holds another model than model.name: its {own} is {told[key]}, and not "
        f"{getattr(config, own)}."
        for key, own in sizes.items()
        if key in told and told[key] != getattr(config, own, told[key])
    ][:1]


def backend_of(job: Job) -> ServedBackend:
    assert isinstance(job.optimization, ServedBackend)
    return job.optimization
