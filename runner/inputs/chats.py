"""Reads conversations in OpenAI's and ShareGPT's layouts."""

from typing import Any

from runner.inputs.records import Message

_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def messages(turns: list[Any]) -> list[Message]:
    """Raises ValueError, with the cause, for a turn that is no text message."""
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def split(chat: list[Message]) -> tuple[list[Message], str | None]:
    """Returns the prompt, and the assistant's answer that the chat ends with, if any."""
    end = len(chat)
    while end and chat[end - 1]["role"] == "assistant":
        end -= 1
    return chat[:end], chat[end]["content"].strip() or None if chat[end:] else None


def with_system(prompt: str | list[Message], system: str | None) -> list[Message]:
    """A text becomes the user's message. A chat keeps a system message of its own."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system and not any(turn["role"] in ("system", "developer") for turn in chat):
        return [{"role": "system", "content": system}, *chat]
    return chat


def transcript(chat: list[Message]) -> str:
    """Empty where there is nothing to answer."""
    if not any(turn["content"].strip() for turn in chat if turn["role"] != "system"):
        return ""
    if len(chat) == 1:
        return str(chat[0]["content"])
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in chat)


def _message(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict) or not isinstance(turn.get("role") or turn.get("from"), str):
        raise ValueError(f"message {number} has no role")
    role = (turn.get("role") or turn["from"]).strip().lower()
    turn = turn if turn.get("role") else {"content": turn.get("value")}
    # Parquet gives every message the keys that any has.
    message = {key: value for key, value in turn.items() if value is not None}
    content = message.get("content", "")
    if isinstance(content, list):
        parts: list[Any] = [
            part.get("text") if isinstance(part, dict) else part for part in content
        ]
        content = "\n".join(parts) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(content, str) or not ("content" in turn or "tool_calls" in message):
        raise ValueError(f"the content of message {number} is not text")
    return message | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
