"""The workers' side of `runner.load`: each keeps its model, and answers its share of the texts."""

from typing import Any

from runner.backends.harness import open_backend
from runner.channel import Channel
from runner.job import Job
from runner.result import Measurement
from runner.workloads import inference, predictions

_loaded: list[Any] = []


def predict(job: Job, channel: Channel, texts: list[str]) -> Measurement:
    workload = inference.of(job)
    if not _loaded:
        harness = open_backend(job, channel)
        workload.load_task(harness)
        harness.load()
        _loaded.append(harness)
    # A lone surrogate is no Unicode, and tokenizers refuse it.
    answers = workload.predict(
        _loaded[0], [text.encode(errors="replace").decode() for text in texts]
    )
    return Measurement(observed={"answers": predictions.dumps(list(answers.items()))})
