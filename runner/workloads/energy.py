"""The probe that reads the device's energy counter.

A counter is updated too seldom for one call, and is slow to read. So after the timing, the timed
calls are repeated with no pause, in one window that is long enough for it.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from runner.backends.interface import backend_of
from runner.channel import Alone
from runner.job import Job
from runner.metric import Metric
from runner.probe import Probe
from runner.result import Measurement
from runner.system import energy_counters, gpus
from runner.system.energy_counters import Meter

POWER = Metric("power_w", "device power (W)", pooling="median")
# By the work that each is divided by.
ENERGY = {
    "items": Metric("energy_per_item_j", "device J/item", better="lower", pooling="median"),
    "output_tokens": Metric(
        "energy_per_output_token_j", "device J/token out", better="lower", pooling="median"
    ),
}
_LONGEST_PASS_S = 6.0  # of a longer run, only some batches are repeated


class Window(NamedTuple):
    """One worker's."""

    start: tuple[float, list[float]]  # the clock, and the meter's readings
    end: tuple[float, list[float]]
    work: dict[str, float]


@dataclass
class Energy(Probe):
    _found: Measurement = field(default_factory=Measurement, init=False)

    def after_timing(self, job: Job, channel: Alone, measurement: Measurement) -> None:
        meter = _meter_of(job, measurement)
        if not any(channel.gather(meter is not None)):
            return
        assert channel.timed
        bench, batches = channel.timed
        run_s = min(measurement.samples["run_ms"][0]) / 1000
        step = min(max(bench.parts, math.ceil(run_s / _LONGEST_PASS_S)), len(batches))
        numbers = range(step // 2, len(batches), step)
        with channel.turn():
            if meter and bench.load:
                bench.load([batches[number] for number in numbers])
        with channel.turn():
            window = meter and _repeat(meter, channel, measurement, numbers)
        windows = [Window(*own) for own in channel.gather_side(window) if own]
        if meter:
            self._found = _figures(meter, windows, step)

    def record(self, measurement: Measurement) -> None:
        measurement.include(self._found)
        measurement.observed |= self._found.observed


def _meter_of(job: Job, measurement: Measurement) -> Meter | None:
    if backend_of(job).is_served:  # this process is only the client
        return None
    if measurement.facts.is_cuda:
        return energy_counters.of_gpus(gpus.used_by(job.hardware))
    return energy_counters.of_cpus()


def _repeat(meter: Meter, channel: Alone, timed: Measurement, numbers: range) -> Window:
    """Makes whole passes over these batches, each of which does the work that it did when timed."""
    assert channel.timed
    bench, batches = channel.timed
    channel.stage("reading the energy counter")
    start, passes = (bench.clock(), meter.read()), 0
    while bench.clock() - start[0] < meter.window_s:
        for number in numbers:
            bench.repeat(batches[number])
        passes += 1
    end = (bench.clock(), meter.read())
    counts = {name: timed.samples[name][0] for name in ENERGY if name in timed.samples}
    work = {name: passes * sum(counts[name][number] for number in numbers) for name in counts}
    return Window(start, end, work)


def _figures(meter: Meter, windows: list[Window], step: int) -> Measurement:
    """Workers share the device and the clock, so it goes from the first start to the last end."""
    start_s, before = min(window.start for window in windows)
    end_s, after = max(window.end for window in windows)
    seconds, found, total_j = end_s - start_s, Measurement(), 0.0
    for counter, first, last in zip(meter.counters, before, after, strict=True):
        if (used_j := counter.used_j(first, last, seconds)) is None:
            return found
        total_j += used_j
    work = Counter[str]()
    for window in windows:
        work.update(window.work)
    found.record(POWER, total_j / seconds)
    for name, count in work.items():
        if count:
            found.record(ENERGY[name], total_j / count)
    names = " + ".join(counter.name for counter in meter.counters)
    repeated = "the timed calls" if step == 1 else f"one in {step} of the timed calls"
    found.observed["energy_covers"] = (
        f"all that {names} drew by {meter.source}'s counter, idle power and other programs "
        f"included, while {repeated} were repeated for {meter.window_s:g} s or more"
    )
    return found
