"""What a load test sends: the user's prompts over and over, or synthetic ones that never repeat."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.backends import served
from runner.backends.served import Prompt
from runner.errors import UnsupportedError
from runner.inputs import batches, chats, spool
from runner.job import Job
from runner.workloads.load_test import keys


def endless(job: Job, scratch: Path, checkpoint: Any) -> Iterator[Prompt]:
    """`checkpoint` is None where the job names no model.

    All set-up is done before this returns, since the first prompt may be drawn while the clock
    runs.
    """
    if length := keys.of(job).input_tokens:
        return _routed(job, checkpoint, _synthetic(checkpoint, length))
    if job.has_images:
        return _with_images(job, scratch, checkpoint)
    return _routed(job, checkpoint, _from_file(scratch))


def shown(prompt: Prompt) -> str:
    """For the table of outputs."""
    if not isinstance(prompt, dict):
        return str(prompt)
    turns = []
    for turn in prompt["messages"]:
        content = turn["content"]
        if isinstance(content, list):
            content = "\n".join(part.get("text", "[image]") for part in content)
        turns.append(turn | {"content": content})
    return chats.transcript(turns)


def one_pass(job: Job, scratch: Path, checkpoint: Any) -> Iterator[Prompt]:
    """Each prompt of the file, or one of the synthetic ones, which all have one length."""
    count = 1 if keys.of(job).input_tokens else spool.count(scratch)
    return itertools.islice(endless(job, scratch, checkpoint), count)


def _routed(job: Job, checkpoint: Any, inputs: Iterator[Any]) -> Iterator[Prompt]:
    """A text goes to the completions route, and messages to the chat route."""
    chat, system, variables = map(job.task.get, ("chat", "system", "template_kwargs"))
    if chat is None and not (job.data.path or keys.of(job).input_tokens):
        chat = not checkpoint or bool(checkpoint.tokenizer.chat_template)

    def routed(prompt: Any) -> Prompt:
        if isinstance(prompt, str) and not (chat or system or variables):
            return prompt
        if job.task.get("chat") is False:
            raise UnsupportedError("Messages need the chat route. Unset task.chat.")
        return chats.request(prompt, system, variables)

    return map(routed, inputs)


def _from_file(scratch: Path) -> Iterator[Any]:
    while True:
        for record in spool.read(scratch):
            yield record.input


def _with_images(job: Job, scratch: Path, checkpoint: Any) -> Iterator[Prompt]:
    """Encoding an image takes tens of milliseconds, so all the requests wait ready on disk."""
    path = scratch / "requests.jsonl"
    if not path.exists():
        inputs = (record.input for record in spool.read(scratch))
        with path.open("w") as file:
            for prompt in _routed(job, checkpoint, inputs):
                request = served.with_image_urls(prompt) if isinstance(prompt, dict) else prompt
                print(json.dumps(request), file=file)

    def over_and_over() -> Iterator[Prompt]:
        while True:
            with path.open() as file:
                yield from map(json.loads, file)

    return over_and_over()


def _synthetic(checkpoint: Any, length: int) -> Iterator[str]:
    """Unseeded, since a server may have cached what an earlier job sent."""
    tokenizer, generator = checkpoint.tokenizer, random.Random()
    words, extra = batches.one_token_words(tokenizer, checkpoint.vocabulary)

    def text() -> str:
        return "".join(generator.choices(words, k=length - extra))

    if length <= extra or {len(tokenizer(text())["input_ids"]) for _ in range(8)} != {length}:
        raise UnsupportedError(f"Found no text of exactly {length} tokens. Use data.path.")
    return iter(text, None)
