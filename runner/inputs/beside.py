"""The keys beside a row's prompt that bear on its answer. Each is applied, or named."""

import math
from typing import Any

from runner.inputs import chats
from runner.inputs.records import Kind

_OF_THE_PROMPT = {
    *("history", "suffix", "tool_choice", "function_call", "parallel_tool_calls"),
    *("response_format", "reasoning", "thinking", "enable_thinking", "extra_body"),
    *("chat_template", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("previous_response_id", "image", "images", "audio", "audios", "video", "videos"),
}
_OF_DECODING = {
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "stop", "logit_bias"),
    *("temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}
KEYS = {*chats.KEYS, *_OF_THE_PROMPT, *_OF_DECODING}
# Beside a column of another name, such as `review`, a `system` is just one more column.
_PROMPT_NAMES = {"prompt", "prompts", "instruction", "question", "query", "input", "turns"}


def of(row: dict[str, Any]) -> dict[str, Any]:
    """The row's values under KEYS, less the empty ones."""
    return {key: value for key, value in row.items() if key in KEYS and not _is_empty(value)}


def unapplied(found: dict[str, Any], column: str, kind: Kind) -> set[str]:
    """Takes what `of` returns, and the name of the prompt's column."""
    if kind == "chat":
        # "auto" is what happens anyway.
        return {key for key in found.keys() - chats.KEYS if found[key] != "auto"}
    is_prompt = kind == "text" and not _PROMPT_NAMES.isdisjoint(column.casefold().split("."))
    return set(found) if is_prompt else set()


def warning(keys: set[str]) -> str:
    text = f"The file's {', '.join(map(repr, sorted(keys)))} did not apply."
    if not keys.isdisjoint(chats.KEYS):
        text += " Only a row of messages takes a system text, tools or template variables."
    if not keys.isdisjoint(_OF_DECODING):
        text += " The workload's keys, such as workload.new_tokens, set the decoding of all rows."
    return text


def _is_empty(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value in (None, "", "[]", [], {}) or (isinstance(value, float) and math.isnan(value))
