"""Tasks that decode. One turns inputs into prompts, and runs batches of those on a loaded model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from runner.errors import JobError
from runner.inputs import batches, chats
from runner.inputs.records import Input, Record
from runner.models.protocols import (
    DecodingModel,
    ForcedModel,
    Generated,
    OnStep,
    Prompt,
    ServerModel,
    TopTokens,
)
from runner.result import Measurement
from runner.tasks.generated import compare_answers
from runner.tasks.task import Comparison, Task

if TYPE_CHECKING:
    from runner.backends.decoding import Decoding
    from runner.backends.loaded import LoadedModel

Steps = np.ndarray | TopTokens  # each step's logits, or from a server, its likeliest tokens


class Question(NamedTuple):
    """An input of a job. Its record is shown beside the answer, and holds any references."""

    record: Record
    prompt: Prompt

    def cells(self) -> dict[str, str]:
        """For a table of outputs."""
        return self.record.cells() | ({"label": self.record.label} if self.record.label else {})


class Batch(ABC):
    """Prompts that are ready for a model. It is made before the clock starts."""

    def __init__(self) -> None:
        self.preparing_s: dict[str, float] = {}  # what making it took, as metrics

    @abstractmethod
    def generate(self, decoding: Decoding, on_step: OnStep, keep_logits: bool) -> Generated:
        """The timed call."""

    @abstractmethod
    def counts(self, generated: Generated) -> dict[str, float]:
        """The work of that call, such as its `output_tokens`."""

    @abstractmethod
    def targets(self, generated: Generated, decoding: Decoding) -> list[Any]:
        """For each row, what `force` needs to follow these answers, as JSON values."""

    @abstractmethod
    def force(
        self, targets: list[Any], generated: Generated | None = None
    ) -> Iterable[tuple[int, Steps]]:
        """Teacher forcing: gives a row's index and its steps, for a long answer in several parts.

        `generated` is what this batch has answered by itself, whose logits may save the work.
        """


class TokenBatch(Batch):
    """One call of the model's decode loop."""

    def __init__(self, model: LoadedModel, prompts: list[Prompt], placed: Any) -> None:
        super().__init__()
        self.model, self.prompts, self.placed = model, prompts, placed
        self._decoder = model.as_a(DecodingModel)

    def generate(self, decoding: Decoding, on_step: OnStep, keep_logits: bool) -> Generated:
        return self._decoder.generate(self.placed, decoding, on_step, keep_logits)

    def counts(self, generated: Generated) -> dict[str, float]:
        return {
            "input_tokens": sum(map(len, self.prompts)),
            "output_tokens": sum(map(len, generated.tokens)),
            **(generated.counts or {}),
            **(vars(generated.tally) if generated.tally else {}),
        }

    def targets(self, generated: Generated, decoding: Decoding) -> list[Any]:
        if generated.texts is None:
            return generated.tokens
        # A server gives no tokens, so both sides are fed those that its texts make.
        checkpoint = self.model.checkpoint
        rows = checkpoint.tokenizer(generated.texts, add_special_tokens=False)["input_ids"]
        return [row[: decoding.new_tokens] or [checkpoint.special_tokens.pad_id] for row in rows]

    def force(
        self, targets: list[Any], generated: Generated | None = None
    ) -> Iterable[tuple[int, Steps]]:
        if isinstance(self.model, ServerModel):
            return enumerate(self.model.top_tokens(self.placed, targets))
        if generated and generated.logits and generated.tokens == targets:
            tables = generated.logits
        else:
            tables = self.model.as_a(ForcedModel).teacher_force(self.placed, targets)
        tables = [table[: len(target)] for table, target in zip(tables, targets, strict=True)]
        if not all(np.isfinite(table.max(1)).all() for table in tables):
            raise self.model.harness.not_finite()
        return enumerate(tables)


class GenerativeTask(Task):
    """Only `tokenize` is required."""

    # Whether a user's inputs are answered to their end, whatever `new_tokens` and `fixed_length`.
    answers_whole: ClassVar[bool] = False
    has_perplexity: ClassVar[bool] = True
    empty_answers_hint: ClassVar[str] = ""  # how to get answers that hold text

    @abstractmethod
    def tokenize(self, texts: list[Any], new_tokens: int | None = None) -> list[list[int]]:
        """Cuts no prompt. With `new_tokens`, raises UnsupportedError where those do not fit."""

    def detokenize(self, rows: list[list[int]]) -> list[str]:
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    def compare(self, pairs: list[dict[str, Any]]) -> Comparison:
        """Runs in the parent, on the rows that `teacher_forcing.answer` returns."""
        inputs = f"{self.noun}s" if self.takes_files else "prompts"
        return compare_answers(pairs, inputs, self.empty_answers_hint)

    def batch(self, model: LoadedModel, prompts: list[Prompt]) -> Batch:
        return TokenBatch(model, prompts, model.place_prompts(list(prompts)))

    def texts(self, generated: Generated) -> list[str]:
        return generated.texts or self.detokenize(generated.tokens)

    def prompt_of(self, record: Record, is_builtin: bool) -> Input:
        if is_builtin and record.kind == "text":
            return self.built_in(record.text)
        return record.input

    def built_in(self, prompt: str) -> Input:
        """How the model is asked a built-in text."""
        return prompt

    def synthetic(self, count: int, length: int, seed: int) -> list[Question]:
        """For `workload.input_tokens`: so many prompts of exactly that length."""
        rows = batches.synthetic(self.tokenizer, self.checkpoint.vocabulary, count, length, seed)
        shown = zip(self.detokenize(rows), rows, strict=True)
        return [Question(Record((text,)), Prompt(row)) for text, row in shown]

    def adapt(self, decoding: Decoding) -> Decoding:
        """Returns the settings that the back end has to apply for this task."""
        return decoding

    def default_limit(self, prompt_tokens: int, measured_tokens: int) -> int:
        """The new tokens of a call that names none. As in transformers, it fits the positions."""
        checkpoint = self.checkpoint
        limit = checkpoint.saved_limit(prompt_tokens) or measured_tokens
        if not checkpoint.positions:
            return limit
        return min(limit, checkpoint.positions - (prompt_tokens if checkpoint.is_causal else 1))

    def check_fit(self, prompts: list[Prompt], new_tokens: int) -> None:
        """Raises JobError for a job's prompts that the model cannot take, before it loads."""
        if not all(prompts):
            raise JobError("A prompt gives no tokens with this tokenizer. Remove it.")
        checkpoint, longest = self.checkpoint, max(map(len, prompts))
        checkpoint.check_ids(max(map(max, prompts)))
        needed = longest + new_tokens if checkpoint.is_causal else max(longest, new_tokens + 1)
        checkpoint.need_positions(needed, f"{longest:,} prompt tokens and {new_tokens:,} new ones")

    def is_templated(self, prompt: Input) -> bool:
        return False

    def chat_request(self, prompt: Any) -> dict[str, Any]:
        """What a server's chat route is sent for a templated prompt."""
        return chats.request(prompt)

    def render(self, prompt: Any) -> str:
        """The text that is tokenized for a prompt."""
        return str(prompt)

    def tokenize_reference(self, prompt: Input, reference: str) -> list[int]:
        """The tokens that the model would have to generate for this answer."""
        return list(self.tokenizer(reference, add_special_tokens=False)["input_ids"])

    def review(
        self, prompts: list[Input], outputs: list[str], references: list[list[str]]
    ) -> Measurement:
        """Scores one side's texts, which the model was free to end. References may be empty."""
        return Measurement()
