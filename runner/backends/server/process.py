"""A server that a worker has started: its readiness, its log, its memory and its end.

It stays in the worker's process group, which is killed however a job ends. Before that, it gets
SIGTERM and a few seconds, since a command such as `docker run` has to pass the signal on.
"""

import contextlib
import ctypes
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from runner.backends.server import HOST
from runner.backends.server.quoting import quoted
from runner.errors import JobError, is_out_of_memory
from runner.result import Measurement
from runner.system import gpus, machine
from runner.system.redact import scrub

GRACE_S = 5.0
# With no `ready_timeout_s`: how long a server may be idle, and how long it may take in all.
_IDLE_S, _LOADING_S = 15.0, 1800.0
_BUSY_CPU_S, _BUSY_BYTES = 0.75, 2**22
# These have a daemon or another machine run the server, so their own work and memory say nothing.
_LAUNCHERS = {"docker", "docker-compose", "podman", "nerdctl", "kubectl", "ssh", "srun"}
_PR_SET_PDEATHSIG = 1
_BLOCK = 2**20
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class ServerProcess:
    def __init__(self, line: list[str], variables: dict[str, str], log: Path, port: int) -> None:
        """`log` gets its output when it has ended, with any secret taken out."""
        self.log, self._port, self._lock = log, port, threading.Lock()
        self._output = tempfile.TemporaryFile(dir=log.parent)  # noqa: SIM115
        self.started_at, prctl = time.perf_counter(), ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            line,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            # For when the worker and its parent are both killed at once.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )

    def wait_until(
        self, is_ready: Callable[[], bool], timeout_s: float | None, show: Callable[[str], None]
    ) -> None:
        busy_at, work = time.perf_counter(), self._work()
        while not is_ready():
            self.check()
            now, latest = time.perf_counter(), self._work()
            if latest[0] - work[0] > _BUSY_CPU_S or latest[1] - work[1] > _BUSY_BYTES:
                busy_at, work = now, latest
            is_idle = not timeout_s and now - busy_at > _IDLE_S
            if is_idle and (self._is_launcher() or self._takes_connections()):
                busy_at, is_idle = now, False
            if is_idle or now - self.started_at > (timeout_s or _LOADING_S):
                state = ", and is idle" if is_idle else ""
                raise JobError(
                    f"The server was not ready after {now - self.started_at:.0f} s{state}. Check "
                    f"that it listens on {{port}}, or set optimization.ready_timeout_s. "
                    f"{self._ending()}"
                )
            tail = self._tail(1, 80)
            show("waiting for the server" + (tail and f", whose log ends: {tail}"))
            time.sleep(0.05)
        self._load_s = time.perf_counter() - self.started_at

    def check(self, wait_s: float = 0) -> None:
        """Raises JobError if it has ended, or does within `wait_s`."""
        try:
            code = self._process.wait(wait_s)
        except subprocess.TimeoutExpired:
            return
        how = f"with status {code}" if code >= 0 else f"by signal {-code}"
        ending = self._ending()
        raise JobError(
            f"The server ended {how}. {ending}", "oom" if is_out_of_memory(ending) else "failed"
        )

    def log_start(self) -> str:
        return os.pread(self._output.fileno(), _BLOCK, 0).decode(errors="replace")

    def record(self, report: Measurement) -> None:
        """Has no memory where the command only asks another process to run the server."""
        self.check()
        report.metrics["load_s"] = self._load_s
        addresses = self._addresses()
        if addresses & {"0.0.0.0", "::"}:
            report.warn("The server listens on every interface. Add --host 127.0.0.1.")
        if not addresses or self._is_launcher():
            return
        pids = [process.pid for process in self._family()]
        peak = sum(machine.peak_rss_bytes(pid) or 0 for pid in pids)
        report.metrics["server_peak_rss_bytes"] = peak
        if peak:
            report.metrics["peak_rss_bytes"] = peak + report.metrics["client_peak_rss_bytes"]
        if on_gpu := gpus.bytes_used_by(pids):
            report.metrics["server_gpu_bytes"] = on_gpu
            report.observed["device"] = "cuda"

    def _is_launcher(self) -> bool:
        """Whether one of its processes is a program such as `docker`."""
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                # A script's name is the second word, as is that of what `sudo` runs.
                if _LAUNCHERS & {Path(word).name for word in process.cmdline()[:2]}:
                    return True
        return False

    def _addresses(self) -> set[str]:
        """Those on which its own processes listen at the port."""
        found = set()
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections()
                found |= {own.laddr.ip for own in sockets if own.laddr[1:2] == (self._port,)}
        return found

    def _takes_connections(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((HOST, self._port), 1):
            return True
        return False

    def stop(self) -> None:
        with self._lock:
            if self._output.closed:
                return
            family = self._family()
            _signal(family, signal.SIGTERM)
            for grace_s in (GRACE_S, 2):
                deadline = time.monotonic() + grace_s
                while any(map(_is_running, family)) and time.monotonic() < deadline:
                    time.sleep(0.01)
                _signal(family, signal.SIGKILL)
            self._process.poll()
            with self._output, contextlib.suppress(OSError), self.log.open("ab") as file:
                self._output.seek(0)
                while lines := self._output.readlines(_BLOCK):
                    file.write(scrub(b"".join(lines).decode(errors="replace")).encode())

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process.poll() is None:
                first = psutil.Process(self._process.pid)
                return [first, *first.children(recursive=True)]
        return []

    def _work(self) -> tuple[float, int]:
        """The CPU seconds, and the bytes read and written, of all its processes."""
        seconds, size = 0.0, 0
        for process in self._family():
            with contextlib.suppress(psutil.Error, AttributeError):  # a kernel may count no bytes
                seconds += sum(process.cpu_times()[:4])
                counts = process.io_counters()
                size += counts.read_chars + counts.write_chars + counts.read_bytes
        return seconds, size

    def _tail(self, count: int, limit: int) -> str:
        size = os.fstat(descriptor := self._output.fileno()).st_size
        text = os.pread(descriptor, 2**14, max(0, size - 2**14)).decode(errors="replace")
        lines = list(filter(str.strip, _COLOURS.sub("", text).splitlines()))
        return " | ".join(quoted(line, limit) for line in lines[-count:])

    def _ending(self) -> str:
        tail = self._tail(4, 200)
        return f"Its log, {self.log.name}, ends: {tail}" if tail else "It logged nothing."


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_running(process: psutil.Process) -> bool:
    """A zombie has ended, and in a container nobody may ever reap it."""
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
