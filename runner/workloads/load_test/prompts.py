"""What a load test sends: the user's prompts over and over, or synthetic ones that never repeat."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import UnsupportedError
from runner.inputs import batches, chats, spool
from runner.inputs.records import Message
from runner.job import Job
from runner.workloads.load_test import keys


def endless(job: Job, scratch: Path, checkpoint: Any) -> Iterator[str | list[Message]]:
    """A text goes to the completions route, and messages to the chat route.

    `checkpoint` is None where the job names no model. All set-up is done before this returns,
    since the first prompt may be drawn while the clock runs.
    """
    chat, system = job.task.get("chat"), job.task.get("system")
    if length := keys.of(job).input_tokens:
        prompts: Iterator[Any] = _synthetic(checkpoint, length)
    else:
        prompts = _from_file(scratch)
        if chat is None and not job.data.path:
            chat = not checkpoint or bool(checkpoint.tokenizer.chat_template)

    def routed(prompt: Any) -> str | list[Message]:
        if chat is False and not isinstance(prompt, str):
            raise UnsupportedError("Messages need the chat route. Unset task.chat.")
        is_chat = chat or system or not isinstance(prompt, str)
        return chats.with_system(prompt, system) if is_chat else prompt

    return map(routed, prompts)


def _from_file(scratch: Path) -> Iterator[str | list[Message]]:
    while True:
        for record in spool.read(scratch):
            yield record.messages or record.text


def _synthetic(checkpoint: Any, length: int) -> Iterator[str]:
    """Unseeded, since a server may have cached what an earlier job sent."""
    tokenizer, generator = checkpoint.tokenizer, random.Random()
    words, extra = batches.one_token_words(tokenizer, checkpoint.vocabulary)

    def text() -> str:
        return "".join(generator.choices(words, k=length - extra))

    if length <= extra or {len(tokenizer(text())["input_ids"]) for _ in range(8)} != {length}:
        raise UnsupportedError(f"Found no text of exactly {length} tokens. Use data.path.")
    return iter(text, None)
