"""A served model, for `generation`, `agreement`, `tune` and `runner.load`."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from runner.backends.harness import Harness
from runner.backends.interface import Decoding, Generated, LoadedModel, PromptIds, TopTokens
from runner.backends.served import Prompt, Reply, mismatches
from runner.backends.server.forcing import Forcing
from runner.errors import JobError, UnsupportedError
from runner.inputs import chats

Placed = list[tuple[Prompt, list[int]]]  # what is sent, and its ids by the local tokenizer


class ServedModel(LoadedModel):
    """A batch is so many requests at once. The server tokenizes, and applies its own template."""

    gives_logits = False

    def __init__(self, harness: Harness, connection: Any) -> None:
        super().__init__(harness)
        self._connection, self._tokenizer = connection, harness.tokenizer
        connection.tokenizer = harness.tokenizer

    def observe(self) -> dict[str, Any]:
        report = self._connection.report()
        self.harness.measurement.include(report)
        self.harness.warn(*report.warnings, *mismatches(report.observed, self.checkpoint.config))
        return dict(report.observed)

    def place_prompts(self, rows: list[list[int]]) -> Placed:
        return [(self._prompt(row), list(row)) for row in rows]

    def _prompt(self, row: list[int]) -> Prompt:
        task: Any = self.harness.task
        if not isinstance(row, PromptIds):
            return list(row) if self._takes_ids else str(self._tokenizer.decode(row))
        if task.is_templated(row.source):
            return chats.with_system(row.source, getattr(task, "system", None))
        return task.render(row.source) or list(row)

    @functools.cached_property
    def _takes_ids(self) -> bool:
        ids = self._tokenizer.encode("Hello")
        request = functools.partial(self._connection.complete, {"prompt": ids, "max_tokens": 1})
        return bool(self._connection.run(request).status == 200)

    def generate(
        self, prompts: Placed, decoding: Decoding, on_step: Callable[[], None], keep_logits: bool
    ) -> Generated:
        async def send_all() -> list[Reply]:
            waiting = list(prompts)

            def on_first_token() -> None:
                waiting.pop()
                if not waiting:  # as in a local batch, whose first step ends for every row at once
                    on_step()

            sent = (
                self._connection.send(prompt, decoding, on_first_token) for prompt, _ in prompts
            )
            return await asyncio.gather(*sent)

        replies = self._connection.run(send_all)
        if error := next((reply.error for reply in replies if reply.error), None):
            raise JobError(f"A request to the server failed: {error}.")
        counts = [reply.output_tokens for reply in replies]
        # An event may hold several tokens.
        for _ in range(max(reply.later_tokens for reply in replies)):
            on_step()
        lengths = [
            self._prompt_length(reply, len(row))
            for reply, (_, row) in zip(replies, prompts, strict=True)
        ]
        work = {"input_tokens": sum(lengths), "output_tokens": sum(counts)}
        return Generated([], texts=[reply.text for reply in replies], counts=work)

    def _prompt_length(self, reply: Reply, expected: int) -> int:
        if reply.has_reasoning:
            self.harness.warn(
                "The server parts reasoning from the answer. The two are joined, without the "
                "marks that the model wrote between them."
            )
        if reply.input_tokens and reply.input_tokens != expected:
            self.harness.warn(
                "The server makes another number of tokens of a prompt than model.name does: "
                "its tokenizer or its chat template differs."
            )
        return reply.input_tokens or expected

    def teacher_force(self, prompts: Any, targets: list[list[int]]) -> list[np.ndarray]:
        raise UnsupportedError("A server gives only its likeliest tokens.")

    def top_tokens(self, prompts: Placed, targets: list[list[int]]) -> list[TopTokens]:
        if isinstance(self._forcing, UnsupportedError):
            raise self._forcing
        return self._forcing.top_tokens([row for _, row in prompts], targets)

    @functools.cached_property
    def _forcing(self) -> Forcing | UnsupportedError:
        if not self.checkpoint.is_causal:
            return UnsupportedError("A server takes no tokens for an encoder-decoder's decoder")
        try:
            return Forcing(self._connection, self._tokenizer)
        except UnsupportedError as error:
            return error
