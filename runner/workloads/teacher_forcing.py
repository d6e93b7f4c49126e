"""Feeds the baseline's text to both sides of an agreement. Runs in workers.

The baseline leaves a sketch of its logits on disk, so the two models never share a process.
"""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner import stats
from runner.backends.harness import Harness
from runner.backends.interface import Decoding, Generated
from runner.errors import UnsupportedError
from runner.inputs.batches import chunks
from runner.inputs.records import Input
from runner.workloads.sketch import Sketch

Rows = list[list[int]]
_MAX_LOSS = 600  # nats; its exponential is still a number that a result can hold


@dataclass
class Prompts:
    texts: list[str]
    rows: Rows
    inputs: list[Input] = field(default_factory=list)  # what the rows were tokenized from
    references: list[list[str]] = field(default_factory=list)


def answer(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int, side: str
) -> list[dict[str, Any]]:
    """For the candidate, returns each prompt's two texts, and its token-level figures."""
    if side == "candidate":
        pairs = _compare(harness, prompts, decoding, batch_size)
        score(harness, prompts, [pair["candidate"] for pair in pairs], decoding, batch_size)
        return pairs
    scratch, rows = harness.channel.scratch, []
    for index, (placed, generated) in enumerate(_generate(harness, prompts, decoding, batch_size)):
        tables = _logits(harness, placed, generated, generated.tokens)
        with (scratch / f"sketches-{index}").open("wb") as file:
            for table in tables:
                Sketch.of(table).save(file)
        rows += generated.tokens
    texts = _texts(harness, rows)
    notes = {"rows": rows, "texts": texts, "prompts": vars(prompts)}
    (scratch / "baseline.json").write_text(json.dumps(notes | {"ids": vocabulary_id(harness)}))
    score(harness, prompts, texts, decoding, batch_size)
    return []


def score(
    harness: Harness, prompts: Prompts, outputs: list[str], decoding: Decoding, batch_size: int
) -> None:
    """Records one side's own quality. A text that is held to a length is not its answer."""
    task: Any = harness.task
    if not decoding.fixed_length:
        review = task.review(prompts.inputs, outputs, prompts.references or [[]] * len(outputs))
        harness.measurement.include(review)
        harness.warn(*review.warnings)
    if any(prompts.references):
        try:
            harness.measurement.metrics |= _perplexity(harness, prompts, batch_size)
        except UnsupportedError as error:
            harness.warn(f"There is no perplexity. {error}")


def _perplexity(harness: Harness, prompts: Prompts, batch_size: int) -> dict[str, float]:
    """Of each prompt's first reference, as far as the model's positions reach."""
    task: Any = harness.task
    limit, is_causal, pairs = harness.checkpoint.positions, harness.checkpoint.is_causal, []
    for row, prompt, references in zip(
        prompts.rows, prompts.inputs, prompts.references, strict=True
    ):
        if references and (target := task.tokenize_reference(prompt, references[0])):
            pairs.append((row, target))
    losses, sizes = [], []
    for number, batch in enumerate(groups := chunks(pairs, batch_size), 1):
        harness.channel.progress(f"scoring references, batch {number} of {len(groups)}")
        rows = [row for row, _ in batch]
        room = limit and limit - (max(map(len, rows)) if is_causal else 1)
        targets = [target[:room] for _, target in batch]
        placed = harness.loaded.place_prompts(rows)
        for table, target in zip(
            _logits(harness, placed, Generated([]), targets), targets, strict=True
        ):
            top = table.max(1)
            totals = np.log(np.exp(table - top[:, None]).sum(1, dtype=np.float64)) + top
            losses.append(float((totals - table[np.arange(len(target)), target]).sum()))
            sizes.append(len(target))
    if not sizes or not math.isfinite(sum(losses)):
        harness.warn("The model cannot give the references' tokens, so there is no perplexity.")
        return {}
    means = stats.mean_of_groups("perplexity", losses, sizes)
    return {name: math.exp(min(mean, _MAX_LOSS)) for name, mean in means.items()}


def _compare(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int
) -> list[dict[str, Any]]:
    scratch = harness.channel.scratch
    baseline = json.loads((scratch / "baseline.json").read_text())
    shares_ids = baseline["ids"] == vocabulary_id(harness)
    if shares_ids:
        prompts = Prompts(**baseline["prompts"])
    elif harness.job.get("workload.input_tokens"):
        raise UnsupportedError("Two vocabularies share no ids. Unset workload.input_tokens.")
    targets = chunks(baseline["rows"], batch_size)
    rows: Rows = []
    figures: list[dict[str, float]] = []
    for index, (placed, generated) in enumerate(_generate(harness, prompts, decoding, batch_size)):
        rows += generated.tokens
        if not shares_ids:
            figures += [{} for _ in generated.tokens]
            continue
        with (scratch / f"sketches-{index}").open("rb") as file:
            for table in _logits(harness, placed, generated, targets[index]):
                figures.append(Sketch.load(file).divergence(table))
    columns = zip(prompts.texts, baseline["texts"], _texts(harness, rows), figures, strict=True)
    return [{"prompt": p, "baseline": b, "candidate": c, **more} for p, b, c, more in columns]


def _generate(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int
) -> Iterator[tuple[Any, Generated]]:
    """Yields each batch and its free outputs, with their logits where no setting has bent them."""
    is_plain = not (decoding.fixed_length or decoding.do_sample or decoding.num_beams > 1)
    groups, model = chunks(prompts.rows, batch_size), harness.loaded
    for number, rows in enumerate(groups, 1):
        harness.channel.progress(f"comparing outputs, batch {number} of {len(groups)}")
        placed = model.place_prompts(rows)
        model.seed(harness.job.seed)
        yield placed, model.generate(placed, decoding, lambda: None, is_plain)


def _logits(harness: Harness, placed: Any, generated: Generated, targets: Rows) -> list[np.ndarray]:
    # A model that generated the targets by itself has been fed them already.
    tables = generated.logits if generated.tokens == targets else None
    tables = tables or harness.loaded.teacher_force(placed, targets)
    tables = [table[: len(target)] for table, target in zip(tables, targets, strict=True)]
    if not all(np.isfinite(table.max(1)).all() for table in tables):
        raise harness.not_finite()
    return tables


def _texts(harness: Harness, rows: Rows) -> list[str]:
    task: Any = harness.task
    return list(task.detokenize(rows))


def vocabulary_id(harness: Harness) -> str:
    """The same for two models whose ids mean the same."""
    vocabulary = sorted(harness.tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps([harness.checkpoint.head, vocabulary]).encode()).hexdigest()
