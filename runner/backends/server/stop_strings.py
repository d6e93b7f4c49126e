"""Ends a server's answer where transformers would end it.

A server cuts a stop string off. transformers keeps it, with the rest of the token that completes
it. So the request has no `stop`, and the client hangs up after that token.
"""

from typing import Any

from runner.errors import UnsupportedError


class StopFinder:
    """An `EndFinder` for one answer. A stop string may begin in the prompt."""

    def __init__(self, stops: list[str], tokenizer: Any, prompt: list[int]) -> None:
        self._stops, self._tokenizer = stops, tokenizer
        self._longest = max(map(len, stops))
        self._before = tokenizer.decode(prompt[-4 * self._longest :])  # a character is 4 at most

    def __call__(self, piece: str) -> str | None:
        text, ends = self._before + piece, []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._before) - len(stop) + 1))
            if start >= 0:
                ends.append(start + len(stop) - len(self._before))
        self._before = text[-self._longest :]
        return self._whole_tokens(piece, min(ends)) if ends else None

    def _whole_tokens(self, piece: str, length: int) -> str:
        """The start of an event's text, up to the end of the token in which `length` falls."""
        encoded = self._tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True)
        ends = (end for _, end in encoded.get("offset_mapping", ()) if end >= length)
        return piece[: next(ends, len(piece))]


def check(stops: list[str], tokenizer: Any, end_ids: list[int]) -> None:
    """A server sends no text for a special token, so only one that ends the answer can stop it."""
    ends = tokenizer.convert_ids_to_tokens(end_ids)
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    for stop in stops:
        if stop not in ends and any(special in stop for special in specials):
            raise UnsupportedError(
                f"A server shows no special token, so it cannot stop at {stop!r}. Change "
                "model.generation_config.stop_strings."
            )
