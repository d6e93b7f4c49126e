"""Feeds the baseline's text to both sides of an agreement. Runs in workers.

The baseline leaves a sketch of its logits on disk, so the two models never share a process.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.backends.harness import Harness
from runner.backends.interface import Decoding, Generated
from runner.errors import UnsupportedError
from runner.inputs.batches import chunks
from runner.workloads.sketch import Sketch

Rows = list[list[int]]


@dataclass
class Prompts:
    texts: list[str]
    rows: Rows


def answer(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int, side: str
) -> list[dict[str, Any]]:
    """For the candidate, returns each prompt's two texts, and its token-level figures."""
    if side == "candidate":
        return _compare(harness, prompts, decoding, batch_size)
    scratch, rows = harness.channel.scratch, []
    for index, (placed, generated) in enumerate(_generate(harness, prompts, decoding, batch_size)):
        tables = _logits(harness, placed, generated, generated.tokens)
        with (scratch / f"sketches-{index}").open("wb") as file:
            for array in (array for table in tables for array in Sketch.of(table)):
                np.save(file, array)
        rows += generated.tokens
    notes = {"rows": rows, "texts": _texts(harness, rows), "prompts": vars(prompts)}
    (scratch / "baseline.json").write_text(json.dumps(notes | {"ids": _vocabulary_id(harness)}))
    return []


def _compare(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int
) -> list[dict[str, Any]]:
    scratch = harness.channel.scratch
    baseline = json.loads((scratch / "baseline.json").read_text())
    shares_ids = baseline["ids"] == _vocabulary_id(harness)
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
                figures.append(Sketch(*(np.load(file) for _ in Sketch._fields)).divergence(table))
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


def _vocabulary_id(harness: Harness) -> str:
    """The same for two models whose ids mean the same."""
    vocabulary = sorted(harness.tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps([harness.checkpoint.head, vocabulary]).encode()).hexdigest()
