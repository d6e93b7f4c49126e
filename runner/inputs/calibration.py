"""The prompts that calibrate a generator: from `precision.calibration`, or built in.

That key names a data file, which the parent reads. Or it holds the prompts themselves, as a data:
URL, so that a best.yaml needs no other file.
"""

import gzip
import hashlib
import json
import zlib
from collections.abc import Callable
from typing import Any

from runner.errors import RefusedError
from runner.inputs import batches, locations
from runner.inputs.builtin import CALIBRATION_PROMPTS
from runner.inputs.reader import Reader
from runner.inputs.records import Input, Record, messages_of
from runner.job import Data, Job

KEY = "precision.calibration"
COUNT = 32
_MAX_ROWS = 10_000  # of a file, among which the prompts are chosen
_SMOOTHING_COUNT = 16


def built_in(given: list[Any], rounding: str) -> list[str]:
    """The texts that fill up the `given` prompts. Smoothing alone needs only a few short ones."""
    if not given and rounding == "nearest":
        return [record.text for record in Reader(Data(limit=_SMOOTHING_COUNT), "comments.csv")]
    texts = [record.text for record in Reader(Data(), CALIBRATION_PROMPTS)]
    return texts[: max(0, COUNT - len(given))]


def read(value: str) -> list[Any]:
    """Returns the prompts for a value of the key. Raises RefusedError."""
    if locations.is_data_url(value):
        return _unpacked(value)
    try:
        records = list(Reader(Data(path=value, limit=_MAX_ROWS)))
    except RefusedError as error:
        reason = str(error).replace("data.path", KEY)
        if "data." in reason.replace(value, ""):
            reason += " The keys of `data` do not apply to it, so save its prompts by themselves."
        raise RefusedError(f"{KEY}: {reason}") from None
    distinct = list({_contents(record.input): record.input for record in records}.values())
    return list(batches.spread(distinct, len(distinct), COUNT))


def given(job: Job) -> list[Any]:
    """The user's prompts, or none. A worker never opens their file."""
    if not (value := job.get(KEY)):
        return []
    return job.calibrations.get(value) or _unpacked(value)


def packed(prompts: list[Any]) -> str:
    data = gzip.compress(json.dumps(prompts).encode(), mtime=0)
    return locations.data_url(data, "application/gzip")


def _unpacked(url: str) -> list[Any]:
    try:
        return list(json.loads(gzip.decompress(locations.decoded(url))))
    except (ValueError, TypeError, OSError, EOFError, zlib.error):
        raise RefusedError(
            f"The prompts in {KEY} are cut short or damaged. Copy the best.yaml again."
        ) from None


def digest(job: Job) -> str | None:
    """Tells the user's prompts apart, wherever they come from."""
    prompts = given(job)
    return hashlib.sha256(json.dumps(prompts).encode()).hexdigest() if prompts else None


def is_none_of(prompts: list[Any]) -> Callable[[Record], bool]:
    seen = set(map(_contents, prompts))
    return lambda record: _contents(record.input) not in seen


def _contents(prompt: Input) -> str:
    """A text is the same prompt as a chat that holds nothing else."""
    if isinstance(prompt, list | dict):
        return "\n".join(str(message["content"]).strip() for message in messages_of(prompt))
    return str(prompt).strip()
