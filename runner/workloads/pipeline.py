"""How fast the transformers text-generation pipeline is, from text to text."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.inputs import batches
from runner.inputs.records import Record
from runner.models.protocols import Generated, OnStep, Prompt
from runner.runtime.generation import task_of
from runner.tasks.generative import Batch, GenerativeTask, Question, TokenBatch
from runner.tasks.task import Task
from runner.workloads import speculation
from runner.workloads.generation import Generation


@dataclass(frozen=True)
class Pipeline(Generation):
    takes_server = False

    def checked(self, task: Task) -> GenerativeTask:
        generative = super().checked(task)
        if task.takes[0] != "text":
            raise UnsupportedError(
                f"workload={self.name} takes no {task.noun}s. Use workload=generation."
            )
        return generative

    def questions(self, harness: Harness, max_items: int | None = None) -> list[Question]:
        """Synthetic ones are words of one token each, since random ids do not survive decoding."""
        if not harness.checkpoint.is_causal:
            raise UnsupportedError("The pipeline takes causal models. Use workload=generation.")
        if speculation.has_draft(harness.job) or harness.job.get("optimization.prefix_cache"):
            raise UnsupportedError(
                "The pipeline runs transformers' own loop, with no draft and no prefix cache. "
                "Use workload=generation."
            )
        if not (length := self.input_tokens):
            return super().questions(harness, max_items)
        generator = random.Random(harness.job.seed)
        words, extra = batches.one_token_words(harness.tokenizer, harness.checkpoint.vocabulary)
        rows = (generator.choices(words, k=length - extra) for _ in range(self.batch_size))
        texts = list(map("".join, rows))
        prompts = list(map(Prompt, task_of(harness).tokenize(texts), texts))
        if set(map(len, prompts)) != {length}:
            raise UnsupportedError(f"Found no text of exactly {length} tokens. Use data.path.")
        return [Question(Record((prompt.source,)), prompt) for prompt in prompts]

    def batch_maker(
        self, harness: Harness, questions: list[Question]
    ) -> Callable[[list[Prompt]], Batch]:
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
        # A model that a device map has placed must not be given a device.
        where = {} if getattr(model, "hf_device_map", None) else {"device": harness.device.name}
        pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, **where)
        harness.measurement.observed["pipeline"] = type(pipe).__name__
        render = task_of(harness).render
        texts = {tuple(prompt): render(prompt.source) for _, prompt in questions}
        adds_special = _adds_special_tokens(tokenizer, texts)

        def make(prompts: list[Prompt]) -> Batch:
            own_texts = [texts[tuple(prompt)] for prompt in prompts]
            return _PipelineBatch(loaded, prompts, pipe, own_texts, adds_special)

        return make


class _PipelineBatch(TokenBatch):
    def __init__(
        self, loaded: Any, prompts: list[Prompt], pipe: Any, texts: list[str], adds_special: bool
    ) -> None:
        super().__init__(loaded, prompts, loaded.place_prompts(prompts))
        self._loaded, self._pipe, self._texts = loaded, pipe, texts
        self._options = {"return_full_text": False, "add_special_tokens": adds_special}

    def generate(self, decoding: Decoding, on_step: OnStep, keep_logits: bool) -> Generated:
        generated: Generated = self._loaded.generate_with(self._run, self.placed, decoding, on_step)
        return generated

    def _run(self, generation_config: Any, **hooks: Any) -> Any:
        """Returns the ids that were generated, since a text need not tokenize back to those."""
        model, sequences = self._loaded.model, []
        generate = model.generate

        def keep_ids(**arguments: Any) -> Any:
            # The job's settings win over the pipeline's own, which sample.
            sequences.append(generate(**arguments | {"generation_config": generation_config}))
            return sequences[-1]

        options = self._options | {"batch_size": len(self._texts)}
        model.generate = keep_ids
        try:
            self._pipe(self._texts, generation_config=generation_config, **options, **hooks)
        finally:
            model.generate = generate
        return sequences[-1]


def _adds_special_tokens(tokenizer: Any, texts: dict[tuple[int, ...], str]) -> bool:
    """A templated prompt holds its own."""
    for adds in (True, False):
        rows = tokenizer(list(texts.values()), add_special_tokens=adds)["input_ids"]
        if list(map(tuple, rows)) == list(texts):
            return adds
    raise UnsupportedError("Only some prompts start with the BOS token. Give it to all or none.")
