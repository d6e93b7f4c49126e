"""A server that a job starts: where it listens, what it shows of itself, and its memory."""

import time
from collections.abc import Callable
from pathlib import Path

from runner.backends.server import HOST, Server
from runner.backends.server.process import ServerProcess, free_port
from runner.channel import Alone
from runner.job import Job
from runner.result import Measurement
from runner.system import gpus

_LOGS = {"": "server.log", "candidate": "server.log", "baseline": "baseline-server.log"}


class StartedServer:
    def __init__(self, backend: Server, job: Job, channel: Alone, file: Path | None) -> None:
        self._backend, self._job, self._channel, self._port = backend, job, channel, free_port()
        self.url = f"http://{HOST}:{self._port}/v1"
        log = channel.folder / _LOGS.get(channel.name, f"side{channel.side}-server.log")
        line = backend.command_line(job, self._port, file)
        channel.stage("starting the server")
        self.process = ServerProcess(line, backend.variables(job), log, self._port)
        channel.at_exit(self.process.stop)
        self._facts, self._is_here = Measurement(), False

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        backend, process, facts = self._backend, self.process, self._facts
        process.wait_until(is_ready, backend.ready_timeout_s, self._channel.progress)
        self._channel.stage("the server is ready")
        facts.metrics["load_s"] = time.perf_counter() - process.started_at
        facts.observed = backend.observe(self._job, process.log_start())
        facts.warn(*backend.warnings_for(facts.observed))
        addresses = process.addresses()
        self._is_here = bool(addresses) and not process.is_launcher
        if addresses & {"0.0.0.0", "::"}:
            facts.warn("The server listens on every interface. Add --host 127.0.0.1.")

    def report(self) -> Measurement:
        """Has no memory where the command only asks another process to run the server."""
        self.process.check()
        facts = self._facts
        report = Measurement(observed=dict(facts.observed), metrics=dict(facts.metrics))
        report.warn(*facts.warnings)
        if not self._is_here:
            return report
        report.metrics["server_peak_rss_bytes"] = self.process.peak_rss_bytes()
        if on_gpu := gpus.bytes_used_by(self.process.pids()):
            report.metrics["server_gpu_bytes"] = on_gpu
            report.observed["device"] = "cuda"
        return report
