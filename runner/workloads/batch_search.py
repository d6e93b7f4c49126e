"""The largest batch that fits in memory and in a bound on latency."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from runner import machine
from runner.errors import JobError, RefusedError, UnsupportedError
from runner.inputs import spool
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count, Positive, Rule
from runner.workloads import forward, generation, size_search
from runner.workloads.generation import Generation

if TYPE_CHECKING:
    from runner.channel import Channel
    from runner.session import Session

SAFE_SHARE = 0.95
# Thread stacks, and the buffers of the CPU's kernels, which appear with the first call.
_FIRST_CALL_BYTES = 64 * 2**20
_TRIAL_FIGURES = (
    *("peak_limited_bytes", "peak_rss_bytes", "peak_cuda_allocated_bytes"),
    *("latency_p50_ms", "items_per_s", "output_tokens_per_s"),
)

Tolerance = Annotated[float, Rule("a number from 0 to below 1", lambda x: 0 <= x < 1)]


@dataclass(frozen=True)
class BatchSearch(Generation):
    min_batch_size: Count
    max_batch_size: Count
    tolerance: Tolerance
    max_latency_ms: Positive | None

    def check(self, job: Job) -> None:
        if self.min_batch_size > self.max_batch_size:
            raise RefusedError(
                f"workload.min_batch_size ({self.min_batch_size}) is above workload.max_batch_size "
                f"({self.max_batch_size}). Lower the one or raise the other."
            )
        if self.batch_size != 1:
            raise RefusedError(
                "The search chooses batch_size. Set min_batch_size and max_batch_size."
            )

    def plan(self, job: Job, session: Session) -> Measurement:
        found = session.call(job, estimate, "estimating")
        # The CPU's is read here, now that the worker has gone and given its memory back.
        free = int(found.metrics.pop("free_bytes", machine.FREE_SHARE * machine.available_bytes()))
        limit = job.hardware.limit_bytes or free
        if limit > free and not job.dry_run:
            found.warnings.append(f"Only {free / 2**30:.1f} GiB are free, so that is the limit.")
            limit = free
        # A dry run may plan for a GPU that is not here. The estimate answers for the memory.
        if job.dry_run and found.observed["device"] != "cuda":
            kind = Generation if found.observed["generates"] else forward.Forward
            trial = job.narrowed(kind, input_tokens=found.observed["input_tokens"])
            unlimited = dataclasses.replace(job.hardware, memory_limit=None)
            try:
                trial.workload.plan(dataclasses.replace(trial, hardware=unlimited), session)
            except JobError as error:
                if error.status != "oom":
                    raise
        found.metrics["memory_limit_bytes"] = limit
        fixed, each = _fixed_and_each(found.metrics)
        found.metrics["estimated_batch_size"] = max(
            0, int((found.metrics["memory_limit_bytes"] - fixed) // each)
        )
        return found

    def run(self, job: Job, session: Session) -> Measurement:
        found = self.plan(job, session)
        trials = _Trials(job, self, session, found)
        bounds = (self.min_batch_size, self.max_batch_size, self.tolerance)
        try:
            size = size_search.largest(trials.passes, trials.predict, *bounds)
        except JobError as error:
            error.found = found
            raise
        beyond = min((t for t in found.trials if t["result"] != "fits"), key=_size, default=None)
        bound = "ceiling" if not beyond else "memory" if beyond["result"] == "oom" else "latency"
        if size:
            found.observed |= trials.last.observed
            found.metrics = trials.last.metrics | found.metrics
            found.samples = trials.last.samples
            # The answer is a size, which the noise of a timing does not touch.
            found.warnings += [w for w in trials.last.warnings if not w.startswith("Unsteady")]
            found.metrics["safe_batch_size"] = max(1, math.floor(size * SAFE_SHARE))
        found.metrics |= {"max_batch_size": size, "trials": len(found.trials)}
        found.observed["limited_by"] = bound
        if self.max_latency_ms:
            found.metrics["gate_passed"] = int(size > 0)
        if not size and bound == "memory":
            reason = f"Even batch {self.min_batch_size} does not fit. Use a smaller model or input."
            raise JobError(reason, "oom", found)
        return found


def _size(trial: dict[str, Any]) -> int:
    return int(trial["batch_size"])


def _fixed_and_each(metrics: dict[str, float]) -> tuple[float, float]:
    parts = {name: value for name, value in metrics.items() if name.startswith("estimate.")}
    each = sum(value for name, value in parts.items() if "_per_item_" in name)
    return sum(parts.values()) - each, each


@dataclass
class _Trials:
    """Each trial is a plain job in a fresh process, so a lack of memory leaves nothing behind."""

    job: Job
    search: BatchSearch
    session: Session
    found: Measurement
    last: Measurement = field(default_factory=Measurement)

    def passes(self, size: int, confirming: bool) -> bool:
        job, number = self._job(size, confirming), len(self.found.trials) + 1
        function = generation.measure if self.found.observed["generates"] else forward.measure
        stage = f"trial {number}, {'confirming ' * confirming}batch {size}"
        row: dict[str, Any] = {"batch_size": size, "result": "oom", "confirming": confirming}
        try:
            self.last = self.session.repeat(job, function, stage)
        except JobError as error:
            self.session.save_inner(f"trial-{number:02}", job, Measurement(), error)
            if error.status != "oom":
                raise JobError(f"At batch {size}: {error}", error.status) from error
        else:
            self.last.outputs = []
            self.session.save_inner(f"trial-{number:02}", job, self.last)
            metrics, bound = self.last.metrics, self.search.max_latency_ms or math.inf
            row["result"] = "fits" if metrics["latency_p50_ms"] <= bound else "too slow"
            row |= {name: metrics[name] for name in _TRIAL_FIGURES if name in metrics}
        self.found.trials.append(row)
        return bool(row["result"] == "fits")

    def _job(self, size: int, confirming: bool) -> Job:
        changes = {"batch_size": size, "input_tokens": self.found.observed["input_tokens"]}
        if self.found.observed["generates"]:
            job = self.job.narrowed(Generation, **changes, fixed_length=True)
        else:
            job = self.job.narrowed(forward.Forward, **changes)
        # One call shows whether it fits. A latency needs a warm median, and a confirmation needs
        # a later call too, which starts with what the first one left.
        usual = (1, 3) if self.search.max_latency_ms else (1, 1) if confirming else (0, 1)
        warmup = usual[0] if job.timing.warmup is None else job.timing.warmup
        limit = int(self.found.metrics["memory_limit_bytes"])
        processes, runs = job.timing.processes if confirming else 1, job.timing.runs or usual[1]
        return dataclasses.replace(
            job,
            profile=job.profile and confirming,
            timing=dataclasses.replace(job.timing, warmup=warmup, runs=runs, processes=processes),
            # The heap behaves as it will in the user's own jobs, with or without their limit.
            hardware=dataclasses.replace(
                job.hardware, memory_limit=limit, trim_heap=job.hardware.trims_heap
            ),
        )

    def predict(self) -> float:
        """The estimate at first; then where the measured peaks and latencies reach their bounds."""
        metrics, bound = self.found.metrics, self.search.max_latency_ms
        ran = {_size(t): t for t in self.found.trials if "latency_p50_ms" in t}
        if not ran:
            # Under a bound on latency, the largest batch that fits may take minutes to refuse.
            return min(metrics["estimated_batch_size"], 8 if bound else math.inf)
        fixed, each = _fixed_and_each(metrics)
        peaks = [
            (size, t["peak_limited_bytes"]) for size, t in ran.items() if "peak_limited_bytes" in t
        ]
        # ONNX Runtime on a GPU gives no peak, which leaves the estimate to go by.
        size, peak = max(peaks, default=(max(ran), fixed + max(ran) * each))
        # A small batch's peak is mostly the fixed part, and tells little of the slope.
        slope = (peak - fixed) / size if size * each > fixed / 4 and peak > fixed else each
        guess = size + (metrics["memory_limit_bytes"] - peak) / slope
        if bound:
            times = [(size, trial["latency_p50_ms"]) for size, trial in ran.items()]
            nearest = sorted(times, key=lambda point: -abs(math.log(point[1] / bound)))
            guess = min(guess, size_search.crossing([(0, 0.0), *nearest], bound), 8 * size)
        return float(guess)


def estimate(job: Job, channel: Channel) -> Measurement:
    """Reads configs only. In a dry run, the GPU that it plans for need not be here."""
    import torch

    from runner.backends import resident
    from runner.backends.checkpoint import Checkpoint
    from runner.backends.pytorch import weights_dtype
    from runner.device import open_device
    from runner.workloads import estimate as arithmetic

    search, hardware = job.workload, job.hardware
    assert isinstance(search, BatchSearch)
    found, checkpoint = Measurement(), Checkpoint(job.model)
    if job.dry_run and hardware.device == "cuda" and not torch.cuda.is_available():
        if not hardware.limit_bytes:
            raise UnsupportedError("There is no GPU here. Plan for one with hardware.memory_limit.")
        name, compute_dtype, free = "cuda", torch.bfloat16, hardware.limit_bytes
    else:
        device = open_device(dataclasses.replace(hardware, memory_limit=None))
        name, compute_dtype, free = device.name, device.compute_dtype, device.free_bytes()
    on_cpu, generates = name == "cpu", checkpoint.generates
    if not on_cpu:
        found.metrics["free_bytes"] = free

    length = search.input_tokens or 0
    if on_cpu or not length:
        # It stays loaded: on the CPU, the limit counts it too.
        tokenizer = checkpoint.load_tokenizer()
        length = length or max(
            len(tokenizer.encode(one.text)) for one in spool.read(channel.scratch)
        )
    new = search.new_tokens if checkpoint.task == "CausalLM" else 0
    checkpoint.need_positions(
        length + new, f"{length:,} tokens" + f" and {new:,} new ones" * bool(new)
    )

    dtype = weights_dtype(job, compute_dtype)
    others = [Checkpoint(resident.job_of(job, other).model) for other in search.resident]
    weights = [arithmetic.weights_bytes(one, job.precision, dtype) for one in (checkpoint, *others)]
    shape = arithmetic.shape_of(checkpoint.config)
    each = arithmetic.per_item(
        shape, length, dtype.itemsize, checkpoint.task, search if generates else None
    )
    parts = {"weights": weights[0]} | ({"resident": sum(weights[1:])} if others else {})
    parts |= {"runtime": machine.data_bytes() + _FIRST_CALL_BYTES} if on_cpu else {}
    parts |= {f"{part}_per_item": size for part, size in each.items()}
    found.metrics |= {f"estimate.{part}_bytes": size for part, size in parts.items()}
    found.observed = {"device": name, "generates": generates, "input_tokens": length}
    return found
