"""How often does each kind of 95% interval hold the truth? docs/metrics.md sums it up.

python -m benchmarks.coverage [a part of a case's name] [--trials N]
"""

import argparse
import sys
from typing import NamedTuple

import numpy as np

from benchmarks.coverage_cases import answers, times
from benchmarks.coverage_cases.case import Case

CASES = [*answers.CASES, *times.CASES]
LEAST = 0.93
_MIN_GIVEN = 0.2  # an interval that is given more rarely is judged by how often it is wrong


class Count(NamedTuple):
    trials: int
    given: int
    covered: int

    @property
    def share(self) -> float:
        """Of the intervals that were given."""
        return 1 - (self.given - self.covered) / max(self.given, _MIN_GIVEN * self.trials)


def counts(case: Case, size: int, trials: int) -> dict[str, Count]:
    random, truth = np.random.default_rng(size), case.truth
    given, covered = dict.fromkeys(case.metrics, 0), dict.fromkeys(case.metrics, 0)
    for _ in range(trials):
        found = case.simulate(random, size)
        for name in case.metrics:
            if f"{name}_low" in found:
                given[name] += 1
                low, high = found[f"{name}_low"], found[f"{name}_high"]
                covered[name] += low <= truth[name] <= high
    return {name: Count(trials, given[name], covered[name]) for name in case.metrics}


def cell(count: Count) -> str:
    if not count.given:
        return "none"
    covered = f"{count.covered / count.given:.1%}"
    return covered if count.given == count.trials else f"{covered} of {count.given:,}"


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("part", nargs="?", default="")
    parser.add_argument("--trials", type=int, default=1000)
    arguments, lowest = parser.parse_args(), 1.0
    print("| Data | Sizes | Interval | Covers |\n|---|---|---|---|")
    for case in CASES:
        if arguments.part not in case.name:
            continue
        by_size = [counts(case, size, arguments.trials) for size in case.sizes]
        heading = f"{case.name} | {', '.join(f'{size:,}' for size in case.sizes)} {case.unit}"
        for name in case.metrics:
            cells = ", ".join(cell(found[name]) for found in by_size)
            print(f"| {heading} | `{name}` | {cells} |", flush=True)
            heading = "|"
            lowest = min(lowest, *(found[name].share for found in by_size))
    print(f"\nThe lowest is {lowest:.1%}.")
    return int(lowest < LEAST)


if __name__ == "__main__":
    sys.exit(main())
