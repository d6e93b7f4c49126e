"""How fast the transformers text-generation pipeline is, from text to text."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.errors import UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.workloads import generation
from runner.workloads.generation import Generation, Prompts

if TYPE_CHECKING:
    from runner.backends.generator import Answer, Batch, Generator
    from runner.channel import Channel
    from runner.session import Session


@dataclass(frozen=True)
class Pipeline(Generation):
    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(job, measure)

    def run(self, job: Job, session: Session) -> Measurement:
        return generation.with_bandwidth_share(session.repeat(job, measure))


def measure(job: Job, channel: Channel) -> Measurement:
    import transformers

    from runner.backends.base import open_backend
    from runner.backends.generator import Generator

    workload = job.workload
    assert isinstance(workload, Pipeline)
    generator = Generator(open_backend(job, channel))
    if not generator.is_causal:
        raise UnsupportedError("The pipeline takes causal models. Use workload=generation.")
    tokenizer, backend = generator.tokenizer, generator.backend
    prompts = generation.prompts_for(generator, workload)
    if workload.input_tokens:
        prompts = _of_exact_length(generator, workload.batch_size, workload.input_tokens, job.seed)
    generation.load_model(generator, workload)
    tokenizer.padding_side = "left"
    if tokenizer.pad_token_id != generator.pad_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(generator.pad_id)
    # A model that a device map has placed must not be given a device.
    where = {} if getattr(backend.model, "hf_device_map", None) else {"device": backend.device.name}
    pipe = transformers.pipeline("text-generation", backend.model, tokenizer=tokenizer, **where)
    settings, generate = generator.settings(workload), backend.model.generate
    texts = {tuple(row): text for row, text in zip(prompts.rows, prompts.texts, strict=True)}
    seen: dict[str, Any] = {}

    def keep_ids(**arguments: Any) -> Any:
        """Tokens are counted as the model made them: a text need not tokenize back to those."""
        # The job's settings win over the pipeline's own, which sample.
        seen["ids"] = generate(**arguments | {"generation_config": settings})
        return seen["ids"]

    backend.model.generate = keep_ids

    def through_pipeline(batch: Batch, **hooks: Any) -> Any:
        some = [texts[tuple(row)] for row in batch.rows]
        options = {"batch_size": len(some), "return_full_text": False, "add_special_tokens": True}
        pipe(some, generation_config=settings, **options, **hooks)
        return seen["ids"]

    def call(batch: Batch) -> Answer:
        return generator.watched(lambda **hooks: through_pipeline(batch, **hooks))

    found = generation.timed(generator, prompts, workload, call=call)
    found.observed["pipeline"] = type(pipe).__name__
    return found


def _of_exact_length(generator: Generator, count: int, length: int, seed: int) -> Prompts:
    """Texts of random words that are one token each, since random ids do not survive decoding."""
    tokenizer, chance = generator.tokenizer, random.Random(seed)
    ids = range(min(len(tokenizer), generator.backend.checkpoint.vocabulary, 5000))
    pieces = {f" {tokenizer.decode([i]).strip()}" for i in ids}
    words = sorted(word for word in pieces if word[1:].isascii() and word[1:].isalpha())
    extra = len(tokenizer("")["input_ids"])
    words = [word for word in words if len(tokenizer(word * 2)["input_ids"]) == extra + 2]
    texts = ["".join(chance.choices(words or [" a"], k=length - extra)) for _ in range(count)]
    rows = tokenizer(texts)["input_ids"]
    if {len(row) for row in rows} != {length}:
        raise UnsupportedError(f"Found no text of exactly {length} tokens. Use data.path instead.")
    return Prompts(texts, rows)
