"""Does `score_change` cover, and does the risk of `max_score_drop` hold? See docs/scoring.md.

python -m benchmarks.coverage_cases.changes [--trials N]
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.coverage_cases.case import Random
from runner import scores
from runner.scores import Scores
from runner.workloads import gate

Sides = tuple[Scores, Scores]
SIZES = (10, 50, 150, 500)
_LEAST_COVERED, _MOST_PASSED = 0.93, 0.065  # 95% and 5%, with the error of 1,000 trials


class Kind(NamedTuple):
    name: str
    draw: Callable[[Random, int], Sides]
    truth: float


class Found(NamedTuple):
    covered: float
    passed_wrongly: float  # under a bound of half the true drop, which is 0 where nothing changes


def _sides(metric: str, sums: list[np.ndarray], sizes: list[np.ndarray] | None = None) -> Sides:
    sizes = sizes or [np.ones(len(sums[0]), int)] * 2
    inputs = list(range(len(sums[0])))
    old, new = (
        Scores(metric, inputs, s.tolist(), z.tolist()) for s, z in zip(sums, sizes, strict=True)
    )
    return old, new


def flips(lost: float, gained: float, random: Random, count: int) -> Sides:
    drawn = random.random(count)
    return _sides("score", [1.0 * (drawn < 1 - gained), 1.0 * (drawn >= lost)])


def noise_and_failures(random: Random, count: int) -> Sides:
    old = random.uniform(0.6, 0.9, count)
    new = (old + random.uniform(-0.05, 0.05, count)) * (random.random(count) >= 0.02)
    return _sides("score", [old, new])


def grades(random: Random, count: int) -> Sides:
    old = random.integers(3, 6, count).astype(float)
    return _sides("score", [old, np.where(random.random(count) < 0.02, 1.0, old)])


def costs(random: Random, count: int) -> Sides:
    old = -random.lognormal(3, 1, count)
    return _sides("score", [old, old * np.where(random.random(count) < 0.05, 2, 1)])


def word_errors(random: Random, count: int) -> Sides:
    words = random.integers(3, 30, count)
    old = random.binomial(words, 0.05)
    return _sides("wer", [old, np.where(random.random(count) < 0.02, words, old)], [words] * 2)


def entities(random: Random, count: int) -> Sides:
    """The baseline finds nine in ten, and nothing wrong."""
    wanted = random.poisson(1.5, count)
    old = random.binomial(wanted, 0.9)
    new = old * (random.random(count) >= 0.03)
    return _sides("entity_f1", [2 * old, 2 * new], [wanted + old, wanted + new])


def _f1(recall: float) -> float:
    return 2 * recall / (1 + recall)


KINDS = [
    Kind("No answer changes", functools.partial(flips, 0, 0), 0),
    Kind("0.2% become wrong", functools.partial(flips, 0.002, 0), -0.002),
    Kind("2% become wrong", functools.partial(flips, 0.02, 0), -0.02),
    Kind("3% become wrong, and 1% right", functools.partial(flips, 0.03, 0.01), -0.02),
    Kind("20% become wrong, and 15% right", functools.partial(flips, 0.2, 0.15), -0.05),
    Kind("All move a little, and 2% fall to 0", noise_and_failures, -0.02 * 0.75),
    Kind("Grades of 3 to 5, of which 2% fall to 1", grades, -0.02 * 3),
    Kind("Costs with a heavy tail, of which 5% double", costs, -0.05 * np.exp(3.5)),
    Kind("2% of the transcripts lose every word", word_errors, -0.02 * 0.95),
    Kind("3% of the texts lose their entities", entities, _f1(0.9 * 0.97) - _f1(0.9)),
]


def simulate(kind: Kind, count: int, trials: int) -> Found:
    random, covered, passed = np.random.default_rng(count), 0, 0
    for _ in range(trials):
        change = scores.change(*kind.draw(random, count))
        covered += change.lowest() <= kind.truth <= change.highest()
        passed += gate.judge_score({gate.SCORE: change.mean}, change, -kind.truth / 2).passed
    return Found(covered / trials, passed / trials)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--trials", type=int, default=1000)
    trials, every = parser.parse_args().trials, []
    print(f"With {', '.join(f'{size:,}' for size in SIZES)} inputs:\n")
    print("| Data | Covers | Passes at twice the allowed drop |\n|---|---|---|")
    for kind in KINDS:
        every += (by_size := [simulate(kind, size, trials) for size in SIZES])
        cells = (", ".join(f"{share:.1%}" for share in own) for own in zip(*by_size, strict=True))
        print(f"| {kind.name} | {' | '.join(cells)} |", flush=True)
    covered, passed = min(f.covered for f in every), max(f.passed_wrongly for f in every)
    print(f"\nThe lowest coverage is {covered:.1%}, and the highest risk {passed:.1%}.")
    return int(covered < _LEAST_COVERED or passed > _MOST_PASSED)


if __name__ == "__main__":
    sys.exit(main())
