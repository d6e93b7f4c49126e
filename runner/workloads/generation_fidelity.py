"""Whether two generative models give the same texts and the same next tokens."""

from __future__ import annotations

import dataclasses
import difflib
from typing import TYPE_CHECKING, Any

from runner import stats
from runner.job import Job
from runner.result import Measurement
from runner.workloads import generation

if TYPE_CHECKING:
    from runner.backends.generator import Generator
    from runner.channel import Channel


def answer(job: Job, channel: Channel, side: str) -> Measurement:
    """Lets one side answer every prompt, untimed. The candidate's outputs are the pairs."""
    workload = job.workload
    assert isinstance(workload, generation.Generation)
    generator, prompts = generation.load(job, workload, channel)
    outputs = pairs(generator, prompts, workload, side)
    return dataclasses.replace(generator.backend.finish({}), outputs=outputs)


def pairs(
    generator: Generator, prompts: generation.Prompts, workload: generation.Generation, side: str
) -> list[dict[str, Any]]:
    from runner.workloads import teacher

    if side == "baseline":
        teacher.record(generator, prompts, workload)
        return []
    found = teacher.compare(generator, prompts, workload)
    return [p | {"similarity": similarity(p["baseline"], p["candidate"])} for p in found]


def similarity(first: str, second: str) -> float:
    # With autojunk, the ratio collapses on texts of 200 characters or more.
    return difflib.SequenceMatcher(None, first, second, autojunk=False).ratio()


def compare(pairs: list[dict[str, Any]]) -> Measurement:
    def column(name: str) -> list[Any]:
        return [pair[name] for pair in pairs]

    found = Measurement(outputs=pairs)
    matches = sum(pair["baseline"] == pair["candidate"] for pair in pairs)
    found.metrics = {
        "compared_items": len(pairs),
        **stats.rate("exact_match_rate", matches, len(pairs)),
        **stats.rate("text_similarity", sum(column("similarity")), len(pairs)),
    }
    if "tokens" not in pairs[0]:
        found.warnings.append("The vocabularies differ, so there is no top-1 agreement or KL.")
        return found
    tokens, sums = column("tokens"), [pair["kl_mean"] * pair["tokens"] for pair in pairs]
    found.metrics["compared_tokens"] = sum(tokens)
    found.metrics |= stats.share_of_groups("top1_agreement", column("top1_matches"), tokens)
    found.metrics |= stats.mean_of_groups("kl_mean", sums, tokens)
    return found
