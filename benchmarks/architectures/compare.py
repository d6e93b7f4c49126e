"""Runs a row's model as `runner.load` does, and compares its answers with transformers' own."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.architectures.state import GENERATORS, VARIED, Cell, Row
from runner.backends.harness import Harness, open_backend
from runner.channel import Alone
from runner.errors import UnsupportedError
from runner.job import Job
from runner.models import padding
from runner.workloads import inference

ANSWERS = "answers.json"
NEW_TOKENS = 6
TOLERANCE = 2e-3  # of the largest value of an answer
# By their places among the answers. The second and the third input have one length.
_CALLS = {
    "a short input": [0],
    "a long input": [3],
    "a batch with no padding": [1, 2],
    "a padded batch": [0, 1, 3],
}


def run(folder: Path, row: Row, job: Job, scratch: Path) -> Cell:
    answers = json.loads((folder / ANSWERS).read_text())
    channel = Alone()
    channel.scratch = scratch
    try:
        harness = open_backend(job, channel)
        inference.of(job).load_task(harness)
        harness.load()
    except UnsupportedError as error:
        return Cell("refused", str(error))
    calls, refusals = _CALLS, []
    if (
        harness.backend.name == "compile" and row not in VARIED
    ):  # one row alone costs a second compile
        calls = {name: places for name, places in _CALLS.items() if len(places) > 1}
    for name, places in calls.items():
        print(f"Running {name}", flush=True)
        expected = [answers[place] for place in places]
        try:
            if row.kind in GENERATORS:
                difference = _generated_difference(harness, expected)
            else:
                difference = _forward_difference(harness, expected)
        except UnsupportedError as error:
            refusals.append(str(error))
            continue
        if difference:
            return Cell("wrong", f"For {name}, {difference}.")
    if refusals:
        return Cell("refused" if len(refusals) == len(calls) else "partly", refusals[0])
    return Cell("same")


def is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and _error(actual, expected) <= TOLERANCE


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Leaves out the logits by which a model rules a token out."""
    kept = expected > -1e4
    return float(np.abs(actual[kept] - expected[kept]).max() / np.abs(expected[kept]).max())


def _values_difference(actual: np.ndarray, expected: np.ndarray, place: int) -> str | None:
    if actual.shape != expected.shape:
        return f"output {place + 1} has the shape {actual.shape}, and not {expected.shape}"
    if not is_close(actual, expected):
        return f"output {place + 1} is off by {_error(actual, expected):.2%} of its largest value"
    return None


def _forward_difference(harness: Harness, expected: list[dict[str, Any]]) -> str | None:
    actual = inference.of(harness.job).predict(harness, [answer["input"] for answer in expected])
    for place, answer in enumerate(expected):
        values = actual[place]
        if isinstance(values, dict):
            values = list(values["scores"].values())
        if difference := _values_difference(np.array([values]), np.array(answer["values"]), place):
            return difference
    return None


def _generated_difference(harness: Harness, expected: list[dict[str, Any]]) -> str | None:
    """The logits too, since a random model's text may hardly depend on its prompt."""
    texts = inference.of(harness.job).predict(harness, [answer["input"] for answer in expected])
    for place, answer in enumerate(expected):
        if texts[place] != answer["text"] and not _has_tie(np.array(answer["values"])):
            return f"text {place + 1} is '{texts[place]}', and not '{answer['text']}'"
    lengths = [len(answer["ids"]) for answer in expected]
    for group in padding.prompt_groups(harness.config, lengths, NEW_TOKENS):  # as `predict` does
        prompts = harness.loaded.place_prompts([expected[place]["ids"] for place in group])
        targets = [expected[place]["tokens"] for place in group]
        for place, logits in zip(
            group, harness.loaded.teacher_force(prompts, targets), strict=True
        ):
            if difference := _values_difference(logits, np.array(expected[place]["values"]), place):
                return difference
    return None


def _has_tie(logits: np.ndarray) -> bool:
    """Whether rounding alone could choose another token at some step."""
    second, first = np.sort(logits)[:, -2:].T
    return bool((first - second < 1e-4 * np.abs(first)).any())
