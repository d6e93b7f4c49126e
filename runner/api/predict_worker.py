"""The worker side of `runner.load`: keeps the model loaded, and predicts its share of the texts."""

from typing import Any

from runner.backends.harness import open_backend
from runner.channel import Channel
from runner.job import Job
from runner.result import Measurement
from runner.workloads import inference, predictions

_loaded: list[Any] = []


def load(job: Job, channel: Channel) -> Measurement:
    if not _loaded:
        harness = open_backend(job, channel)
        inference.running(harness).load_task(harness)
        harness.load()
        _loaded.append(harness)
    return Measurement(observed={"takes": _loaded[0].task.takes})


def harness() -> Any:
    return _loaded[0]


def predict(job: Job, channel: Channel, texts: list[Any], new_tokens: int | None) -> Measurement:
    load(job, channel)
    known = len(notes := _loaded[0].checkpoint.warnings)
    answers = predictions.dumps(list(inference.predict(_loaded[0], texts, new_tokens).items()))
    return Measurement(observed={"answers": answers, "warnings": notes[known:]})
