"""Feeds the baseline's text to both sides of an agreement. Runs in workers.

The baseline leaves its logits on disk, so the two models never share a process or a device.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from runner.backends.generator import Batch, Generator
from runner.errors import UnsupportedError
from runner.inputs.batches import chunks
from runner.workloads.generation import Generation, Prompts

Rows = list[list[int]]


def record(generator: Generator, prompts: Prompts, workload: Generation) -> None:
    scratch, said = generator.backend.channel.scratch, []
    for index, (batch, rows, logits) in enumerate(_generate(generator, prompts.rows, workload)):
        steps = logits or generator.logits_along(batch, rows)
        _save([_of_row(generator, steps, i, row) for i, row in enumerate(rows)], scratch, index)
        said += rows
    notes = {"rows": said, "texts": generator.decode(said), "prompts": vars(prompts)}
    (scratch / "baseline.json").write_text(json.dumps(notes | {"kind": _kind(generator)}))


def compare(generator: Generator, prompts: Prompts, workload: Generation) -> list[dict[str, Any]]:
    """One pair of outputs a prompt, with token-level figures where the vocabularies are one."""
    scratch = generator.backend.channel.scratch
    baseline = json.loads((scratch / "baseline.json").read_text())
    comparable = baseline["kind"] == _kind(generator)
    if comparable:
        prompts = Prompts(**baseline["prompts"])
    elif workload.input_tokens:
        raise UnsupportedError("Two vocabularies share no ids. Unset workload.input_tokens.")
    targets = chunks(baseline["rows"], workload.batch_size)
    said: Rows = []
    figures: list[dict[str, float]] = []
    for index, (batch, rows, logits) in enumerate(_generate(generator, prompts.rows, workload)):
        said += rows
        if not comparable:
            figures += [{} for _ in rows]
            continue
        # Where the candidate said the same, it has been fed the baseline's text already.
        if rows != targets[index] or not logits:
            logits = generator.logits_along(batch, targets[index])
        expected = torch.load(scratch / f"logits-{index}.pt", weights_only=True)
        for i, row in enumerate(targets[index]):
            figures.append(divergence(expected[i], _of_row(generator, logits, i, row)))
    texts = zip(prompts.texts, baseline["texts"], generator.decode(said), figures, strict=True)
    return [{"prompt": p, "baseline": b, "candidate": c, **more} for p, b, c, more in texts]


def divergence(baseline: torch.Tensor, candidate: torch.Tensor) -> dict[str, float]:
    """From two tables of logits, a row for each token. KL is from the baseline, in nats."""
    width = min(baseline.shape[1], candidate.shape[1])  # some models pad their vocabulary
    old, new = (logits[:, :width].double().log_softmax(-1) for logits in (baseline, candidate))
    terms = torch.where(old.isneginf(), 0, old.exp() * (old - new))
    return {
        "tokens": len(old),
        "top1_matches": int((old.argmax(-1) == new.argmax(-1)).sum()),
        "kl_mean": max(0.0, float(terms.sum(-1).mean())),
    }


def _generate(
    generator: Generator, rows: Rows, workload: Generation
) -> Iterator[tuple[Batch, Rows, list[torch.Tensor]]]:
    """Each batch and its free outputs, with their logits where no setting has bent them."""
    plain = not (workload.fixed_length or workload.do_sample or workload.num_beams > 1)
    settings, batches = generator.settings(workload), chunks(rows, workload.batch_size)
    for number, chunk in enumerate(batches, 1):
        generator.backend.channel.progress(f"comparing outputs, batch {number} of {len(batches)}")
        batch = generator.batch(chunk)
        generator.seed()
        answer = generator.generate(batch, settings, keep_logits=plain)
        yield batch, generator.new_tokens(batch, answer), answer.logits


def _of_row(
    generator: Generator, steps: list[torch.Tensor], index: int, row: list[int]
) -> torch.Tensor:
    logits = torch.stack([step[index] for step in steps[: len(row)]])
    if not logits.amax(-1).isfinite().all():
        raise generator.backend.not_finite()
    return logits


def _save(logits: list[torch.Tensor], scratch: Path, index: int) -> None:
    if shutil.disk_usage(scratch).free < sum(table.nbytes for table in logits) + 2**28:
        raise UnsupportedError("Its logits would fill the disk. Lower data.limit or new_tokens.")
    torch.save(logits, scratch / f"logits-{index}.pt")


def _kind(generator: Generator) -> str:
    """The same for two models whose ids mean the same."""
    vocabulary = sorted(generator.tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps([generator.task, vocabulary]).encode()).hexdigest()
