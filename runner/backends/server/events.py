"""Reads an OpenAI-style stream of server-sent events into a Reply, as its bytes arrive."""

import json
from collections.abc import Callable
from typing import Any

from runner.backends.served import Reply
from runner.errors import one_line
from runner.system.redact import scrub

_decode = json.JSONDecoder().raw_decode


class EventStream:
    def __init__(self, reply: Reply, on_first_token: Callable[[], None] | None = None) -> None:
        self._reply, self._on_first_token = reply, on_first_token
        self._rest, self._pieces = b"", list[str]()
        self._finished_at = self._latest_at = 0.0
        self.is_done = self._has_events = False

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        self._latest_at = now
        for line in lines:
            # Older versions of llama-server send `error:`. Other lines, such as pings, say nothing.
            if line.startswith((b"data:", b"error:")) and not self.is_done:
                self._read(line, now)

    def end(self) -> None:
        """Call it when the server has ended the stream."""
        reply = self._reply
        self.feed(b"\n", self._latest_at)
        if not self._has_events:
            reply.error = reply.error or "the answer is no stream of events"
        elif not (self._finished_at or self.is_done):
            reply.error = reply.error or "the stream broke off"
        if reply.error:
            return
        reply.text, reply.ended_at = "".join(self._pieces), reply.ended_at or self._latest_at
        reply.text_events = len(self._pieces)
        # A token with no text, such as the end token, comes with the event that ends the answer.
        if not self._pieces or (reply.output_tokens or 0) > len(self._pieces):
            reply.last_token_at = max(reply.last_token_at, self._finished_at) or reply.ended_at
        if not self._pieces:
            self._first_token(reply.last_token_at)

    def _read(self, line: bytes, now: float) -> None:
        field, _, data = line.decode(errors="replace").partition(":")
        if (data := data.strip()) == "[DONE]":
            self.is_done, self._reply.ended_at = True, now
        elif data:
            self._has_events = True
            try:
                event = _decode(data)[0]
                if error := event if field == "error" else event.get("error"):
                    message = error.get("message", error) if isinstance(error, dict) else error
                    self._reply.error = f"an error in the stream: {_quoted(message)}"
                else:
                    self._take(event, now)
            except (ValueError, TypeError, AttributeError, LookupError):
                self._reply.error = f"an event that is no completion: {_quoted(data)}"

    def _take(self, event: dict[str, Any], now: float) -> None:
        reply = self._reply
        if choices := event.get("choices"):
            delta = choices[0].get("delta") or {}
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            if text := reasoning + (delta.get("content") or choices[0].get("text") or ""):
                if not self._pieces:
                    self._first_token(now)
                self._pieces.append(text)
                reply.last_token_at = now
                reply.has_reasoning |= bool(reasoning)
            if reason := choices[0].get("finish_reason"):
                self._finished_at = now
                if reason in ("abort", "error"):
                    reply.error = f"the server ended it with '{reason}'"
        if usage := event.get("usage"):
            reply.input_tokens = _count(usage.get("prompt_tokens")) or None
            reply.output_tokens = _count(usage.get("completion_tokens"))
            details = usage.get("prompt_tokens_details") or {}
            reply.cached_tokens = _count(details.get("cached_tokens"))

    def _first_token(self, now: float) -> None:
        self._reply.first_token_at = now
        if self._on_first_token:
            self._on_first_token()


def _count(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None


def _quoted(text: Any) -> str:
    return one_line(Exception(scrub(str(text))), 200)
