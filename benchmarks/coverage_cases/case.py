"""One kind of data, and the intervals that are computed from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

Random = np.random.Generator
Metrics = dict[str, float]


@dataclass
class Case:
    name: str
    simulate: Callable[[Random, int], Metrics]
    metrics: tuple[str, ...]
    sizes: tuple[int, ...]
    unit: str
    known: Metrics = field(default_factory=dict)  # the truth, where it follows from the data's law
    large: int = 50_000  # any other truth is the estimate at this size

    @cached_property
    def truth(self) -> Metrics:
        if self.known.keys() >= set(self.metrics):
            return self.known
        return self.simulate(np.random.default_rng(0), self.large) | self.known
