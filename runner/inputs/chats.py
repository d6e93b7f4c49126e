"""Reads conversations in OpenAI's and ShareGPT's layouts, for a chat template or a server."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from runner.inputs import content, locations, tools
from runner.inputs.records import Chat, Message, image_parts, messages_of

# Takes what a user gave for an image, and returns its absolute path or a data: URL.
Locate = Callable[[Any], str]

_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_VARIABLE_KEYS = ("documents", "reasoning_effort")
# The keys beside a chat's messages that `prompt` applies.
KEYS = ("tools", "functions", "chat_template_kwargs", *_SYSTEM_KEYS, *_VARIABLE_KEYS)
IMAGE_KEYS = ("images", "image")

_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
_ROLES = {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")
# As variables, these would replace the chat, or be taken for options of `apply_chat_template`.
_RESERVED = {
    *("self", "messages", "conversation", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def is_chat(value: Any) -> bool:
    """Whether it is a list of messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _no_images(_: Any) -> str:
    raise ValueError("the chat holds an image, and this model's task takes only text")


def prompt(value: Any, locate: Locate = _no_images) -> Chat:
    """Makes an input of a list of messages, or of a dict of `messages` and the keys beside them.

    Raises ValueError, with the cause.
    """
    chat = parse(value, locate)
    if chat["messages"][-1]["role"] == "assistant":
        raise ValueError("the chat ends with the assistant's turn, which must be left out")
    return as_input(chat)


def as_input(chat: dict[str, Any]) -> Chat:
    """Its messages alone, where nothing stands beside them."""
    return chat if len(chat) > 1 else chat["messages"]


def parse(value: Any, locate: Locate = _no_images) -> dict[str, Any]:
    """Returns `messages`, and any `tools` and `chat_template_kwargs`. Raises ValueError."""
    row = value if isinstance(value, dict) else {"messages": value}
    row = {key: cell for key, cell in row.items() if cell is not None}
    if unknown := sorted(map(str, row.keys() - {"messages", *KEYS, *IMAGE_KEYS})):
        raise ValueError(
            f"the key {unknown[0][:40]!r} cannot be applied: a chat has messages, and may have "
            "images, tools and chat_template_kwargs"
        )
    if not isinstance(row.get("messages"), list | tuple) or not row["messages"]:
        raise ValueError("messages is no list of messages")
    turns = [_message(turn, number) for number, turn in enumerate(row["messages"], 1)]
    content.place_images(turns, _images_beside(row))
    for part in image_parts(turns):
        part["path"] = locate(part["path"])
    if not image_parts(turns):
        turns = [turn | {"content": content.joined(turn["content"])} for turn in turns]
    for key in _SYSTEM_KEYS:
        turns = _with_own_system(turns, row.get(key), key)
    variables = {key: row[key] for key in _VARIABLE_KEYS if row.get(key)}
    chat = {
        "messages": tools.with_ids(turns),
        "tools": tools.definitions(row.get("tools")) + tools.definitions(row.get("functions")),
        "chat_template_kwargs": variables | template_variables(row.get("chat_template_kwargs")),
    }
    chat = {key: part for key, part in chat.items() if part}
    try:
        json.dumps(chat)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the chat is not plain JSON ({error})") from None
    return chat


def map_images(turns: list[Message], replace: Callable[[Any], dict[str, Any]]) -> list[Message]:
    """A copy of the messages, with what `replace` returns for each image part."""
    copies = [dict(turn) for turn in turns]
    for turn in copies:
        if isinstance(parts := turn["content"], list):
            turn["content"] = [replace(part) if part["type"] == "image" else part for part in parts]
    return copies


def template_variables(value: Any) -> dict[str, Any]:
    """Takes a mapping, or its JSON. Raises ValueError."""
    variables = tools.decoded(value, "chat_template_kwargs") or {}
    if not isinstance(variables, dict) or not all(isinstance(key, str) for key in variables):
        raise ValueError("chat_template_kwargs is no mapping of names to values")
    if reserved := variables.keys() & _RESERVED:
        raise ValueError(f"{min(reserved)!r} cannot be a variable of the chat template")
    return variables


def request(
    asked: str | Chat, system: str | None = None, variables: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The keys of a request to OpenAI's chat route, for a text or for what `prompt` returns.

    A text becomes the user's message. A chat's own system message and variables win.
    """
    chat: dict[str, Any] = asked if isinstance(asked, dict) else {"messages": asked}
    turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else chat["messages"]
    if system and not any(turn["role"] in ("system", "developer") for turn in turns):
        turns = [{"role": "system", "content": system}, *turns]
    body = {
        "messages": tools.with_text_arguments(turns),
        "tools": chat.get("tools"),
        "chat_template_kwargs": (variables or {}) | chat.get("chat_template_kwargs", {}),
    }
    return {key: part for key, part in body.items() if part}


def split(chat: list[Message]) -> tuple[list[Message], str | None]:
    """Returns the prompt, and the assistant's answer that the chat ends with, if any."""
    end = len(chat)
    while end and chat[end - 1]["role"] == "assistant":
        end -= 1
    answer = content.joined(chat[end]["content"]).strip() if end < len(chat) else ""
    return chat[:end], answer or None


def transcript(chat: Chat, names: Mapping[str, str] | None = None) -> str:
    """The messages as a text to show. Empty where there is nothing to answer.

    `names` are those of its images, by their location.
    """

    def named(part: dict[str, str]) -> dict[str, str]:
        name = (names or {}).get(part["path"])
        return {"type": "text", "text": f"[image: {name}]" if name else "[image]"}

    turns = map_images(messages_of(chat), named)
    for turn in turns:
        turn["content"] = content.joined(turn["content"])
    if not any(turn["content"].strip() for turn in turns if turn["role"] != "system"):
        return ""
    if len(turns) == 1:
        return str(turns[0]["content"])
    return "\n".join(f"{turn['role']}: {turn['content']}{tools.shown(turn)}" for turn in turns)


def _images_beside(row: dict[str, Any]) -> list[Any]:
    given = [row[key] for key in IMAGE_KEYS if key in row]
    if len(given) > 1:
        raise ValueError("both image and images are given")
    cell = given[0] if given else []
    if isinstance(cell, str) and cell.startswith('["'):  # a list in a table's cell
        cell = tools.decoded(cell, "images")
    listed = map(locations.unwrapped, cell if isinstance(cell, list | tuple) else [cell])
    return [location for location in listed if location is not None]


def _with_own_system(turns: list[Message], system: Any, key: str) -> list[Message]:
    """Puts a row's system text first, unless the messages start with it already."""
    given = content.parsed(system or "", key)
    if image_parts([{"content": given}]):
        raise ValueError(f"{key} is not text")
    text = content.joined(given)
    message = {"role": "system", "content": text}
    return [message, *turns] if text.strip() and turns[0] != message else turns


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict) or not isinstance(turn.get("role") or turn.get("from"), str):
        raise ValueError(f"message {number} has no role")
    role = (turn.get("role") or turn["from"]).strip().lower()
    if any(turn.get(key) for key in IMAGE_KEYS):
        raise ValueError(f"the images of message {number} are not among its content's parts")
    if not turn.get("role"):  # ShareGPT's other keys are notes, which a server may refuse
        turn = {"content": turn.get("value")} | {key: turn.get(key) for key in _MESSAGE_KEYS}
    # Parquet gives every message the keys that any has.
    message = {key: value for key, value in turn.items() if value is not None}
    if role == "function_call":
        role, message = "assistant", {"tool_calls": message.get("content")}
    if "function_call" in message:  # OpenAI's first form of a tool call
        message["tool_calls"] = message.pop("function_call")
    if calls := tools.calls(message.pop("tool_calls", None), number):
        message["tool_calls"] = calls
    if not ("content" in turn or calls):
        raise ValueError(f"the content of message {number} is not text")
    parts = content.parsed(message.get("content", ""), f"the content of message {number}")
    return message | {"role": _ROLES.get(role, role), "content": parts}
