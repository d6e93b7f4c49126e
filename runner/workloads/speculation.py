"""What a draft and a prefix cache add to a measurement, and what keeps it fair."""

from runner import stats
from runner.backends.harness import Harness
from runner.backends.speculation.length import MOST_TOKENS
from runner.inputs.batches import common_prefix
from runner.job import Job
from runner.models.protocols import Generated, Prompt

METRICS = ("accepted_share", "tokens_per_step")


def has_draft(job: Job) -> bool:
    return bool(job.get("optimization.draft"))


class Repeats:
    """A benchmark repeats its prompts, and users do not. So a repeat must find no more cached."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._latest: list[int] = []
        self._shared = 0  # by the latest prompt and the different one before it

    def before(self, prompt: Prompt) -> None:
        if prompt != self._latest:
            self._latest, self._shared = prompt, common_prefix(self._latest, prompt)
        self._harness.loaded.forget_prefix(kept=self._shared)


def add_figures(harness: Harness, answers: list[tuple[Prompt, Generated]]) -> None:
    """Takes each call's first prompt, and its answer. The sample is the prompt, once."""
    job, metrics = harness.job, harness.measurement.metrics
    if job.get("optimization.draft_tokens") and not has_draft(job):
        harness.warn("optimization.draft_tokens does nothing without optimization.draft.")
    distinct = {tuple(prompt): generated for prompt, generated in answers}.values()
    tallies = [generated.tally for generated in distinct if generated.tally]
    if not (tallies and has_draft(job)):
        return
    tokens = [len(generated.tokens[0]) for generated in distinct]
    steps = [tally.steps for tally in tallies]
    most = 1 + (job.get("optimization.draft_tokens") or MOST_TOKENS)
    metrics |= stats.mean_of_groups("tokens_per_step", tokens, steps, (1, most))
    if drafted := [tally for tally in tallies if tally.drafted_tokens]:
        accepted = [tally.accepted_tokens for tally in drafted]
        sizes = [tally.drafted_tokens for tally in drafted]
        metrics |= stats.share_of_groups("accepted_share", accepted, sizes)
    else:
        harness.warn("The draft proposed no token, so there is no accepted_share.")


def add_cached_share(harness: Harness, answers: list[tuple[Prompt, Generated]]) -> None:
    cached = [generated.tally.cached_tokens for _, generated in answers if generated.tally]
    if not (cached and harness.job.get("optimization.prefix_cache")):
        return
    tokens = sum(len(prompt) for prompt, _ in answers)
    harness.measurement.metrics["cached_share"] = sum(cached) / tokens
    if not any(cached):
        harness.warn(
            "The prefix cache had no hit. That takes two different prompts in a row that share "
            "their first 64 tokens."
        )
