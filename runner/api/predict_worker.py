"""The worker side of `runner.load`: keeps the model loaded, and answers its share of the inputs."""

from dataclasses import dataclass
from typing import Any

from runner.backends.harness import open_backend
from runner.channel import Channel
from runner.inputs import examples
from runner.job import Job
from runner.runtime.engine import Engine, Reply, Signature
from runner.workloads import predictions

_WARM_UP_TOKENS = 2
_engine: Engine | None = None


@dataclass
class Answered:
    answers: str  # (index, answer) pairs, as `predictions.dumps` writes them
    warnings: list[str]

    @classmethod
    def of(cls, reply: Reply) -> "Answered":
        return cls(predictions.dumps(list(reply.answers.items())), reply.warnings)


def engine(job: Job, channel: Channel) -> Engine:
    """Loads the model at the first call in this process."""
    global _engine
    if not _engine:
        _engine = Engine(open_backend(job, channel))
    return _engine


def warm_up(job: Job, channel: Channel) -> Signature:
    """Pays for loading, and for any conversion or compile, before the first call."""
    loaded, new_tokens = engine(job, channel), None
    if loaded.signature.takes_new_tokens:  # a saved limit may be thousands
        new_tokens = job.get("workload.new_tokens") or _WARM_UP_TOKENS
    example = examples.cheapest(loaded.signature.takes)
    for rows in {job.get("workload.batch_size") or 2, 1}:  # a single row compiles separately
        loaded.predict([example] * rows * job.workload.worker_count, new_tokens)
    return loaded.signature


def predict(job: Job, channel: Channel, inputs: list[Any], new_tokens: int | None) -> Answered:
    return Answered.of(engine(job, channel).predict(inputs, new_tokens))
