"""What an export lets in: which files it opens, and how large an input may be.

It is copied into each export.
"""

import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.inputs import frames, requests
from runner.job import Job
from runner.schema import Count


@dataclasses.dataclass(frozen=True)
class Intake(requests.Limits):
    """Its fields are keys of `model_config`. Its methods raise TypeError or JobError."""

    max_new_tokens: Count = 4096
    max_prompt_tokens: Count = 4096  # where the model states no limit

    @classmethod
    def defaults(cls, job: Job, takes: Sequence[str]) -> dict[str, Any]:
        """The keys that bear on this model."""
        keys = list(cls.keys(takes))
        if requests.has_length(job, takes):
            keys += ["max_new_tokens", "max_prompt_tokens"]
        return {key: getattr(cls, key) for key in keys}

    def chunks(self, given: Any, takes: Sequence[str], scratch: Path) -> Iterator[list[Any]]:
        return requests.to_inputs(frames.listed(given, takes), takes, scratch, self, is_served())

    def inputs(self, given: Any, takes: Sequence[str], scratch: Path) -> list[Any]:
        return [value for chunk in self.chunks(given, takes, scratch) for value in chunk]

    def check_length(self, new_tokens: int | None) -> None:
        if new_tokens and new_tokens > self.max_new_tokens:
            raise TypeError(
                f"new_tokens is over this model's max_new_tokens of {self.max_new_tokens:,}. "
                "Lower it."
            )


def is_served() -> bool:
    """Whether this process is MLflow's server, which says so only after loading, or MLServer."""
    is_mlflows = os.environ.get("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "").lower() in ("true", "1")
    return is_mlflows or "mlserver" in sys.modules
