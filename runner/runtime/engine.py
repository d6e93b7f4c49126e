"""The one path from a caller's values to their answers, for `runner.load` and for an export."""

import numbers
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runner.backends.harness import Harness
from runner.inputs import requests
from runner.inputs.records import Kind
from runner.runtime.predicting import Predicting
from runner.tasks.generative import GenerativeTask


@dataclass(frozen=True)
class Signature:
    """What a loaded model may be called with."""

    takes: list[Kind]
    takes_new_tokens: bool

    def checked_length(self, new_tokens: Any) -> int | None:
        """Raises TypeError for a `new_tokens` that cannot be applied."""
        if new_tokens is None:
            return None
        if not self.takes_new_tokens:
            raise TypeError("new_tokens is for text generation. Leave it out.")
        is_whole = isinstance(new_tokens, numbers.Integral) and not isinstance(new_tokens, bool)
        if not is_whole or new_tokens < 1:
            raise TypeError(f"new_tokens must be a whole number from 1 up, not {new_tokens!r:.40}.")
        return int(new_tokens)


class Reply(NamedTuple):
    answers: dict[int, Any]  # by the index of the input
    warnings: list[str]  # such as of tools that the chat template has no use for


class Engine:
    """A task and its model, loaded in this process."""

    def __init__(self, harness: Harness) -> None:
        assert isinstance(harness.job.workload, Predicting)
        self.harness, self.workload = harness, harness.job.workload
        task = self.workload.load_task(harness)
        harness.load()
        takes_new_tokens = isinstance(task, GenerativeTask) and not task.answers_whole
        self.signature = Signature(list(task.takes), takes_new_tokens)

    def predict(self, inputs: list[Any], new_tokens: int | None) -> Reply:
        """Answers this worker's share of the inputs."""
        notes = self.harness.checkpoint.warnings
        known = len(notes)
        answers = self.workload.predict(self.harness, inputs, new_tokens)
        return Reply(answers, notes[known:])


def answer(
    predict: Callable[[list[Any], int | None], Reply],
    signature: Signature,
    values: Any,
    new_tokens: Any,
    scratch: Path,
    limits: requests.Limits | None = None,
    is_served: bool = False,
) -> list[Any]:
    """Checks a caller's values, and has `predict` answer them a chunk at a time."""
    new_tokens = signature.checked_length(new_tokens)
    answers = []
    for inputs in requests.to_inputs(values, signature.takes, scratch, limits, is_served):
        reply = predict(inputs, new_tokens)
        for warning in reply.warnings:
            warnings.warn(warning, stacklevel=3)
        answers += [reply.answers[index] for index in range(len(inputs))]
    return answers
