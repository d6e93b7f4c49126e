"""A served model, for `generation`, `agreement`, `tune` and `runner.load`."""

import asyncio
import dataclasses
import functools
from typing import Any

from runner.backends.decoding import Decoding, DecodingKeys
from runner.backends.harness import Harness
from runner.backends.loaded import LoadedModel
from runner.backends.served import Prompt, Reply, with_image_urls
from runner.backends.server.connection import Connection
from runner.backends.server.forcing import Forcing
from runner.backends.server.stop_strings import StopFinder
from runner.errors import JobError, UnsupportedError
from runner.inputs import tools
from runner.models import protocols
from runner.models.protocols import Generated, OnStep, TopTokens, ignore_step
from runner.tasks.generative import GenerativeTask

Placed = list[tuple[Prompt, list[int]]]  # what is sent, and its ids by the local tokenizer


class ServedModel(LoadedModel):
    """A batch is so many requests at once. The server tokenizes, and applies its own template."""

    def __init__(self, harness: Harness, connection: Connection) -> None:
        super().__init__(harness)
        self._connection, self._tokenizer = connection, harness.tokenizer
        keys = harness.job.workload
        assert isinstance(keys, DecodingKeys)
        self._measured_tokens = keys.measured_tokens
        connection.use_checkpoint(harness.checkpoint)
        self._checked: set[str] = set()
        self._check(harness.decoding(keys))

    def _check(self, decoding: Decoding) -> None:
        kind = repr(dataclasses.replace(decoding, new_tokens=0))
        if kind not in self._checked:
            self._connection.check_decoding(decoding)
            self._checked.add(kind)

    def observe(self) -> dict[str, Any]:
        report = self._connection.report()
        self.harness.measurement.include(report)
        self.harness.warn(*report.warnings)
        return report.observed

    def place_prompts(self, rows: list[list[int]]) -> Placed:
        self._connection.reserve(max(map(len, rows)), self._measured_tokens)
        return [(self._prompt(row), list(row)) for row in rows]

    def _prompt(self, row: list[int]) -> Prompt:
        task = self.harness.task
        assert isinstance(task, GenerativeTask)
        if not isinstance(row, protocols.Prompt) or row.source is None:
            return list(row) if self._takes_ids else str(self._tokenizer.decode(row))
        if task.is_templated(row.source):
            return with_image_urls(task.chat_request(row.source))
        text, start = task.render(row.source), self._tokenizer.bos_token
        if start and text.startswith(start) and self._takes_ids:  # a server would add another
            return list(row)
        return text or list(row)

    @functools.cached_property
    def _drops_first_space(self) -> bool:
        """SentencePiece does, when it decodes an answer alone. A server keeps that space."""
        last = self._tokenizer.encode("a a", add_special_tokens=False)[-1]
        has_space = self._tokenizer.convert_ids_to_tokens(last) == "▁a"
        return bool(has_space and self._tokenizer.decode([last]) == "a")

    @functools.cached_property
    def _takes_ids(self) -> bool:
        body = {"prompt": self._tokenizer.encode("Hello"), "max_tokens": 1}
        return self._connection.run(lambda: self._connection.complete(body)).status == 200

    def generate(
        self, prompts: Placed, decoding: Decoding, on_step: OnStep, keep_logits: bool
    ) -> Generated:
        self._check(decoding)
        self._connection.reserve(max(len(row) for _, row in prompts), decoding.new_tokens)
        replies = self._send(prompts, decoding, on_step)
        on_step(max(reply.later_tokens for reply in replies))  # an event may hold several
        work = {"input_tokens": 0, "output_tokens": 0}
        for reply, (prompt, row) in zip(replies, prompts, strict=True):
            if reply.input_tokens and reply.input_tokens != len(row):
                self._note_other_length(prompt, reply.input_tokens)
            work["input_tokens"] += reply.input_tokens or len(row)
            work["output_tokens"] += reply.output_tokens or 0
        if on_step is ignore_step:  # it is the texts that count, and not the time
            texts = self._own_texts(prompts, replies, decoding)
        else:
            texts = [reply.text for reply in replies]
        if self._drops_first_space:
            texts = [text.removeprefix(" ") for text in texts]
        return Generated([], texts=texts, counts=work)

    def _send(self, prompts: Placed, decoding: Decoding, on_step: OnStep) -> list[Reply]:
        stops = decoding.settings.get("stop_strings")

        async def send_all() -> list[Reply]:
            waiting = list(prompts)

            def on_first_token() -> None:
                waiting.pop()
                if not waiting:  # as in a local batch, whose first step ends for every row at once
                    on_step()

            sent = []
            for prompt, row in prompts:
                find_end = StopFinder(stops, self._tokenizer, row) if stops else None
                sent.append(self._connection.send(prompt, decoding, on_first_token, find_end))
            return await asyncio.gather(*sent)

        replies = self._connection.run(send_all)
        if error := next((reply.error for reply in replies if reply.error), None):
            raise JobError(f"A request to the server failed: {error.rstrip('.')}.")
        return replies

    def _own_texts(self, prompts: Placed, replies: list[Reply], decoding: Decoding) -> list[str]:
        """A chat route may take reasoning or tool calls out of a text. The other route does not."""
        if self._connection.refuses_greedy:
            raise UnsupportedError(
                "The server refuses temperature=0, so its answers are not the model's greedy "
                "ones. It can only be timed, with workload=load_test or generation."
            )
        texts = []
        for reply, (prompt, row) in zip(replies, prompts, strict=True):
            if not (reply.is_parsed and isinstance(prompt, dict)):
                texts.append(reply.text)
                continue
            if _has_images(prompt):
                raise UnsupportedError(
                    "The server takes reasoning or tool calls out of a chat's answer, and no "
                    "other route takes images. Switch its parser off."
                )
            try:
                texts.append(self._send([(self._prompt(row), row)], decoding, ignore_step)[0].text)
            except JobError as error:
                raise UnsupportedError(
                    "The server takes reasoning or tool calls out of a chat's answer, and gives "
                    f"no whole text on its completions route. Switch its parser off. ({error})"
                ) from error
            self.harness.measurement.observed["answers_from"] = "completions route"
        return texts

    def _note_other_length(self, prompt: Prompt, length: int) -> None:
        """For a prompt of which the server has made another number of tokens than we have."""
        if _has_images(prompt):
            self.harness.warn(
                "The server makes another number of tokens of a prompt with images than "
                "model.name does: it scales or splits them otherwise, or it ignores them."
            )
            return
        if isinstance(prompt, dict) and (extras := sorted(prompt.keys() - {"messages"})):
            bare = self._tokenizer.apply_chat_template(
                tools.with_mapped_arguments(prompt["messages"]),
                add_generation_prompt=True,
                return_dict=False,
            )
            if length == len(bare):
                raise UnsupportedError(
                    f"The server ignores a chat's {' and '.join(extras)}. Use one that applies "
                    "them, such as llama-server or vLLM, or leave them out."
                )
        self.harness.warn(
            "The server makes another number of tokens of a prompt than model.name does: "
            "its tokenizer or its chat template differs."
        )

    def top_tokens(self, prompts: Placed, targets: list[list[int]]) -> list[TopTokens]:
        if any(_has_images(prompt) for prompt, _ in prompts):
            raise UnsupportedError("A server takes no token ids together with images")
        if not self.checkpoint.is_causal:
            raise UnsupportedError("A server takes no tokens for an encoder-decoder's decoder")
        return self._forcing.top_tokens([row for _, row in prompts], targets)

    @functools.cached_property
    def _forcing(self) -> Forcing:
        return Forcing(self._connection, self._tokenizer)


def _has_images(prompt: Prompt) -> bool:
    """Takes a prompt as it is sent."""
    turns = prompt["messages"] if isinstance(prompt, dict) else ()
    contents = (turn["content"] for turn in turns if isinstance(turn["content"], list))
    return any(part["type"] == "image_url" for content in contents for part in content)
