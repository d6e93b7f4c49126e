"""The keys of a load test, and what follows from them alone."""

from dataclasses import dataclass
from typing import Literal

from runner.backends.interface import Decoding
from runner.job import Job
from runner.schema import Count, Positive, TopP

MAX_REQUESTS, MAX_CONCURRENCY = 10_000_000, 20_000


@dataclass(frozen=True)
class LoadKeys:
    concurrency: Count | None
    rate: Positive | None
    arrivals: Literal["poisson", "constant"]
    requests: Count | None
    new_tokens: Count
    input_tokens: Count | None
    fixed_length: bool
    max_ttft_ms: Positive | None
    max_inter_token_ms: Positive | None
    max_latency_ms: Positive | None
    find_rate: bool
    attainment: TopP

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.new_tokens, self.fixed_length, 1, False, None, None, None)

    @property
    def has_objectives(self) -> bool:
        return any((self.max_ttft_ms, self.max_inter_token_ms, self.max_latency_ms))

    def meets(self, ttft_ms: float, inter_token_ms: float, latency_ms: float) -> bool:
        return (
            ttft_ms <= (self.max_ttft_ms or ttft_ms)
            and inter_token_ms <= (self.max_inter_token_ms or inter_token_ms)
            and latency_ms <= (self.max_latency_ms or latency_ms)
        )

    def count_at(self, rate: float, seconds: float) -> int:
        """How many requests a schedule holds."""
        return self.requests or max(1, round(min(rate * seconds, MAX_REQUESTS)))


def of(job: Job) -> LoadKeys:
    assert isinstance(job.workload, LoadKeys)
    return job.workload
