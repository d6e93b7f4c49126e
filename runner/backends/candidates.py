"""What a tune asks of back ends and schemes, and what they offer it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from runner.job import Job, Mode, Precision

if TYPE_CHECKING:
    from runner.tasks.task import Task

# The recipe of any job on a GPTQ, AWQ, compressed-tensors or FP8 checkpoint, in floats too.
PUBLISHED = "published"


@dataclass(frozen=True)
class Setting:
    """A precision that a back end or a scheme offers to the tuner."""

    precision: str
    recipe: str | None = None
    # Why it is unlikely to be the fastest. The tuner then tries it only if nothing else helps.
    skip_reason: str | None = None
    priority: float = 0  # among a back end's settings, a higher one is tried first
    keys: dict[str, Any] = field(default_factory=dict)  # more keys of `precision`

    SAVES_MEMORY: ClassVar[str] = "it saves memory, and costs time"

    def applied_to(self, job: Job, hold: Collection[str] = ()) -> Job:
        """Returns the job in this precision. The keys in `hold` keep the job's values."""
        precision = Precision(self.precision, self.precision, autocast=job.precision.autocast)
        recipe = PUBLISHED if job.precision.recipe == PUBLISHED else self.recipe
        values = {f"precision.{k}": v for k, v in ({"recipe": recipe} | self.keys).items()}
        values |= {key: job.get(key) for key in hold if key.startswith("precision.")}
        if "precision" in hold:
            values["precision.name"] = job.precision.name
        return dataclasses.replace(job, precision=precision).updated(values)


@dataclass(frozen=True)
class Target:
    """What is being tuned, and on which device."""

    mode: Mode
    is_cuda: bool
    emulated: list[str]  # the precisions that the device has no arithmetic for
    layers: int = 0  # the decoder's, where there is one; 0 where the config does not tell
    task: Task | None = None

    @property
    def has_fixed_shape(self) -> bool:
        """Whether all inputs have one shape, as images do."""
        return bool(self.task and self.task.has_fixed_shape)

    def settings(self, *precisions: str) -> list[Setting]:
        """A setting for each of these floats. An emulated one has a reason to be skipped."""
        settings = []
        for name in precisions:
            reason = f"this device only emulates {name}" if name in self.emulated else None
            settings.append(Setting(name, skip_reason=reason))
        return settings


class Tried(NamedTuple):
    job: Job
    speedup: float
