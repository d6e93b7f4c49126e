"""The keys beside a row's prompt that bear on its answer. Each is applied, or named."""

import math
from collections.abc import Mapping
from typing import Any

from runner.inputs import chats
from runner.inputs.records import Kind

_OF_THE_PROMPT = {
    *("history", "suffix", "tool_choice", "function_call", "parallel_tool_calls"),
    *("response_format", "reasoning", "thinking", "enable_thinking", "extra_body"),
    *("chat_template", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("previous_response_id", "audio", "audios", "video", "videos"),
}
_OF_DECODING = {
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "logit_bias"),
    *("temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}
_OF_A_CHAT = (*chats.KEYS, *chats.IMAGE_KEYS)
KEYS = {*_OF_A_CHAT, *_OF_THE_PROMPT, *_OF_DECODING}
_PROMPT_NAMES = {"prompt", "prompts", "instruction", "question", "query", "input", "turns"}


def of(row: dict[str, Any]) -> dict[str, Any]:
    """The row's values under KEYS, less the empty ones."""
    return {key: value for key, value in row.items() if key in KEYS and not is_empty(value)}


def chat_row(turns: Any, fields: Mapping[Any, Any]) -> dict[str, Any]:
    """What `chats.parse` takes: the messages, and those of the row's fields that apply to them."""
    found = fields.get("beside", {})
    row = {"messages": turns} | {key: found[key] for key in _OF_A_CHAT if key in found}
    if not is_empty(fields.get("images")):
        row["images"] = fields["images"]
    return row


def is_prompt(column: str) -> bool:
    """Beside a column of another name, such as `review`, a `system` is just one more column."""
    return not _PROMPT_NAMES.isdisjoint(column.casefold().split("."))


def unapplied(found: dict[str, Any], column: str, kind: Kind) -> set[str]:
    """Takes what `of` returns, and the name of the prompt's column."""
    if kind in ("chat", "image_chat"):
        # "auto" is what happens anyway.
        return {key for key in found.keys() - _OF_A_CHAT if found[key] != "auto"}
    return set(found) if kind == "text" and is_prompt(column) else set()


def warning(keys: set[str]) -> str:
    text = f"The file's {', '.join(map(repr, sorted(keys)))} did not apply."
    if not keys.isdisjoint(chats.KEYS):
        text += " Only a row of messages takes a system text, tools or template variables."
    if not keys.isdisjoint(_OF_DECODING):
        text += " The workload's keys, such as workload.new_tokens, set the decoding of all rows."
    return text


def is_empty(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value in (None, "", "[]", [], {}) or (isinstance(value, float) and math.isnan(value))
