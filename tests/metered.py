"""A workload of two workers on a fake device, which draws a constant power. It needs no torch."""

from dataclasses import dataclass

from runner.bench import Bench
from runner.job import Workload
from runner.result import Measurement
from runner.system import energy_counters
from runner.system.energy_counters import Counter, Meter

WATTS = 50


@dataclass(frozen=True)
class Metered(Workload):
    libraries = ()
    worker_count = 2

    def run(self, job, session):
        sides = session.call_sides({"metered": job, "unmetered": job}, measure)
        both = Measurement()
        for name, side in sides.items():
            both.include(side, f"{name}.")
        return both


def measure(job, channel):
    meter = Meter([Counter("fake", lambda: WATTS * calls.now)], "fake", window_s=10)
    energy_counters.of_cpus = lambda: meter if channel.name == "metered" else None

    def calls(_):
        calls.now += 1

    calls.now = 0.0
    bench = Bench(job.timing, calls, lambda *_: {"items": 4}, team=channel, clock=lambda: calls.now)
    return Measurement(samples={name: [own] for name, own in bench.run([None]).items()})
