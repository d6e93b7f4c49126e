"""The settings that a tune may try. A candidate is a plain encoder or generation job."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar

from runner.backends.interface import Backend, Setting, Target, backend_of
from runner.job import Job, Optimization
from runner.schema import hints
from runner.system import machine
from runner.workloads.encoder import Encoder
from runner.workloads.generation import Generation

if TYPE_CHECKING:
    from runner.workloads.tune import Tune

BATCH_SIZE = "workload.batch_size"
TOKEN_BUDGET = "workload.token_budget"
WORKERS = "workload.workers"
_SETTING_KEYS = ("recipe", "block_size", "float_head", "compute_dtype")
_BATCH_SIZES = [2**power for power in range(11)]
_CALL_SHARE, _ALWAYS_AFFORDABLE = 0.01, 16  # of the budget, for one call; and in rows
# New tokens, and what they cost in tokens of a trial, since the prompt is as long as ever.
_SHORTER_ANSWERS = {32: 32, 16: 24}

# A key, and the values to try in order for as long as they help.
Axis = tuple[str, list[Any]]


def engine_of(job: Job) -> tuple[str, ...]:
    """What decides the arithmetic, and so the answers."""
    recipe = job.precision.recipe if job.precision.format in ("int8", "int4") else None
    blocks = job.precision.block_size and f"in blocks of {job.precision.block_size}"
    head = "with a float head" if job.precision.float_head else None
    dtype = job.precision.compute_dtype if job.precision.quantized else None
    details = [recipe, blocks, head, dtype and f"computed in {dtype}"]
    return (job.optimization.name, job.precision.name, *filter(None, details))


def describe(job: Job) -> str:
    backend, size = job.optimization, job.get(BATCH_SIZE)
    words = [*engine_of(job)]
    if backend.attention != "auto":
        words.append(f"{backend.attention} attention")
    if not backend_of(job).is_served:
        words += [f"{k}={v}" for k, v in vars(backend).items() if k not in hints(Optimization)]
    elif job.model.file:
        words.append(PurePath(job.model.file).name)
    parts = [
        " ".join(words),
        f"batch {size}" if size else f"{job.get(TOKEN_BUDGET)} tokens a batch",
    ]
    if job.get("workload.sort_by_length") is False:
        parts.append("file order")
    if job.workload.worker_count > 1:
        parts.append(f"{job.workload.worker_count} workers")
    if threads := job.hardware.threads:
        parts.append("1 thread" if threads == 1 else f"{threads} threads")
    return ", ".join(parts)


@dataclass
class Space(ABC):
    """A subclass holds all that tuning must know of one workload."""

    tune: Tune
    plain: Job  # the user's settings, as a job of that workload
    target: Target
    backends: list[Backend]
    max_rows: int = _BATCH_SIZES[-1]

    rate: ClassVar[str]  # the metric that is tuned
    # Whether a timed pass yields the answers too. If not, only an engine's first trial has any.
    timing_gives_answers: ClassVar[bool]
    sample_items: ClassVar[int] = 24  # for a first look at each engine
    min_search_items: ClassVar[int]
    min_timed_items: ClassVar[int]
    timed_share: ClassVar[float]  # of the budget, for the baseline's timed run in the validation
    # The time of a likely candidate's answers, and of both sides' timed runs, in baseline passes.
    answer_cost: ClassVar[float]
    timing_cost: ClassVar[float]
    reference_cost: ClassVar[float] = 1  # of the baseline's own answers, in the same unit
    # The keys in which what suited one engine is the first guess for the next.
    shared_keys: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def of(tune: Tune, plain: Job, target: Target, backends: list[Backend]) -> Space:
        kinds: dict[type, Any] = {Encoder: EncoderSpace, Generation: GenerationSpace}
        if target.medium == "image":
            kinds[Encoder] = ImageSpace
        if target.medium == "audio":
            kinds[Generation] = SpeechSpace
        return kinds[type(plain.workload)](tune, plain, target, backends)

    def holds(self, key: str) -> bool:
        return key in self.tune.hold

    def allows(self, job: Job) -> bool:
        """Whether a job has every value that the user gave."""
        return all(job.get(key) == self.plain.get(key) for key in self.tune.hold)

    @property
    def baseline(self) -> Job:
        """A batch size that the user gives binds it too."""
        return self.plain.as_baseline().updated({BATCH_SIZE: self.tune.batch_size or 1})

    @property
    def baseline_sizes(self) -> list[int]:
        return [] if self.tune.batch_size else [n for n in _BATCH_SIZES[1:] if n <= self.max_rows]

    def first_tries(self, batch_size: int) -> list[tuple[Job, str | None]]:
        """Returns a job for each engine, cheap ones first, with its back end's doubt."""
        start, tries = self._start(batch_size), list[tuple[Job, str | None]]()
        for backend in self._backends():
            settings = backend.candidates(self.target)
            if self.holds("precision"):
                own = self.plain.precision.format
                settings = [setting for setting in settings if setting.precision == own]
                if not settings and (own in backend.precisions or self.holds("optimization")):
                    settings = [Setting(own)]
            for setting in settings:
                offered = {f"precision.{k}": getattr(setting, k) for k in _SETTING_KEYS}
                values = {key: value for key, value in offered.items() if not self.holds(key)}
                if not self.holds("precision"):
                    values |= dict.fromkeys(
                        ("precision.name", "precision.format"), setting.precision
                    )
                if start.model.is_gguf and not (backend.is_served or self.holds("optimization")):
                    values["model.file"] = None
                job = dataclasses.replace(start, optimization=backend).updated(values)
                if all(job != known for known, _ in tries):
                    tries.append((job, setting.doubt))
        return tries

    def _backends(self) -> list[Backend]:
        if self.holds("optimization"):
            return [backend_of(self.plain)]
        able = [backend for backend in self.backends if self.target.mode in backend.modes]
        able = [
            b for b in able if self.target.medium in (None, *b.media) and b.is_offered(self.plain)
        ]
        able.sort(key=lambda backend: backend.setup_cost(self.target))
        return [dataclasses.replace(b, attention=self.plain.optimization.attention) for b in able]

    def axes(self, job: Job) -> Iterator[Axis]:
        axes, cores = self._own_axes(job), machine.usable_cores()
        has_threads = backend_of(job).takes_threads and not self.target.is_cuda
        if has_threads and cores >= 4 and job.workload.worker_count == 1:
            axes.append(("hardware.threads", [n for n in _BATCH_SIZES[::-1] if 1 < n < cores]))
        for key, values in backend_of(job).tuning_axes(self.target).items():
            axes += [(f"optimization.{key}", [value]) for value in values]
        return (axis for axis in axes if not self.holds(axis[0]))

    def step(self, job: Job, values: dict[str, Any]) -> Job:
        return job.updated(values)

    def for_trial(self, job: Job, is_sample: bool) -> Job:
        return job

    def work_per_item(self, job: Job) -> int:
        """In the unit of `rate`."""
        return 1

    def answer_lengths(self) -> list[tuple[dict[str, Any], float]]:
        """Keys for ever shorter answers in the validation, each with its share of the time."""
        return [({}, 1.0)]

    def affordable_rows(self, rate: float) -> int:
        """The largest batch that a trial has time for, at the baseline's rate."""
        items_per_s = rate / self.work_per_item(self.for_trial(self.plain, False))
        return max(_ALWAYS_AFFORDABLE, int(_CALL_SHARE * self.tune.budget_s * items_per_s))

    @abstractmethod
    def limit_rows(self, search_items: int, held_out_items: int) -> None: ...

    @abstractmethod
    def needs_setup(self, old: Job, new: Job) -> bool:
        """Whether a back end that specializes its code must do so again."""

    @abstractmethod
    def _start(self, batch_size: int) -> Job:
        """Where each engine starts, given the baseline's best batch size."""

    @abstractmethod
    def _own_axes(self, job: Job) -> list[Axis]: ...


class EncoderSpace(Space):
    rate = "items_per_s"
    timing_gives_answers = True
    min_search_items, min_timed_items = 24, 64
    timed_share = 0.025  # long, since few texts sort into batches full of padding
    answer_cost, timing_cost = 0.5, 1.5
    shared_keys = (WORKERS, TOKEN_BUDGET, BATCH_SIZE)

    @property
    def baseline(self) -> Job:
        return super().baseline.updated({"workload.sort_by_length": False, WORKERS: 1})

    def step(self, job: Job, values: dict[str, Any]) -> Job:
        """More workers have fewer threads each, and so they start with smaller batches."""
        if values.keys() == {WORKERS} and not (self.holds(TOKEN_BUDGET) or self.target.is_cuda):
            tokens = job.get(TOKEN_BUDGET) * job.workload.worker_count // values[WORKERS]
            values = values | {TOKEN_BUDGET: max(64, tokens)}
        job = job.updated(values)
        # A batch size overrules the budget, which must then not make two candidates of one.
        return job.updated({TOKEN_BUDGET: self.tune.token_budget}) if job.get(BATCH_SIZE) else job

    def limit_rows(self, search_items: int, held_out_items: int) -> None:
        self.max_rows = min(search_items, held_out_items)

    def needs_setup(self, old: Job, new: Job) -> bool:
        return old.workload.worker_count != new.workload.worker_count

    def _start(self, batch_size: int) -> Job:
        is_free = self.target.is_cuda and not self.holds(TOKEN_BUDGET)
        return self.step(self.plain, {TOKEN_BUDGET: 8192} if is_free else {})

    def _own_axes(self, job: Job) -> list[Axis]:
        limit = min(machine.usable_cores() // (job.hardware.threads or 1), self.max_rows)
        limit = 4 if self.target.is_cuda else limit
        axes = _up_and_down(job, WORKERS, [n for n in sorted({*_BATCH_SIZES, limit}) if n <= limit])
        if self.tune.batch_size:
            return [*axes, ("workload.sort_by_length", [False])]
        axes += _up_and_down(job, TOKEN_BUDGET, [2**power for power in range(6, 18)])
        return axes if self.holds(TOKEN_BUDGET) else [*axes, (BATCH_SIZE, [1])]


class GenerationSpace(Space):
    rate = "output_tokens_per_s"
    timing_gives_answers = False
    min_search_items, min_timed_items = 2, 2
    timed_share = 0.007
    answer_cost, timing_cost = 0.75, 2.5

    @property
    def baseline_sizes(self) -> list[int]:
        return [] if self.holds(BATCH_SIZE) else super().baseline_sizes

    def for_trial(self, job: Job, is_sample: bool) -> Job:
        """A trial generates fewer tokens, unless there is a bound on the whole call's latency."""
        tokens = min(self.tune.measured_tokens, 16 if is_sample else 32)
        return job if self.tune.max_latency_ms else job.updated({"workload.new_tokens": tokens})

    def work_per_item(self, job: Job) -> int:
        assert isinstance(job.workload, Generation)
        return job.workload.measured_tokens

    def answer_lengths(self) -> list[tuple[dict[str, Any], float]]:
        """A length that the user gave stays."""
        lengths, usual = super().answer_lengths(), self.tune.measured_tokens
        if self.tune.new_tokens:
            return lengths
        for tokens, work in _SHORTER_ANSWERS.items():
            if tokens < usual:
                lengths.append(({"workload.default_new_tokens": tokens}, work / usual))
        return lengths

    def limit_rows(self, search_items: int, held_out_items: int) -> None:
        self.max_rows = held_out_items  # a trial repeats its prompts to fill a batch

    def needs_setup(self, old: Job, new: Job) -> bool:
        return True

    def _start(self, batch_size: int) -> Job:
        return (
            self.plain if self.holds(BATCH_SIZE) else self.plain.updated({BATCH_SIZE: batch_size})
        )

    def _own_axes(self, job: Job) -> list[Axis]:
        return _up_and_down(job, BATCH_SIZE, [n for n in _BATCH_SIZES if n <= self.max_rows])


class ImageSpace(EncoderSpace):
    """Images have one size, so nothing is sorted or padded."""

    sample_items = 8
    min_search_items, min_timed_items = 16, 16

    def _start(self, batch_size: int) -> Job:
        is_free = not (self.holds(BATCH_SIZE) or self.holds(TOKEN_BUDGET))
        return self.step(self.plain, {BATCH_SIZE: batch_size} if is_free else {})

    def _own_axes(self, job: Job) -> list[Axis]:
        workers = [axis for axis in super()._own_axes(job) if axis[0] == WORKERS]
        sizes = [n for n in _BATCH_SIZES if n <= self.max_rows]
        return workers + (_up_and_down(job, BATCH_SIZE, sizes) if job.get(BATCH_SIZE) else [])


class SpeechSpace(GenerationSpace):
    """Every trial of a stage transcribes the same recordings, with any number of tokens."""

    rate = "items_per_s"
    sample_items = 2
    min_search_items, min_timed_items = 4, 4
    # Teacher forcing encodes each window again, and sketches the logits of every step.
    answer_cost, reference_cost = 1.5, 2.5

    def for_trial(self, job: Job, is_sample: bool) -> Job:
        return job

    def work_per_item(self, job: Job) -> int:
        return 1

    def answer_lengths(self) -> list[tuple[dict[str, Any], float]]:
        """A user's recordings are transcribed whole."""
        return [({}, 1.0)] if self.plain.data.path else super().answer_lengths()

    def limit_rows(self, search_items: int, held_out_items: int) -> None:
        self.max_rows = min(search_items, held_out_items)


def _up_and_down(job: Job, key: str, values: list[int]) -> list[Axis]:
    start = job.get(key)
    return [(key, [v for v in values if v > start]), (key, [v for v in values[::-1] if v < start])]
