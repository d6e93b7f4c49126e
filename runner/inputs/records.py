"""One input of a model, with its label or its reference answers."""

from typing import Any, Literal, NamedTuple

Message = dict[str, Any]  # `role` and `content`, as in OpenAI's API
Input = str | tuple[str, str] | list[Message]
Kind = Literal["text", "pair", "chat"]

ONE_MESSAGE_HINT = (
    "For one message of each, set data.column to its path: the column, and then .0.content or, in "
    "ShareGPT's layout, .0.value."
)


class Record(NamedTuple):
    text: str  # of a pair, the first; of a chat, a transcript to show
    label: str | None = None
    pair: str | None = None
    messages: list[Message] | None = None
    references: list[str] | None = None

    @property
    def input(self) -> Input:
        return self.messages or (self.text if self.pair is None else (self.text, self.pair))

    @property
    def answers(self) -> list[str]:
        """What a text that the model gives is scored against."""
        return [self.label] if self.label else self.references or []

    def cells(self) -> dict[str, str]:
        """For a table of outputs."""
        return {"prompt": self.text} | ({} if self.pair is None else {"pair": self.pair})


def kind_of(value: Input) -> Kind:
    return "text" if isinstance(value, str) else "pair" if isinstance(value[0], str) else "chat"
