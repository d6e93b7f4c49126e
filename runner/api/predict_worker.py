"""The worker side of `runner.load`: keeps the model loaded, and predicts its share of the texts."""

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
    # Tokenizers refuse a lone surrogate, which is not valid Unicode.
    texts = [text.encode(errors="replace").decode() for text in texts]
    answers = workload.predict(_loaded[0], texts)
    return Measurement(observed={"answers": predictions.dumps(list(answers.items()))})
