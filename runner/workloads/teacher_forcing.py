"""Feeds the baseline's text to both sides of an agreement. Runs in workers.

The baseline leaves a sketch of its logits on disk, so the two models never share a process.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner import stats
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.loaded import Generated, PromptIds, TopTokens, ignore_step
from runner.errors import UnsupportedError
from runner.inputs.batches import chunks
from runner.inputs.records import Input
from runner.workloads.sketch import Sketch, listed_divergence, load_steps, save_steps

Rows = list[list[int]]
_MAX_LOSS = 600  # nats; its exponential is still a number that a result can hold


@dataclass
class Prompts:
    texts: list[str]
    rows: Rows
    inputs: list[Input] = field(default_factory=list)  # what the rows were tokenized from
    references: list[list[str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.inputs:
            self.rows = list(map(PromptIds, self.rows, self.inputs))


def answer(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int, side: str
) -> list[dict[str, Any]]:
    """For the candidate, returns each prompt's two texts, and its token-level figures."""
    if side == "candidate":
        pairs = _compare(harness, prompts, decoding, batch_size)
        score(
            harness,
            prompts,
            [pair["candidate"] for pair in pairs],
            decoding.fixed_length,
            batch_size,
        )
        return pairs
    scratch, rows, texts, unforced = harness.channel.scratch, [], [], None
    for index, (placed, generated) in enumerate(_generate(harness, prompts, decoding, batch_size)):
        rows += (targets := _targets(harness, generated, decoding.new_tokens))
        texts += texts_of(harness, [generated])
        steps, unforced = _forced(harness, placed, generated, targets)
        with (scratch / f"sketches-{index}").open("wb") as file:
            for own in steps:
                save_steps(own if isinstance(own, TopTokens) else Sketch.of(own), file)
    notes = {"rows": rows, "texts": texts, "prompts": vars(prompts), "unforced": unforced}
    notes["gives_logits"] = harness.loaded.gives_logits
    (scratch / "baseline.json").write_text(json.dumps(notes | {"ids": vocabulary_id(harness)}))
    score(harness, prompts, texts, decoding.fixed_length, batch_size)
    return []


def score(
    harness: Harness, prompts: Prompts, outputs: list[str], fixed_length: bool, batch_size: int
) -> None:
    """Records one side's own quality. A text that is held to a length is not its answer."""
    task: Any = harness.task
    if not fixed_length:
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
    harness.measurement.observed["vocabulary"] = vocabulary_id(harness)[:16]
    means = stats.mean_of_groups("perplexity", losses, sizes)
    return {name: math.exp(min(mean, _MAX_LOSS)) for name, mean in means.items()}


def _compare(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int
) -> list[dict[str, Any]]:
    scratch = harness.channel.scratch
    baseline = json.loads((scratch / "baseline.json").read_text())
    unforced = baseline["unforced"]  # why there are no token-level figures
    if baseline["ids"] == vocabulary_id(harness):
        prompts = Prompts(**baseline["prompts"])
    elif harness.job.get("workload.input_tokens"):
        raise UnsupportedError("Two vocabularies share no ids. Unset workload.input_tokens.")
    else:
        unforced = "The vocabularies differ"
    targets = chunks(baseline["rows"], batch_size)
    kind: Any = Sketch if baseline["gives_logits"] else TopTokens
    texts: list[str] = []
    figures: list[dict[str, Any]] = []
    for index, (placed, generated) in enumerate(_generate(harness, prompts, decoding, batch_size)):
        texts += texts_of(harness, [generated])
        if not unforced:
            steps, unforced = _forced(harness, placed, generated, targets[index])
            with (scratch / f"sketches-{index}").open("rb") as file:
                figures += [_divergence(load_steps(kind, file), own) for own in steps]
    figures = [{"unforced": unforced}] * len(texts) if unforced else figures
    if not (baseline["gives_logits"] and harness.loaded.gives_logits):
        texts, baseline["texts"] = (
            list(map(_trimmed, side)) for side in (texts, baseline["texts"])
        )
    columns = zip(prompts.texts, baseline["texts"], texts, figures, strict=True)
    return [{"prompt": p, "baseline": b, "candidate": c, **more} for p, b, c, more in columns]


def _trimmed(text: str) -> str:
    """Servers and tokenizers differ in outer space, and in a character that the limit has cut."""
    return text.rstrip("\ufffd").strip()


def _forced(
    harness: Harness, placed: Any, generated: Generated, targets: Rows
) -> tuple[Sequence[np.ndarray | TopTokens], str | None]:
    """Returns each row's steps, or else the reason that a server gives none."""
    if harness.loaded.gives_logits:
        return _logits(harness, placed, generated, targets), None
    try:
        return harness.loaded.top_tokens(placed, targets), None
    except UnsupportedError as error:
        return [], str(error)


def _divergence(old: Sketch | TopTokens, new: np.ndarray | TopTokens) -> dict[str, float]:
    if isinstance(old, Sketch) and not isinstance(new, TopTokens):
        return old.divergence(new)
    return listed_divergence(
        old.head() if isinstance(old, Sketch) else old,
        new if isinstance(new, TopTokens) else Sketch.of(new).head(),
    )


def _targets(harness: Harness, generated: Generated, limit: int) -> Rows:
    """A server gives no tokens, so both sides are fed those that its texts make."""
    if generated.texts is None:
        return generated.tokens
    rows = harness.tokenizer(generated.texts, add_special_tokens=False)["input_ids"]
    return [row[:limit] or [harness.checkpoint.special_tokens.pad_id] for row in rows]


def _generate(
    harness: Harness, prompts: Prompts, decoding: Decoding, batch_size: int
) -> Iterator[tuple[Any, Generated]]:
    """Yields each batch and its free outputs, with their logits where no setting has bent them."""
    groups, model = chunks(prompts.rows, batch_size), harness.loaded
    for number, rows in enumerate(groups, 1):
        harness.channel.progress(f"comparing outputs, batch {number} of {len(groups)}")
        placed = model.place_prompts(rows)
        model.seed(harness.job.seed)
        yield placed, model.generate(placed, decoding, ignore_step, decoding.is_plain)


def _logits(harness: Harness, placed: Any, generated: Generated, targets: Rows) -> list[np.ndarray]:
    # A model that generated the targets by itself has been fed them already.
    tables = generated.logits if generated.tokens == targets else None
    tables = tables or harness.loaded.teacher_force(placed, targets)
    tables = [table[: len(target)] for table, target in zip(tables, targets, strict=True)]
    if not all(np.isfinite(table.max(1)).all() for table in tables):
        raise harness.not_finite()
    return tables


def texts_of(harness: Harness, batches: Iterable[Generated]) -> list[str]:
    task: Any = harness.task
    return [text for batch in batches for text in batch.texts or task.detokenize(batch.tokens)]


def vocabulary_id(harness: Harness) -> str:
    """The same for two models whose ids mean the same."""
    vocabulary = sorted(harness.tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps([harness.checkpoint.head, vocabulary]).encode()).hexdigest()
