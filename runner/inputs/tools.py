"""A chat's tools and tool calls, in the shapes of OpenAI's API.

A call's arguments are JSON text for a server, and a mapping for a chat template.
"""

import json
from collections.abc import Callable
from typing import Any

from runner.inputs.records import Message


def decoded(value: Any, name: str) -> Any:
    """Tables, and many data sets, hold a nested value as JSON text. Raises ValueError."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not JSON") from None


def definitions(value: Any) -> list[dict[str, Any]]:
    """Takes tools, or the bare schemas of functions. Raises ValueError."""
    return [_as_tool(given) for given in _objects(value, "tools")]


def calls(value: Any, number: int) -> list[dict[str, Any]]:
    """The tool calls of message `number`. Raises ValueError."""
    found = []
    for call in _objects(value, f"the tool call in message {number}"):
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool call in message {number} has no name")
        given = function.get("arguments", function.get("parameters"))
        arguments = decoded(given, f"the text of the arguments in message {number}") or {}
        own_id = {"id": call["id"]} if call.get("id") else {}
        function = {"name": function["name"], "arguments": arguments}
        found.append(own_id | {"type": "function", "function": function})
    return found


def with_ids(turns: list[Message]) -> list[Message]:
    """Gives each call an id, and each result that of the first open call: servers need them."""
    count, open_ids = 0, []
    for turn in turns:
        if "tool_calls" in turn:
            for call in turn["tool_calls"]:
                count += 1
                call.setdefault("id", f"call{count:05}")  # Mistral's template wants 9 characters
            open_ids = [call["id"] for call in turn["tool_calls"]]
        elif turn["role"] == "tool" and open_ids:
            answered = turn.setdefault("tool_call_id", open_ids[0])
            open_ids = [call_id for call_id in open_ids if call_id != answered]
    return turns


def with_text_arguments(turns: list[Message]) -> list[Message]:
    return _with_arguments(turns, lambda arguments: json.dumps(arguments, ensure_ascii=False))


def with_mapped_arguments(turns: list[Message]) -> list[Message]:
    """The inverse of `with_text_arguments`."""
    return _with_arguments(turns, json.loads)


def shown(turn: Message) -> str:
    """A message's calls, for a transcript."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    return " ".join(f"{function['name']}({function['arguments']})" for function in functions)


def _with_arguments(turns: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": convert(function["arguments"])}}

    return [
        turn | {"tool_calls": list(map(converted, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = decoded(value, name) or []
    listed = [decoded(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in listed):
        raise ValueError(f"{name} is no list of objects")
    return listed


def _as_tool(given: dict[str, Any]) -> dict[str, Any]:
    if "name" not in given or "function" in given or given.get("type", "function") != "function":
        return given
    function = {key: value for key, value in given.items() if key != "type"}
    return {"type": "function", "function": function}
