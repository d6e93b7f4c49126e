"""Whether a candidate gives its baseline's answers, and what it saves."""

from __future__ import annotations

import dataclasses
import difflib
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner import stats
from runner.errors import UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count, Share
from runner.workloads import generation, pairing
from runner.workloads.generation import Generation, Prompts

if TYPE_CHECKING:
    from runner.channel import Channel
    from runner.session import Session


@dataclass(frozen=True)
class Agreement(Generation):
    min_agreement: Share | None
    timed_items: Count | None
    timed_tokens: Count | None

    usual_model = "google/flan-t5-small"
    uses_baseline = True

    def run(self, job: Job, session: Session) -> Measurement:
        alone = [
            session.call_sides({side: one}, answer, "fidelity", side=side)[side]
            for side, one in pairing.sides_of(job).items()
        ]
        # Under a device map, each side spreads itself by the memory that it finds free.
        free = 0 if job.hardware.device_map else session.result.environment.get("gpu_free_bytes", 0)
        found = pairing.compare_speed(job, session, measure, pairing.fit_together(alone, free))
        found.outputs = alone[-1].outputs
        found.metrics |= fidelity(found.outputs)
        if self.do_sample:
            found.warnings.append("Sampled texts part by chance; judge by top-1 agreement and KL.")
        if "top1_agreement" not in found.metrics:
            found.warnings.append("The vocabularies differ, so there is no top-1 agreement or KL.")
        if self.min_agreement is not None:
            found.metrics["gate_passed"] = int(
                found.metrics["top1_agreement"] >= self.min_agreement
            )
        return found


def answer(job: Job, channel: Channel, side: str) -> Measurement:
    """Lets one side answer every prompt, untimed. The candidate's outputs are the pairs."""
    from runner.workloads import teacher

    workload = job.workload
    assert isinstance(workload, Agreement)
    generator, prompts = generation.load(job, workload, channel)
    if side == "baseline":
        teacher.record(generator, prompts, workload)
        return generator.backend.finish({})
    pairs = teacher.compare(generator, prompts, workload)
    if workload.min_agreement is not None and "tokens" not in pairs[0]:
        raise UnsupportedError(
            "Its vocabulary is not the baseline's, so top-1 agreement has no meaning. "
            "Unset workload.min_agreement."
        )
    found = generator.backend.finish({})
    found.outputs = [p | {"similarity": similarity(p["baseline"], p["candidate"])} for p in pairs]
    return found


def measure(job: Job, channel: Channel) -> Measurement:
    """Times whole batches at one fixed length, since one side may talk longer than the other."""
    workload = job.workload
    assert isinstance(workload, Agreement)
    generator, prompts = generation.load(job, workload, channel)
    size, wanted = workload.batch_size, workload.timed_items or len(prompts.rows)
    count = math.ceil(wanted / size) * size
    tokens = min(workload.timed_tokens or workload.new_tokens, workload.new_tokens)
    timed = dataclasses.replace(workload, new_tokens=tokens, fixed_length=True)
    some = Prompts(prompts.texts[:count], prompts.rows[:count])
    found = generation.time_generation(generator, some, timed)
    found.observed |= {"timed_items": len(some.rows), "timed_tokens": tokens}
    return found


def similarity(first: str, second: str) -> float:
    # With autojunk, the ratio collapses on texts of 200 characters or more.
    return difflib.SequenceMatcher(None, first, second, autojunk=False).ratio()


def fidelity(pairs: list[dict[str, Any]]) -> dict[str, float]:
    def column(name: str) -> list[Any]:
        return [pair[name] for pair in pairs]

    ones = [1] * len(pairs)
    matches = [pair["baseline"] == pair["candidate"] for pair in pairs]
    found = {
        "compared_items": len(pairs),
        **stats.share_of_groups("exact_match_rate", matches, ones),
        **stats.share_of_groups("text_similarity", column("similarity"), ones),
    }
    if "tokens" in pairs[0]:
        sums = [pair["kl_mean"] * pair["tokens"] for pair in pairs]
        found["compared_tokens"] = sum(column("tokens"))
        found |= stats.share_of_groups("top1_agreement", column("top1_matches"), column("tokens"))
        found |= stats.mean_of_groups("kl_mean", sums, column("tokens"))
    return found
