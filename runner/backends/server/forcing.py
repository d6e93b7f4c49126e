"""Teacher forcing through the completions route, for a server that takes and gives token ids.

vLLM gives the likeliest tokens at every position of a prompt. llama-server gives them only for
the next token, so it gets a request for each step, and its cache makes that one decode step.
"""

import asyncio
from typing import Any

import numpy as np

from runner.backends.server.connection import Connection
from runner.errors import JobError, UnsupportedError
from runner.models.protocols import TOP_TOKENS, TopTokens

Step = dict[int, tuple[float, str | None]]  # each token's log-probability and text, by its id
_PROBE = "Once upon a time, there was"


class Forcing:
    def __init__(self, connection: Connection, tokenizer: Any) -> None:
        """Raises UnsupportedError, with the reason, where the server does not allow it."""
        self._connection, self._tokenizer = connection, tokenizer
        self._plain_id = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
        row = tokenizer(_PROBE)["input_ids"]
        reasons = []
        for force in (self._step_by_step, self._at_once):
            self._force = force
            try:
                steps = connection.run(lambda: self._force(row[:1], row[1:]))
            except _NotOfferedError as error:
                reasons.append(str(error))
            else:
                self._check_vocabulary(steps)
                return
        raise UnsupportedError(f"The server {reasons[0]}")

    def top_tokens(self, rows: list[list[int]], targets: list[list[int]]) -> list[TopTokens]:
        async def force_all() -> list[list[Step]]:
            return await asyncio.gather(*map(self._force, rows, targets))

        try:
            return list(map(_arrays, self._connection.run(force_all)))
        except _NotOfferedError as error:
            raise JobError(f"Teacher forcing failed: the server {error}.") from None

    async def _step_by_step(self, row: list[int], target: list[int]) -> list[Step]:
        # It lists no tokens where the sampled one is part of a character, so a letter is forced.
        # The listed probabilities are those before any bias.
        fields = {"logprobs": TOP_TOKENS, "logit_bias": {str(self._plain_id): 100}}
        steps = []
        for done in range(len(target)):
            uses_cache = {"cache_prompt": bool(done)} if self._connection.is_llama_cpp else {}
            choice = await self._choice(row + target[:done], fields | uses_cache)
            try:
                listed = choice["logprobs"]["content"][0]["top_logprobs"]
                steps.append({t["id"]: (float(t["logprob"]), t.get("token")) for t in listed})
            except (LookupError, TypeError, ValueError):
                raise _NotOfferedError("gives no log-probabilities with token ids") from None
        return steps

    async def _at_once(self, row: list[int], target: list[int]) -> list[Step]:
        choice = await self._choice(row + target, {"prompt_logprobs": TOP_TOKENS})
        try:
            if len(positions := choice["prompt_logprobs"]) != len(row + target):
                raise _NotOfferedError("changes a prompt of token ids")
            return [
                {int(i): (float(t["logprob"]), t.get("decoded_token")) for i, t in listed.items()}
                for listed in positions[len(row) :]
            ]
        except (LookupError, TypeError, ValueError, AttributeError):
            raise _NotOfferedError("gives no prompt_logprobs") from None

    async def _choice(self, ids: list[int], fields: dict[str, Any]) -> dict[str, Any]:
        body = {"prompt": ids, "max_tokens": 1, "temperature": 0} | fields
        response = await self._connection.complete(body)
        if response.status != 200:
            raise _NotOfferedError(f"refuses a prompt of token ids ({response.error})")
        try:
            return dict(response.body["choices"][0])
        except (LookupError, TypeError, ValueError):
            raise _NotOfferedError("gives no log-probabilities") from None

    def _check_vocabulary(self, steps: list[Step]) -> None:
        """The ids must mean the same tokens to the server as to the local tokenizer."""
        words = {i: text.strip() for step in steps for i, (_, text) in step.items() if text}
        words = {index: text for index, text in words.items() if text.isalpha() and text.isascii()}
        size = len(self._tokenizer)
        same = sum(i < size and self._tokenizer.decode([i]).strip() == w for i, w in words.items())
        if same < 0.8 * len(words):
            raise UnsupportedError("The server's vocabulary is not that of model.name")


class _NotOfferedError(JobError):
    """Ends a sentence that begins with "The server"."""


def _arrays(steps: list[Step]) -> TopTokens:
    ranked = [sorted(step, key=lambda index: -step[index][0]) for step in steps]
    if not (width := min(TOP_TOKENS, *map(len, ranked))):
        raise _NotOfferedError("lists no tokens")
    ids = [row[:width] for row in ranked]
    values = [[step[index][0] for index in row] for step, row in zip(steps, ids, strict=True)]
    return TopTokens(np.array(ids), np.array(values))
