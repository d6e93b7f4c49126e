"""Sends requests at a fixed concurrency or on a schedule, and keeps a few numbers of each."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.backends.decoding import Decoding
from runner.backends.served import Prompt, Reply
from runner.workloads.load_test.keys import MAX_REQUESTS, LoadKeys

if TYPE_CHECKING:
    from runner.backends.server.connection import Connection

_KEPT_OUTPUTS, _KEPT_REASONS = 32, 20
_STEPS_TO_SEND = 4  # of the event loop, from a request's start until it is written
# A slot's wait after a failure doubles from the first to the last, unless the server names one.
_FIRST_WAIT_S, _LAST_WAIT_S, _MAX_RETRY_AFTER_S = 0.05, 1.0, 60.0
_HOPELESS = 20  # failures in a row of each slot, where no request has succeeded
_OVERLOADED = (429, 503)


@dataclass(frozen=True)
class Load:
    """With no `rate`, `concurrency` are in flight until `count` are sent or `seconds` are over."""

    count: int | None
    rate: float | None = None
    concurrency: int = 1
    seconds: float = math.inf
    max_misses: float = math.inf  # past this many, no more are sent


def schedule(arrivals: str, rate: float, count: int, seed: int) -> Iterator[float]:
    """When each request is due, in seconds. The gaps are scaled to give exactly this rate."""

    def gaps() -> Iterator[float]:
        generator = random.Random(seed)
        return (generator.expovariate(1) if arrivals == "poisson" else 1 for _ in range(count))

    scale = count / rate / sum(gaps())
    return (scale * t for t in itertools.islice(itertools.accumulate(gaps(), initial=0.0), count))


class Traffic:
    """One run. `samples` has a value for each request that has ended, in that order."""

    def __init__(
        self,
        connection: "Connection",
        prompts: Iterator[Prompt],
        keys: LoadKeys,
        decoding: Decoding,
        show: Callable[[str], None],
    ) -> None:
        self._connection, self._prompts, self._keys, self._show = connection, prompts, keys, show
        self._decoding = decoding
        self.samples: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.outputs: list[tuple[Prompt, str]] = []
        self.failures, self.routes = Counter[str](), set[str]()
        self.sent = self.max_in_flight = self._ended = self._misses = 0
        self.without_gap = 0  # the answers that have no time between tokens
        self.turned_away_s = 0.0  # how long the slots have waited for an overloaded server
        self._is_over = asyncio.Event()  # set once no more are to be sent

    async def run(self, load: Load, seed: int) -> "Traffic":
        due = None
        if load.rate:
            due = schedule(self._keys.arrivals, load.rate, load.count or 1, seed)
        self._load, self._start, cpu_s = load, time.perf_counter(), time.process_time()
        try:
            async with asyncio.TaskGroup() as group:
                await (self._on_schedule(group, due) if due else self._keep_in_flight(group))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self.cpu_s = time.process_time() - cpu_s
        # A schedule lasts until the next request would be due, so no more than its rate is served.
        scheduled_s = self.sent / load.rate if load.rate else 0
        self.duration_s = max(time.perf_counter() - self._start, scheduled_s)
        return self

    async def _on_schedule(self, group: asyncio.TaskGroup, due: Iterator[float]) -> None:
        for offset in due:
            prompt, due_at = next(self._prompts), self._start + offset
            await asyncio.sleep(0)
            while (wait_s := due_at - time.perf_counter()) > 0:  # a timer may end a little early
                await asyncio.sleep(wait_s)
            if not self._may_send():
                return
            self.sent += 1
            group.create_task(self._request(prompt, due_at))

    async def _keep_in_flight(self, group: asyncio.TaskGroup) -> None:
        async def user() -> None:
            wait_s = _FIRST_WAIT_S
            while self._may_send():
                self.sent += 1
                if not self._may_send():
                    self._is_over.set()
                reply = await self._request(next(self._prompts), None)
                if reply.error:
                    await self._back_off(reply, wait_s)
                    wait_s = min(2 * wait_s, _LAST_WAIT_S)
                else:
                    wait_s = _FIRST_WAIT_S
            self._is_over.set()

        for _ in range(self._load.concurrency):
            group.create_task(user())
            # Or each request would be timed while the client only sets up the others.
            for _ in range(_STEPS_TO_SEND):
                await asyncio.sleep(0)

    async def _back_off(self, reply: Reply, wait_s: float) -> None:
        """Waits no longer than the run would send."""
        start = time.perf_counter()
        if reply.retry_after_s:
            wait_s = min(reply.retry_after_s, _MAX_RETRY_AFTER_S)
        end = min(start + wait_s, self._start + self._load.seconds)
        while self._may_send() and (left_s := end - time.perf_counter()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_over.wait(), left_s)
        if reply.status in _OVERLOADED:
            self.turned_away_s += time.perf_counter() - start

    def _may_send(self) -> bool:
        load = self._load
        all_have_failed = self._ended == self.sent and "latency_ms" not in self.samples
        is_hopeless = all_have_failed and self.sent >= _HOPELESS * load.concurrency
        if self._is_over.is_set() or (is_hopeless and not load.rate):
            return False
        has_time = not self.sent or time.perf_counter() - self._start < load.seconds
        return (
            has_time
            and self.sent < (load.count or MAX_REQUESTS)
            and self._misses <= load.max_misses
        )

    async def _request(self, prompt: Prompt, due_at: float | None) -> Reply:
        self.max_in_flight = max(self.max_in_flight, self.sent - self._ended)
        self.routes.add("completions" if isinstance(prompt, str) else "chat")
        reply = await self._connection.send(prompt, self._decoding)
        self._ended += 1
        self._record(reply, due_at or reply.sent_at)
        if not reply.error and len(self.outputs) < _KEPT_OUTPUTS:
            self.outputs.append((prompt, reply.text))
        self._show(f"{self._ended:,} answered, {self.sent - self._ended:,} in flight")
        return reply

    def _record(self, reply: Reply, due_at: float) -> None:
        values = {"lag_ms": (reply.sent_at - due_at) * 1000, "met": 0.0}
        if reply.error:
            is_listed = reply.error in self.failures or len(self.failures) < _KEPT_REASONS
            self.failures[reply.error if is_listed else "other reasons"] += 1
        else:
            values |= {
                "due_ms": (due_at - self._start) * 1000,
                "ttft_ms": (reply.first_token_at - due_at) * 1000,
                "latency_ms": (reply.ended_at - due_at) * 1000,
                "output_tokens": reply.output_tokens or 0,
            }
            if reply.input_tokens:
                values["input_tokens"] = reply.input_tokens
            if reply.later_tokens:
                later_ms = (reply.last_token_at - reply.first_token_at) * 1000
                values["inter_token_ms"] = later_ms / reply.later_tokens
            else:
                self.without_gap += 1
            values["met"] = self._keys.meets(values)
        self._misses += not values["met"]
        for name, value in values.items():
            self.samples[name].append(value)
