"""The threads that share a pass. A helper ends by itself, soon after the last pass."""

import threading
import time
from typing import Any

from runner.backends.native import structs


class Team:
    def __init__(self, kernels: Any, threads: int) -> None:
        self._kernels, self.threads = kernels, threads
        self._state = structs.Team(threads=threads)
        self._helpers: dict[int, threading.Thread] = {}
        self.restart_clocks()

    def forward(self, model: structs.Model, one_pass: structs.Pass) -> None:
        try:
            self._state.is_in_pass = True
            for index in range(1, self.threads):
                if not (index in self._helpers and self._helpers[index].is_alive()):
                    self._start_helper(index)
            start = time.perf_counter()
            self._kernels.forward(model, one_pass, self._state)
            self.seconds += time.perf_counter() - start
            self.passes += 1
        finally:
            self._state.is_in_pass = False

    def restart_clocks(self) -> None:
        self.seconds, self.passes = 0.0, 0
        self._state.ticks[:] = [0] * len(structs.PHASES)

    def seconds_by_phase(self) -> dict[str, float]:
        ticks = dict(zip(structs.PHASES, self._state.ticks, strict=True))
        return {name: self.seconds * own / sum(ticks.values()) for name, own in ticks.items()}

    def _start_helper(self, index: int) -> None:
        helper = threading.Thread(target=self._kernels.help, args=(self._state, index), daemon=True)
        self._helpers[index] = helper
        helper.start()
