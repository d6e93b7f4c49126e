"""Finds the fastest setting that keeps the answers, validates it, and writes best.yaml."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from runner.backends import scheme_choice
from runner.errors import RefusedError, suggest
from runner.job import Job, Optimization
from runner.result import Measurement
from runner.schema import Positive, Size, hints
from runner.session import Session
from runner.tasks.task import Task
from runner.workloads.agreement import ComparisonKeys
from runner.workloads.tune import run

# What a tune varies besides the keys of schemes and back ends, with the value that is "not given".
SEARCHED = {
    "precision": "fp32",
    "optimization": Optimization.name,
    "optimization.attention": "auto",
    "hardware.threads": None,
    "workload.batch_size": None,
    "workload.token_budget": 512,
    "workload.sort_by_length": True,
    "workload.workers": 1,
}


@dataclass(frozen=True)
class Tune(ComparisonKeys):
    max_latency_ms: Positive | None
    max_memory: Size | None
    budget_s: Positive
    hold: list[str]

    default_model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    columns = ("speedup", "top1_agreement", "items_per_s", "output_tokens_per_s")
    tuning_keys = (*ComparisonKeys.tuning_keys, "budget_s", "hold")

    def given(self, job: Job, keys: Collection[str]) -> Self:
        unset = SEARCHED | dict.fromkeys(scheme_choice.tuned_keys(job))
        changed = [key for key, value in unset.items() if job.get(key) != value]
        held = [key for key in searched_keys(job) if key in (*keys, *changed)]
        return dataclasses.replace(self, hold=list(dict.fromkeys([*held, *self.hold])))

    def check(self, job: Job) -> None:
        keys = searched_keys(job)
        for key in self.hold:
            if key not in keys:
                raise RefusedError(
                    f"workload.hold: tune does not vary '{key}'. {suggest(key, keys)}"
                )

    def read_inputs(self, job: Job, task: Task, session: Session) -> None:
        """With no file, it takes larger built-in sets, since a gate needs hundreds of inputs."""
        session.read_inputs(job, task.takes, task.builtin_texts, large=True)

    def run(self, job: Job, session: Session) -> Measurement:
        return run.run(job, self, session)


def searched_keys(job: Job) -> list[str]:
    own = [key for key in hints(type(job.optimization)) if key not in hints(Optimization)]
    return [*SEARCHED, *scheme_choice.tuned_keys(job), *(f"optimization.{key}" for key in own)]
