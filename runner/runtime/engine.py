"""The one path from a caller's values to their answers, for `runner.load` and for an export."""

import numbers
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from runner.backends.harness import Harness
from runner.inputs import requests
from runner.inputs.records import Kind, SearchRole
from runner.runtime.predicting import Predicting
from runner.tasks.forward import ForwardTask
from runner.tasks.generative import GenerativeTask


@dataclass(frozen=True)
class Signature:
    """What a loaded model may be called with."""

    takes: list[Kind]
    takes_new_tokens: bool
    takes_role: bool = False
    needs_role: bool = False  # since a text has another vector in each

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

    def checked_role(self, role: Any) -> str | None:
        """Raises TypeError for a `role` that cannot be applied, and for a lack of one."""
        if role is None and not self.needs_role:
            return None
        if not self.takes_role:
            raise TypeError("role is for task=retrieval. Leave it out.")
        if role is None:
            raise TypeError(
                'This model embeds queries and passages differently. Pass role="query" or '
                'role="passage".'
            )
        if role not in get_args(SearchRole):
            raise TypeError(f'role must be "query" or "passage", not {role!r:.40}.')
        return str(role)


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
        if isinstance(task, ForwardTask) and "search_text" in task.takes:
            # A caller gives plain texts, and one role for them all.
            self.signature = Signature(["text"], False, takes_role=True, needs_role=task.needs_role)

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
    role: Any = None,
) -> list[Any]:
    """Checks a caller's values, and has `predict` answer them a chunk at a time."""
    new_tokens, role = signature.checked_length(new_tokens), signature.checked_role(role)
    answers = []
    for inputs in requests.to_inputs(values, signature.takes, scratch, limits, is_served):
        if role:
            inputs = [{"role": role, "text": text} for text in inputs]
        reply = predict(inputs, new_tokens)
        for warning in reply.warnings:
            warnings.warn(warning, stacklevel=3)
        answers += [reply.answers[index] for index in range(len(inputs))]
    return answers
