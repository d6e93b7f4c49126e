"""How fast the transformers text-generation pipeline is, from text to text."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from runner.backends.harness import Harness
from runner.backends.loaded import Generated
from runner.errors import UnsupportedError
from runner.inputs import batches
from runner.tasks.generative import GenerativeTask
from runner.workloads.generation import Generation
from runner.workloads.teacher_forcing import Prompts


@dataclass(frozen=True)
class Pipeline(Generation):
    for_media: ClassVar[dict[str, str]] = {}
    takes_server = False

    def prompts(self, harness: Harness, task: GenerativeTask) -> Prompts:
        """Synthetic ones are words of one token each, since random ids do not survive decoding."""
        if not harness.checkpoint.is_causal:
            raise UnsupportedError("The pipeline takes causal models. Use workload=generation.")
        if not (length := self.input_tokens):
            return super().prompts(harness, task)
        tokenizer, rng = harness.tokenizer, random.Random(harness.job.seed)
        words, extra = batches.one_token_words(tokenizer, harness.checkpoint.vocabulary)
        texts = ["".join(rng.choices(words, k=length - extra)) for _ in range(self.batch_size)]
        rows = task.tokenize(texts)
        if {len(row) for row in rows} != {length}:
            raise UnsupportedError(f"Found no text of exactly {length} tokens. Use data.path.")
        return Prompts(texts, rows)

    def timed_call(
        self, harness: Harness, prompts: Prompts, on_step: Callable[[], None]
    ) -> Callable[[list[list[int]]], Callable[[], Generated]]:
        import transformers

        from runner.backends.transformers_model import TransformersModel

        loaded, tokenizer = harness.loaded, harness.tokenizer
        if not isinstance(loaded, TransformersModel):
            raise UnsupportedError(
                "The pipeline takes a transformers model. Use workload=generation."
            )
        model, pad_id = loaded.model, harness.checkpoint.special_tokens.pad_id
        tokenizer.padding_side = "left"
        if tokenizer.pad_token_id != pad_id:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
        decoding, generate = self.decoding(harness), model.generate
        # A model that a device map has placed must not be given a device.
        where = {} if getattr(model, "hf_device_map", None) else {"device": harness.device.name}
        pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, **where)
        harness.measurement.observed["pipeline"] = type(pipe).__name__
        task: Any = harness.task
        rendered = map(task.render, prompts.inputs or prompts.texts)
        texts = {tuple(row): text for row, text in zip(prompts.rows, rendered, strict=False)}
        adds_special = _adds_special_tokens(tokenizer, texts)
        seen: dict[str, Any] = {}

        def keep_ids(**arguments: Any) -> Any:
            """Tokens are counted as generated: a text need not tokenize back to those."""
            # The job's settings win over the pipeline's own, which sample.
            seen["ids"] = generate(**arguments | {"generation_config": seen["settings"]})
            return seen["ids"]

        def run(rows: list[list[int]], generation_config: Any, **hooks: Any) -> Any:
            options = {
                "batch_size": len(rows),
                "return_full_text": False,
                "add_special_tokens": adds_special,
            }
            model.generate, seen["settings"] = keep_ids, generation_config
            try:
                batch = [texts[tuple(row)] for row in rows]
                pipe(batch, generation_config=generation_config, **options, **hooks)
            finally:
                model.generate = generate
            return seen["ids"]

        return lambda rows: functools.partial(
            loaded.generate_with,
            functools.partial(run, rows),
            loaded.place_prompts(rows),
            decoding,
            on_step,
        )


def _adds_special_tokens(tokenizer: Any, texts: dict[tuple[int, ...], str]) -> bool:
    """A templated prompt holds its own."""
    for adds in (True, False):
        rows = tokenizer(list(texts.values()), add_special_tokens=adds)["input_ids"]
        if list(map(tuple, rows)) == list(texts):
            return adds
    raise UnsupportedError("Only some prompts start with the BOS token. Give it to all or none.")
