"""Finds the fastest setting that keeps the answers, proves it, and hands it over."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.errors import RefusedError, suggest
from runner.job import Job
from runner.result import Measurement
from runner.schema import Positive, Size
from runner.workloads.agreement import Agreement

if TYPE_CHECKING:
    from runner.session import Session

# What the search varies, and the value that means "not given".
SEARCHED = {
    "precision": "fp32",
    "precision.recipe": None,
    "optimization": "eager",
    "optimization.attention": "auto",
    "hardware.threads": None,
    "workload.batch_size": None,
    "workload.token_budget": 512,
    "workload.sort_by_length": True,
    "workload.workers": 1,
}


@dataclass(frozen=True)
class Tune(Agreement):
    max_latency_ms: Positive | None
    max_memory: Size | None
    budget_s: Positive
    hold: list[str]

    usual_model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def given(self, job: Job, keys: Collection[str]) -> Tune:
        def value(key: str) -> object:
            group, _, name = key.partition(".")
            return getattr(getattr(job, group), name or "name")

        held = [k for k in SEARCHED if k in (*keys, *self.hold) or value(k) != SEARCHED[k]]
        return dataclasses.replace(self, hold=held + [k for k in self.hold if k not in SEARCHED])

    def check(self, job: Job) -> None:
        for key in set(self.hold) - SEARCHED.keys():
            raise RefusedError(
                f"workload.hold: tune does not vary '{key}'. {suggest(key, SEARCHED)}"
            )

    def run(self, job: Job, session: Session) -> Measurement:
        from runner.workloads.tune.decision import decide

        return decide(job, self, session)
