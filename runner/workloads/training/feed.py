"""The batches that a model trains on. Each has one shape, and holds its labels."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from runner.backends.harness import Harness
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches, spool
from runner.inputs.records import Record
from runner.tasks.forward import Arrays
from runner.tasks.task import Task


def classifies(task: Task) -> bool:
    return task.name == "text-classification"


def make_batches(harness: Harness, steps: int, size: int, length: int) -> list[Arrays]:
    if classifies(harness.task):
        arrays = _labelled_rows(harness, steps * size, length)
    else:
        arrays = _packed_rows(harness, steps * size, length)
    starts = range(0, steps * size, size)
    return [{name: rows[i : i + size] for name, rows in arrays.items()} for i in starts]


def pack(tokenizer: Any, texts: Iterable[str], rows: int, length: int) -> list[list[int]]:
    """Packs the texts into full rows, with an end token after each, repeating them as needed."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    stream = (i for text in texts for i in tokenizer.encode(text, add_special_tokens=False) + end)
    return batches.chunks(list(itertools.islice(itertools.cycle(stream), rows * length)), length)


def _packed_rows(harness: Harness, count: int, length: int) -> Arrays:
    """A causal model predicts each row itself, and an encoder-decoder the row that follows."""
    checkpoint, texts = harness.checkpoint, spool.plain_texts(harness.channel.scratch)
    width = length if checkpoint.is_causal else 2 * length
    ids = np.array(pack(harness.tokenizer, texts, count, width))
    checkpoint.check_ids(ids.max())
    return {"input_ids": ids[:, :length].copy(), "labels": ids[:, -length:].copy()}


def _labelled_rows(harness: Harness, count: int, length: int) -> Arrays:
    """A row for each text or pair, cut or padded to `length`."""
    task: Any = harness.task
    task.load(harness.checkpoint, harness.job.workload)
    if harness.config.pad_token_id is None:  # a decoder finds each row's last token by this id
        harness.config.pad_token_id = harness.checkpoint.special_tokens.pad_id
    records = list(itertools.islice(spool.read(harness.channel.scratch), count))
    task.check_kind(records[0].kind)
    rows = [row for (row,) in task.encode([record.input for record in records])]
    arrays = task.collate(rows)
    for name, values in arrays.items():
        filler = harness.config.pad_token_id if name == "input_ids" else 0
        missing = length - values.shape[1]
        arrays[name] = np.pad(values, ((0, 0), (0, missing)), constant_values=filler)
    arrays["labels"] = _labels(harness, task, records)
    harness.measurement.metrics["padding_share"] = 1 - float(arrays["attention_mask"].mean())
    harness.measurement.metrics["truncated_items"] = sum(row.is_truncated for row in rows)
    repeated = np.arange(count) % len(records)
    return {name: values[repeated] for name, values in arrays.items()}


def _labels(harness: Harness, task: Any, records: list[Record]) -> np.ndarray:
    """As transformers takes them: an id, or a row of floats for any other kind of head."""
    data = harness.job.data
    if data.label_column is not None:
        flags = task.labels_of(records)
        if flags is None:
            raise UnsupportedError("A regression head trains only on the built-in texts.")
    elif data.path:
        raise UnsupportedError("A classifier trains on labels. Set data.label_column.")
    else:
        harness.measurement.observed["training_labels"] = "made up: each class in turn"
        flags = np.eye(len(task.labels))[np.arange(len(records)) % len(task.labels)]
    flags = np.array(flags, np.float32)
    if task.kind != "single_label":
        return flags
    if len(blank := np.flatnonzero(~flags.any(1))):
        raise JobError(f"Input {blank[0] + 1:,} has no label. Give it one, or remove it.")
    return np.asarray(flags.argmax(1))
