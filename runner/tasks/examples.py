"""Inputs that a task makes up: to trace a model, check a conversion, calibrate and time a call.

No agreement is ever measured on them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs import batches, tokens
from runner.inputs.builtin import CALIBRATION_PAIRS, CALIBRATION_TEXTS
from runner.inputs.reader import Reader
from runner.inputs.records import Record
from runner.inputs.tokens import Row
from runner.job import Data, Job
from runner.models import check_inputs, padding
from runner.tasks.encoding import EncoderTask
from runner.tasks.file_tasks import FileTask, ImageTask
from runner.tasks.forward import Arrays
from runner.tasks.task import Task

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

Axes = dict[str, dict[int, str]]  # for each array, the names of the axes whose size varies

_TRACED_LENGTHS = (8, 4)
_PADDED_LENGTH, _USUAL_LENGTH = 40, 512
# A longer text is checked only where the config has a boundary there, which the job can reach.
_CHEAP_LENGTH = 1024
_CALIBRATION_FILES = 32


class Case(NamedTuple):
    """A batch in which each row must get the output that it gets alone."""

    name: str
    batch: Arrays
    rows: list[Arrays]  # each as a batch of its own
    may_be_too_short: bool = False  # for the model itself


class Timed(NamedTuple):
    batch: Arrays
    tokens: int  # in each row
    work: dict[str, float]  # in the batch, besides its items
    observed: dict[str, Any]


def examples_of(task: Task, checkpoint: Checkpoint, job: Job) -> TokenExamples | FileExamples:
    """Made-up inputs for one call of the task's model. The task need not be loaded."""
    if isinstance(task, FileTask):
        if not task.is_loaded:
            task.load(checkpoint, job.workload)
        return FileExamples(task)
    if task.takes_files:
        raise UnsupportedError(f"{task.name} is no single call. Use workload=generation.")
    if not (isinstance(task, EncoderTask) and task.is_loaded):
        return TokenExamples(checkpoint)
    longest = task.max_length
    # `runner.load` ranks pairs with the same graph, up to the ranking task's own length.
    may_rank = "pair" in task.takes and checkpoint.config.num_labels == 1
    if may_rank and not job.get("workload.max_length"):
        longest = max(longest, task.longest_input)
    has_pairs = "pair" in task.takes and (job.has_pairs or "text" not in task.takes)
    return TokenExamples(checkpoint, longest, task.encode, has_pairs)


class TokenExamples:
    def __init__(
        self,
        checkpoint: Checkpoint,
        longest: int = _USUAL_LENGTH,
        encode: Callable[[list[Any]], list[list[Row]]] | None = None,
        has_pairs: bool = False,
    ) -> None:
        """`longest` is the most tokens that the model may get in a row. `encode` is the task's."""
        self._checkpoint, self._tokenizer = checkpoint, checkpoint.tokenizer
        self._longest = min(checkpoint.positions or longest, longest)
        self._encode, self._has_pairs = encode or self._encode_plainly, has_pairs
        self._seeds = itertools.count()

    @property
    def _has_types(self) -> bool:
        """Zeros stand for no token types only where the model has a table of them."""
        checkpoint = self._checkpoint
        return hasattr(checkpoint.config, "type_vocab_size") and checkpoint.takes_token_types

    def identity(self, calibrates: bool) -> Any:
        """JSON values that change when the examples do, the model's config aside."""
        return [self._has_types, self._longest, self._calibration_rows() if calibrates else []]

    def to_trace(self) -> tuple[Arrays, Axes]:
        # With padding, since otherwise the trace would drop the mask.
        batch = self._collate([self._random_row(length) for length in _TRACED_LENGTHS])
        return batch, {name: {0: "batch", 1: "length"} for name in batch}

    def to_check(self) -> list[Case]:
        cases = [self._case(lengths) for lengths in self._lengths_to_check()]
        shortest = self._case([self._tokenizer.num_special_tokens_to_add() + 1])
        return [*cases, shortest._replace(may_be_too_short=True)]  # as for CANINE, which pools

    def to_calibrate(self) -> list[Arrays]:
        return [self._collate([row]) for row in self._calibration_rows()]

    def to_time(self, rows: int, tokens: int, seed: int) -> Timed:
        """A batch with no padding."""
        checkpoint = self._checkpoint
        checkpoint.need_positions(tokens, f"{tokens:,} tokens")
        ids = np.array(
            batches.synthetic(self._tokenizer, checkpoint.vocabulary, rows, tokens, seed)
        )
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if checkpoint.head == "Seq2SeqLM":
            batch["decoder_input_ids"] = ids
        return Timed(batch, tokens, {"input_tokens": rows * tokens}, {})

    def tokens_in(self, record: Record) -> int:
        """The `tokens` for which `to_time` costs what this record does."""
        return len(self._tokenizer.encode(record.text, record.pair))

    def _encode_plainly(self, texts: list[Any]) -> list[list[Row]]:
        encoded = self._tokenizer(texts, truncation=True, max_length=self._longest)
        return [[Row(ids)] for ids in encoded["input_ids"]]

    def _calibration_rows(self) -> list[Row]:
        if self._has_pairs:
            records = Reader(Data(), CALIBRATION_PAIRS, ("pair",))
        else:
            records = Reader(Data(), CALIBRATION_TEXTS, ("text",))
        return [row for rows in self._encode([record.input for record in records]) for row in rows]

    def _lengths_to_check(self) -> list[list[int]]:
        """The lengths of each batch's rows. Only rows that a job may batch are batched."""
        config, limit, short = self._checkpoint.config, self._longest, check_inputs.SHORT
        *past_boundaries, last = check_inputs.lengths(config, min(limit, _CHEAP_LENGTH))
        wanted = [[short] * 3, [_PADDED_LENGTH, _PADDED_LENGTH - 1, short]]
        wanted += [[length, short] for length in past_boundaries]
        wanted.append([last])
        for boundary in check_inputs.boundaries(config, limit):
            if boundary >= _CHEAP_LENGTH:
                wanted.append([boundary + check_inputs.MARGIN])
        found = []
        for lengths in wanted:
            lengths = [min(length, limit) for length in lengths]
            for group in padding.grouped(lengths, padding.batch_key(config)):
                if group not in found:
                    found.append(group)
        return found

    def _case(self, lengths: list[int]) -> Case:
        rows = [self._random_row(length) for length in lengths]
        name = " and ".join(f"{length:,}" for length in lengths) + " tokens"
        if len(rows) > 1:
            name = f"a batch of {name}"
        return Case(name, self._collate(rows), [self._collate([row]) for row in rows])

    def _random_row(self, length: int) -> Row:
        checkpoint, seed = self._checkpoint, next(self._seeds)
        (ids,) = batches.synthetic(self._tokenizer, checkpoint.vocabulary, 1, length, seed)
        if length > 1 and self._tokenizer.eos_token_id is not None:
            ids[-1] = self._tokenizer.eos_token_id  # BART's head reads the state of this token
        types = getattr(checkpoint.config, "type_vocab_size", 1)
        second_text = length // 2 if isinstance(types, int) and types > 1 else 0
        return Row(ids, [0] * (length - second_text) + [1] * second_text)

    def _collate(self, rows: list[Row]) -> Arrays:
        return tokens.collate(rows, self._checkpoint.config.pad_token_id, self._has_types)


class FileExamples:
    """As `TokenExamples`. A length in tokens matters only where the task's inputs vary in size."""

    def __init__(self, task: FileTask) -> None:
        self._task = task

    def identity(self, calibrates: bool) -> Any:
        return [self._task.processor.to_json_string(), dataclasses.asdict(self._task)]

    def to_trace(self) -> tuple[Arrays, Axes]:
        if isinstance(self._task, ImageTask) and not self._task.has_fixed_shape:
            raise UnsupportedError(
                "This model's processor gives images of several sizes. Use optimization=eager."
            )
        inputs = self._inputs(2, tokens=37)
        axes = {0: "batch"} if self._task.has_fixed_shape else {0: "batch", 1: "length"}
        return self._task.stack(inputs), dict.fromkeys(inputs[0], axes)

    def to_check(self) -> list[Case]:
        noun, stack = self._task.noun, self._task.stack
        wanted = {f"one {noun}": (1, check_inputs.SHORT), f"a batch of {noun}s": (3, 75)}
        if not self._task.has_fixed_shape:
            wanted[f"a long {noun}"] = (1, _CHEAP_LENGTH)
        cases = []
        for name, (count, length) in wanted.items():
            inputs = self._inputs(count, length)
            cases.append(Case(name, stack(inputs), [stack([one]) for one in inputs]))
        return cases

    def to_calibrate(self) -> list[Arrays]:
        return [self._task.stack([one]) for one in self._inputs(_CALIBRATION_FILES, tokens=150)]

    def to_time(self, rows: int, tokens: int, seed: int) -> Timed:
        decoded = self._task.make_up(seed, tokens)
        row = self._task.row_of(decoded)
        # Views, so that the batch is in memory only once: where the back end places it.
        batch = {
            name: np.broadcast_to(array, (rows, *array.shape))
            for name, array in self._task.arrays_of(decoded).items()
        }
        work, observed = self._task.work_in([row] * rows), self._task.observe_arrays()
        return Timed(batch | self._task.shared_arrays(), row.length, work, observed)

    def tokens_in(self, record: Record) -> int:
        ((row,),) = self._task.encode([record.input])  # type: ignore[list-item]
        return row.length

    def _inputs(self, count: int, tokens: int) -> list[Arrays]:
        return [self._task.arrays_of(self._task.make_up(seed, tokens)) for seed in range(count)]
