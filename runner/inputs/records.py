"""One input of a model, with its label or its reference answers."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

Message = dict[str, Any]  # `role` and `content`, as in OpenAI's API
# Messages, or a dict of `messages` with their `tools` or `chat_template_kwargs`.
Chat = list[Message] | dict[str, Any]
Input = str | tuple[str, str] | Chat | Path
Medium = Literal["image", "audio"]
Kind = Literal["text", "pair", "chat", "image", "audio"]
MEDIA: tuple[Medium, ...] = ("image", "audio")

ONE_MESSAGE_HINT = (
    "Give it plain texts. For one message of each chat in a file, set data.column to its path: the "
    "column, and then .0.content or, in ShareGPT's layout, .0.value."
)


class Record(NamedTuple):
    text: str  # of a pair, the first; of a chat, a transcript to show; of a file, its name
    label: str | None = None
    pair: str | None = None
    messages: list[Message] | None = None
    references: list[str] | None = None
    file: tuple[Medium, str] | None = None  # with its absolute path
    extras: dict[str, Any] | None = None  # a chat's `tools` and `chat_template_kwargs`

    @property
    def input(self) -> Input:
        if self.file:
            return Path(self.file[1])
        if self.extras:
            return {"messages": self.messages} | self.extras
        return self.messages or (self.text if self.pair is None else (self.text, self.pair))

    @property
    def kind(self) -> Kind:
        return self.file[0] if self.file else kind_of(self.input)

    @property
    def answers(self) -> list[str]:
        """What a text that the model gives is scored against."""
        return self.references or ([self.label] if self.label else [])

    def cells(self) -> dict[str, str]:
        """For a table of outputs."""
        if self.file:
            return {"file": self.text}
        return {"prompt": self.text} | ({} if self.pair is None else {"pair": self.pair})


def noun(kind: str) -> str:
    return "recording" if kind == "audio" else kind


def kind_of(value: Any) -> Kind:
    """Of an input that is no file."""
    if isinstance(value, str):
        return "text"
    return "chat" if isinstance(value, dict) or isinstance(value[0], dict) else "pair"
