"""The examples that an export answers again each time it loads. It is copied into each export."""

import base64
import copy
from pathlib import Path
from typing import Any

from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.export import answers
from runner.inputs import requests
from runner.job import Job
from runner.workloads import inference

NEW_TOKENS = 8


def record(harness: Harness, inputs: list[Any]) -> dict[str, Any]:
    """Returns what `check` takes. An image or a recording is a data URL."""
    task: Any = harness.task
    if "chat" in task.takes:  # rendered once, since a template may write today's date
        inputs = [task.render(prompt) for prompt in inputs]
    return {"inputs": inputs, "answers": _answer(harness, inputs)}


def check(harness: Harness, examples: dict[str, Any]) -> None:
    """Raises UnsupportedError unless the model answers as it did."""
    inputs, expected = examples["inputs"], examples["answers"]
    actual = _answer(harness, inputs)
    # In a reduced precision, a near-tie may fall the other way on another machine.
    is_exact = harness.job.precision.format == "fp32"
    is_same = answers.is_same if is_exact else answers.is_roughly_same
    changed = [i for i in range(len(inputs)) if not is_same(expected[i], actual[i])]
    if len(changed) > (0 if is_exact else len(inputs) // 2):
        first = changed[0]
        raise UnsupportedError(
            f"This export's answers differ here from those that it was made with, on "
            f"{len(changed)} of its {len(inputs)} examples. Copy the folder again and install its "
            "requirements.txt, or export on a machine of this kind. "
            + answers.difference(inputs[first], expected[first], actual[first])
        )


def without_sampling(job: Job) -> Job:
    """Sampled texts would differ by chance."""
    return job.updated({"workload.do_sample": False}) if job.get("workload.do_sample") else job


def _answer(harness: Harness, inputs: list[Any]) -> list[Any]:
    job, task = harness.job, harness.task
    if task.medium:
        folder = harness.channel.scratch
        inputs = [_saved(url, folder / f"example {index}") for index, url in enumerate(inputs)]
    harness.job = without_sampling(job)
    if "chat" in task.takes:
        harness.task = copy.copy(task)
        vars(harness.task).update(chat=False, system=None, template_kwargs=None)
    try:
        new_tokens = NEW_TOKENS if requests.has_length(job, task.takes) else None
        by_index = inference.predict(harness, inputs, new_tokens)
    finally:
        harness.job, harness.task = job, task
    return [by_index[index] for index in range(len(inputs))]


def _saved(url: str, path: Path) -> str:
    path.write_bytes(base64.b64decode(url.partition(",")[2]))
    return str(path)
