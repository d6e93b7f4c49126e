"""The only timing loop."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from runner import stats
from runner.channel import Alone
from runner.job import Timing

WARMUP_S = 1.0
MIN_STEADY_RUNS = 5
MIN_STEADY_S = 2.0
STEADY_FACTOR = 1.03


@dataclass
class Bench:
    """Times `call` on each batch. `prepare` runs before the clock starts, and `count` after."""

    timing: Timing
    call: Callable[[Any], Any]
    count: Callable[[Any, Any], dict[str, float]]
    prepare: Callable[[Any], None] = lambda batch: None
    synchronize: Callable[[], None] = lambda: None
    team: Alone = field(default_factory=Alone)
    clock: Callable[[], float] = time.perf_counter
    # Lets `repeat` re-enter a context that the timed calls ran in and that has since exited.
    within: Callable[[], Any] = contextlib.nullcontext
    # For inputs that are too large to hold at once: a run has so many parts, and `load` gets the
    # batches of each while no worker is being timed.
    load: Callable[[list[Any]], None] | None = None
    parts: int = 1

    _first_token_at: float | None = None
    _later_tokens: int = 0  # after those of the first step
    _probes_s: float = 0.0  # what the probes took in this turn

    def on_step(self, tokens: int = 1) -> None:
        """Call it after each decode step, with the tokens that the step gave each row.

        Only the first token waits for the device.
        """
        if self._first_token_at is not None:
            self._later_tokens += tokens
        elif tokens:
            self.synchronize()
            self._first_token_at = self.clock()

    def warm_up(
        self,
        batches: Sequence[Any],
        after_first: Callable[[], None] = lambda: None,
        at_least: Sequence[Any] = (),
    ) -> None:
        """Does `timing.warmup` full runs, or if that is unset, makes calls for one second.

        Those calls begin with all the batches of `at_least`, however long they take.
        """
        runs = self.timing.warmup
        endless = itertools.chain(at_least, itertools.cycle(batches))
        calls = endless if runs is None else iter(list(batches) * runs)
        with self.team.turn():
            self.team.progress("warming up")
            start = self.clock()
            for batch in itertools.islice(calls, 1):
                self._call(batch)
            after_first()
            for done, batch in enumerate(calls, 1):
                if runs is None and done >= len(at_least) and self.clock() - start >= WARMUP_S:
                    break
                self._call(batch)

    def run(self, batches: Sequence[Any]) -> dict[str, list[float]]:
        """Returns this worker's samples: one value per call, and in `run_ms` one per run."""
        samples: dict[str, list[float]] = defaultdict(list)
        batches = list(batches) * self.team.passes
        turns = self._turns(len(batches))
        of_runs = f" of {self.timing.runs}" if self.timing.runs else ""
        for number in itertools.count(1):
            turn_ms = [
                self._turn(batches, turn, f"run {number}{of_runs}", samples) for turn in turns
            ]
            samples["run_ms"].append(sum(turn_ms))
            if self.team.turns > 1:
                samples["turn_ms"] += turn_ms
            if self._is_done(samples["run_ms"]):
                break
        self.team.timed = (self, batches)
        return dict(samples)

    def _turns(self, batches: int) -> list[range]:
        """Splits a run's batches. All the workers of all the sides take as many turns."""
        count = 1
        if self.team.turns > 1:
            count = min(self.team.turns, *self.team.gather(batches))
        if self.load:
            needed = self.parts * self.team.passes if self.parts > 1 else 1
            count = max(count, *self.team.gather(needed))
        return [range(i * batches // count, (i + 1) * batches // count) for i in range(count)]

    def _turn(
        self, batches: Sequence[Any], turn: range, run: str, samples: dict[str, list[float]]
    ) -> float:
        """Times the batches in `turn`, and returns the milliseconds that this side took."""
        if self.load:
            with self.team.turn():
                distinct = len(batches) // self.team.passes
                self.load([batches[index] for index in turn[:distinct]])
        own_ms, self._probes_s = 0.0, 0.0
        with self.team.turn():
            start = self.clock()
            for index in turn:
                self.team.progress(f"{run}, batch {index + 1} of {len(batches)}")
                self.prepare(batches[index])
                timer = self._time_with_probes if self.team.probes else self._time
                output, times = timer(batches[index])
                for name, value in (times | self.count(batches[index], output)).items():
                    samples[name].append(value)
                own_ms += times["latency_ms"]
                del output  # frees its memory before the next call
            end = self.clock() - self._probes_s
        # Workers share one clock, so it lasts from the first start to the last finish.
        starts, ends = zip(*self.team.gather_side((start, end)), strict=True)
        return float(own_ms if len(ends) == 1 else (max(ends) - min(starts)) * 1000)

    def repeat(self, batch: Any) -> None:
        """Makes one more call under the same conditions as the timed ones."""
        with self.within():
            self._call(batch)

    def _call(self, batch: Any) -> None:
        self.prepare(batch)
        self._time(batch)

    def _time_with_probes(self, batch: Any) -> tuple[Any, dict[str, float]]:
        self.synchronize()  # so that no probe sees the end of earlier work
        start = self.clock()
        with contextlib.ExitStack() as stack:
            for probe in self.team.probes:
                stack.enter_context(probe.around_call())
            output, times = self._time(batch)
        self._probes_s += self.clock() - start - times["latency_ms"] / 1000
        return output, times

    def _time(self, batch: Any) -> tuple[Any, dict[str, float]]:
        self._first_token_at, self._later_tokens = None, 0
        self.synchronize()
        start = self.clock()
        output = self.call(batch)
        self.synchronize()
        end = self.clock()
        times = {"latency_ms": (end - start) * 1000}
        if self._first_token_at is not None:
            times["ttft_ms"] = (self._first_token_at - start) * 1000
            if self._later_tokens:
                times["inter_token_ms"] = (end - self._first_token_at) * 1000 / self._later_tokens
        return output, times

    def _is_done(self, run_ms: list[float]) -> bool:
        if self.timing.runs:
            return len(run_ms) >= self.timing.runs
        # A check reads all the runs, so it comes only after each 1% more of them.
        if len(run_ms) % max(1, 2 ** len(run_ms).bit_length() // 256):
            return False
        elapsed_ms, steady = zip(*self.team.gather((sum(run_ms), is_steady(run_ms))), strict=True)
        return max(elapsed_ms) >= self.timing.max_seconds * 1000 or all(steady)


def is_steady(run_ms: list[float]) -> bool:
    if len(run_ms) < MIN_STEADY_RUNS or sum(run_ms) < MIN_STEADY_S * 1000:
        return False
    factor = stats.error_factor(list(map(fmean, stats.split(run_ms))))
    return factor is not None and factor <= STEADY_FACTOR
