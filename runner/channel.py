"""A worker's connection to its parent, and through the parent to the job's other workers."""

import contextlib
import json
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from runner.probe import Probe

T = TypeVar("T")

_PROGRESS_INTERVAL_S = 1.0
# Thread pools spin briefly after their work, so wait until the other side's are idle.
_SETTLE_S = 0.03


class Alone:
    """The channel of a worker that has no parent and no peers."""

    side, sides = 0, 1  # of a comparison
    rank = 0  # among the workers of its side
    scratch: Path  # shared by the job's processes, and removed when the job ends
    name = ""  # of its side
    # To even out the sides' turns: a short run repeats its batches, and a long one is split.
    passes, turns = 1, 1
    # For profile=true: the bench and the batches that were timed last, and a back end's profiler.
    timed: tuple[Any, Any] | None = None
    profiler: Callable[[Callable[[], None], Path], None] | None = None
    probes: Sequence["Probe"] = ()  # which a Bench wraps around its timed calls
    _progress_at = 0.0

    @property
    def folder(self) -> Path:
        """The job's output folder, which outlives the job."""
        return self.scratch

    def gather(self, value: Any = None) -> list[Any]:
        """Waits until every worker has called this, and returns the value of each."""
        return [value]

    def gather_side(self, value: Any = None) -> list[Any]:
        """Like `gather`, but returns only the values of this side's workers."""
        return [item for side, item in self.gather((self.side, value)) if side == self.side]

    def send(self, **message: Any) -> None:
        pass

    def at_exit(self, callback: Callable[[], None]) -> None:
        """Gives `callback` a few seconds before the worker is killed, however the job ends."""

    def stage(self, text: str) -> None:
        self.send(progress=text)

    def progress(self, text: str) -> None:
        """Like `stage`, but for loops: it wakes the parent at most once a second."""
        if time.monotonic() - self._progress_at >= _PROGRESS_INTERVAL_S:
            self._progress_at = time.monotonic()
            self.stage(text)

    def countdown(self, text: str, total: float) -> Callable[[float], None]:
        """Starts a stage with so much work. Returns what to call with each part that is done."""
        self.stage(text)
        start, done = time.monotonic(), 0.0

        def advance(part: float) -> None:
            nonlocal done
            done = min(done + part, total)
            spent_s = time.monotonic() - start
            if done and spent_s >= 1:  # any less tells nothing of the pace
                left_s = spent_s * (total - done) / done
                self.progress(f"{text}: {done / total:.0%}, about {_duration(left_s)} left")

        return advance

    def steps(self, text: str, items: Sequence[T]) -> Iterator[T]:
        """A `countdown` over items that take about equally long."""
        advance = self.countdown(text, len(items))
        for item in items:
            yield item
            advance(1)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Runs the block while the other side of a comparison sleeps."""
        for _ in range(self.side + 1):
            self.gather()
        if self.sides > 1:
            time.sleep(_SETTLE_S)
        yield
        for _ in range(self.sides - self.side):
            self.gather()


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class Channel(Alone):
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._callbacks = contextlib.ExitStack()
        threading.Thread(target=self._listen, daemon=True).start()
        self.await_task()

    def await_task(self) -> None:
        self.timed = self.profiler = None
        self.task = self._inbox.get()
        self.side, self.sides = self.task["side"], self.task["sides"]
        self.rank, self.name = self.task["rank"], self.task["name"]
        self.scratch = Path(self.task["scratch"])

    @property
    def folder(self) -> Path:
        return Path(self.task["folder"])

    def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in self._socket.makefile("rb"):
                self._inbox.put(json.loads(line))
        # The socket closes when the parent exits, so kill this process and its children.
        try:
            self._callbacks.close()
        finally:
            os.killpg(0, signal.SIGKILL)

    def at_exit(self, callback: Callable[[], None]) -> None:
        self._callbacks.callback(callback)
        self.send(cleans_up=True)

    def send(self, **message: Any) -> None:
        self._socket.sendall(json.dumps(message, allow_nan=False).encode() + b"\n")

    def gather(self, value: Any = None) -> list[Any]:
        if self.task["processes"] == 1:
            return [value]
        self.send(gather=value)
        return list(self._inbox.get()["gathered"])
