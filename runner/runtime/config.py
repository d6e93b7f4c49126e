"""An export's `model_config`: a few keys of its job, and the limits on a call."""

import dataclasses
from typing import Any

from runner.errors import RefusedError, suggest
from runner.inputs import requests
from runner.job import Job
from runner.runtime.engine import Signature
from runner.schema import Count, build, hints
from runner.system import machine

_JOB_KEYS = {"threads": "hardware", "new_tokens": "workload", "do_sample": "workload"}


@dataclasses.dataclass(frozen=True)
class Limits(requests.Limits):
    max_new_tokens: Count = 4096
    max_prompt_tokens: Count = 4096  # where the model states no limit


def defaults(job: Job, signature: Signature) -> dict[str, Any]:
    """The keys that bear on this model, for its MLmodel file."""
    values: dict[str, Any] = {"threads": None}
    names = list(Limits.keys(signature.takes))
    if signature.takes_new_tokens:
        values |= {name: job.get(f"workload.{name}") for name in ("new_tokens", "do_sample")}
        names += ["max_new_tokens", "max_prompt_tokens"]
    return values | {name: getattr(Limits, name) for name in names}


def limits(model_config: dict[str, Any]) -> Limits:
    known = [*_JOB_KEYS, *hints(Limits)]
    for key in model_config:
        if key not in known:
            raise RefusedError(f"model_config has no '{key}'. {suggest(key, known)}")
    given = {key: value for key, value in model_config.items() if value is not None}
    return build(Limits, {key: given[key] for key in given.keys() - _JOB_KEYS})


def job(values: dict[str, Any], measured_threads: int, model_config: dict[str, Any]) -> Job:
    values["hardware"]["threads"] = min(measured_threads, machine.usable_cores())
    for key, group in _JOB_KEYS.items():
        if model_config.get(key) is not None:
            values[group][key] = model_config[key]
    return build(Job, values)
