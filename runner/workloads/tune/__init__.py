"""Finds the fastest setting that keeps the answers, validates it, and writes best.yaml."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from runner.errors import RefusedError, suggest
from runner.job import Job, Optimization
from runner.result import Measurement
from runner.schema import Positive, Size, hints
from runner.session import Session
from runner.tasks.task import Task
from runner.workloads.agreement import Agreement
from runner.workloads.tune.decision import decide

# What the search varies, besides a back end's own keys, and the value that means "not given".
SEARCHED = {
    "precision": "fp32",
    "precision.recipe": None,
    "precision.block_size": None,
    "precision.float_head": None,
    "precision.compute_dtype": None,
    "optimization": Optimization.name,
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
    columns = ("speedup", "top1_agreement", "items_per_s", "output_tokens_per_s")
    tuning_keys = (*Agreement.tuning_keys, "budget_s", "hold")

    def given(self, job: Job, keys: Collection[str]) -> Self:
        changed = [key for key, usual in SEARCHED.items() if job.get(key) != usual]
        held = [key for key in _searched(job) if key in (*keys, *changed)]
        return dataclasses.replace(self, hold=list(dict.fromkeys([*held, *self.hold])))

    def check(self, job: Job) -> None:
        for key in set(self.hold) - set(_searched(job)):
            raise RefusedError(
                f"workload.hold: tune does not vary '{key}'. {suggest(key, _searched(job))}"
            )

    def read_inputs(self, job: Job, task: Task, session: Session) -> None:
        """With no file, it takes larger built-in sets, since a gate needs hundreds of inputs."""
        session.read_inputs(job, task.takes, task.builtin_texts, large=True)

    def run(self, job: Job, session: Session) -> Measurement:
        return decide(job, self, session)


def _searched(job: Job) -> list[str]:
    own = [key for key in hints(type(job.optimization)) if key not in hints(Optimization)]
    return [*SEARCHED, *(f"optimization.{key}" for key in own)]
