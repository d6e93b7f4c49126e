"""The settings that a tune may try. A candidate is a plain encoder or generation job."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner import machine
from runner.job import Job, Optimization
from runner.schema import build
from runner.workloads.tune import Tune


class Engine(NamedTuple):
    """What decides the arithmetic, and so the answers."""

    optimization: str
    precision: str
    recipe: str | None = None


def _engines(text: str) -> list[Engine]:
    return [Engine(*words.split()) for words in text.split(",")]


# Cheap and likely ones first. By whether the model generates, and whether it runs on a GPU.
_ORDER = {
    (False, False): _engines(
        "eager fp32, eager bf16, onnx int8 smooth, onnx fp32, onnx int8 dynamic, compile bf16, "
        "compile fp32, onnx int8 weight_only, optimum fp32, eager fp16, eager nf4"
    ),
    (False, True): _engines(
        "eager fp16, eager bf16, eager tf32, eager fp32, onnx fp16, compile fp16, compile bf16, "
        "onnx tf32, compile tf32, onnx fp32, compile fp32, onnx int8 weight_only, eager nf4"
    ),
    (True, False): _engines(
        "eager fp32, eager bf16, compile int8 weight_only, compile bf16, compile fp32, "
        "optimum fp32, eager int8 weight_only, eager fp16, eager nf4"
    ),
    (True, True): _engines(
        "eager bf16, eager fp16, eager tf32, eager fp32, compile bf16, compile fp16, compile tf32, "
        "compile fp32, optimum fp32, eager int8 bitsandbytes, eager nf4"
    ),
}
_BATCH_SIZES = [2**power for power in range(11)]


def engine_of(job: Job) -> Engine:
    recipe = job.precision.recipe if job.precision.format == "int8" else None
    return Engine(job.optimization.name, job.precision.name, recipe)


def describe(job: Job) -> str:
    workload: Any = job.workload
    words = [*filter(None, engine_of(job))]
    if (attention := job.optimization.attention) != "auto":
        words.append(f"{attention} attention")
    size = workload.batch_size
    parts = [
        " ".join(words),
        f"batch {size}" if size else f"{workload.token_budget} tokens a batch",
    ]
    parts += ["file order"] * (not getattr(workload, "sort_by_length", True))
    parts += [f"{workload.worker_count} workers"] * (workload.worker_count > 1)
    if threads := job.hardware.threads:
        parts.append(f"{threads} thread{'s' * (threads > 1)}")
    return ", ".join(parts)


def changed(job: Job, key: str, value: Any) -> Job:
    group, _, name = key.partition(".")
    part = dataclasses.replace(getattr(job, group), **{name: value})
    return dataclasses.replace(job, **{group: part})


def value_of(job: Job, key: str) -> Any:
    group, _, name = key.partition(".")
    return getattr(getattr(job, group), name, None)  # a generator lacks an encoder's keys


@dataclass
class Space:
    tune: Tune
    plain: Job  # the user's settings, as an encoder or a generation job
    generates: bool
    is_cuda: bool
    emulated: list[str]
    most_rows: int = _BATCH_SIZES[-1]

    def holds(self, key: str) -> bool:
        return key in self.tune.hold

    @property
    def baseline(self) -> Job:
        """In file order, with one worker. A batch size that the user gives binds it too."""
        job = changed(self.plain.as_baseline(), "workload.batch_size", self.tune.batch_size or 1)
        if self.generates:
            return job
        return changed(changed(job, "workload.sort_by_length", False), "workload.workers", 1)

    @property
    def baseline_sizes(self) -> list[int]:
        if self.tune.batch_size or (self.generates and self.holds("workload.batch_size")):
            return []
        return [n for n in _BATCH_SIZES[1:] if n <= self.most_rows]

    def allows(self, job: Job) -> bool:
        """Whether a job has every value that the user gave."""
        keys = (key if "." in key else f"{key}.name" for key in self.tune.hold)
        return all(value_of(job, key) == value_of(self.plain, key) for key in keys)

    def first_tries(self, batch_size: int) -> list[Job]:
        """A job for each engine. A generator starts at its baseline's best batch size."""
        start = self.plain
        if self.generates and not self.holds("workload.batch_size"):
            start = changed(start, "workload.batch_size", batch_size)
        elif self.is_cuda and not self.generates and not self.holds("workload.token_budget"):
            start = changed(start, "workload.token_budget", 8192)
        own, engines = engine_of(self.plain), _ORDER[self.generates, self.is_cuda]
        if self.holds("precision"):
            engines = [e for e in engines if e.precision == own.precision] + [
                Engine(name, own.precision) for name in ("eager", "compile")
            ]
            # The first entry of a back end is its usual recipe, which None would repeat.
            named = {e.optimization for e in engines if e.recipe}
            engines = [e for e in engines if e.recipe or e.optimization not in named]
        if self.holds("optimization"):
            listed = [e for e in engines if e.optimization == own.optimization]
            engines = listed or [Engine(own.optimization, e.precision) for e in engines]
        jobs = (self._with(start, engine) for engine in engines)
        return list({describe(job): job for job in jobs}.values())

    def _with(self, job: Job, engine: Engine) -> Job:
        from runner.config import options

        if not self.holds("optimization"):
            values = options.load("optimization", engine.optimization)
            values |= {"name": engine.optimization, "attention": job.optimization.attention}
            job = dataclasses.replace(job, optimization=build(Optimization, values))
        if not self.holds("precision"):
            for key in ("precision.name", "precision.format"):
                job = changed(job, key, engine.precision)
        return (
            job
            if self.holds("precision.recipe")
            else changed(job, "precision.recipe", engine.recipe)
        )

    def step(self, job: Job, key: str, value: Any) -> Job:
        """More workers have fewer threads each, and so they start with smaller batches."""
        budget = "workload.token_budget"
        if key == "workload.workers" and not (
            self.holds(budget) or self.is_cuda or value_of(job, "workload.batch_size")
        ):
            tokens = value_of(job, budget) * job.workload.worker_count // value
            job = changed(job, budget, max(64, tokens))
        return changed(job, key, value)

    def ways(self, job: Job) -> Iterator[tuple[str, list[Any]]]:
        """Each key that may vary, with values to try in order while they keep helping."""
        cores = machine.usable_cores()
        found: list[tuple[str, list[Any]]] = []
        if self.generates:
            sizes = [n for n in _BATCH_SIZES if n <= self.most_rows]
            found += _both_ways("workload.batch_size", value_of(job, "workload.batch_size"), sizes)
        else:
            most = 4 if self.is_cuda else min(cores // (job.hardware.threads or 1), self.most_rows)
            counts = [n for n in sorted({*_BATCH_SIZES, most}) if n <= most]
            found += _both_ways("workload.workers", job.workload.worker_count, counts)
            if not self.tune.batch_size:
                budgets = [2**power for power in range(6, 18)]
                key = "workload.token_budget"
                found += _both_ways(key, value_of(job, key), budgets)
                found += [("workload.batch_size", [1])] * (not self.holds(key))
            else:
                found.append(("workload.sort_by_length", [False]))
        if not self.is_cuda and cores >= 4 and job.workload.worker_count == 1:
            found.append(("hardware.threads", [n for n in _BATCH_SIZES[::-1] if 1 < n < cores]))
        kernels = ["flash", "efficient", "cudnn", "eager"] if self.is_cuda else ["eager"]
        if job.optimization.name == "compile":
            # Each kernel is a compile of its own. On the CPU, only a decode step gains.
            kernels = ["math"] * (self.generates and not self.is_cuda)
        if job.optimization.name in ("eager", "compile"):
            found += [("optimization.attention", [kernel]) for kernel in kernels]
        return ((key, values) for key, values in found if not self.holds(key))


def _both_ways(key: str, start: int, values: list[int]) -> list[tuple[str, list[Any]]]:
    return [(key, [v for v in values if v > start]), (key, [v for v in values[::-1] if v < start])]
