"""The parent's handle on one worker process: starts it, talks to it, and explains its exit."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from runner.errors import JobError, is_out_of_memory, out_of_memory
from runner.job import Hardware, Job
from runner.system import hub_kernels, machine
from runner.system.redact import scrub

# Imports this one package by its path. Putting its parent folder on the path instead would hand
# our site-packages to the other interpreter, in place of its own library versions.
_BOOT = """\
import importlib.util, sys
if sys.version_info < (3, 11):
    sys.exit("runner needs Python 3.11 or newer; this is " + sys.version.split()[0])
spec = importlib.util.spec_from_file_location("runner", sys.argv[1])
sys.modules["runner"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["runner"])
import runner.execution.worker_main
runner.execution.worker_main.main(int(sys.argv[2]))
"""

_CLEAN_UP_S = 10.0

Message = dict[str, Any]


class Worker:
    """A fresh process, in a process group of its own, that ends with the `with` block."""

    def __init__(self, job: Job, log: Path, name: str) -> None:
        self._log, self.name, self._pending = log, name, b""
        self._oom_kills, self._cleans_up = machine.oom_kills(), False
        self._output = tempfile.TemporaryFile(dir=log.parent)  # noqa: SIM115
        self._socket, child_socket = socket.socketpair()
        package = Path(__file__).parents[1] / "__init__.py"
        python = job.hardware.interpreter or job.optimization.interpreter or sys.executable
        with child_socket:
            self._process = subprocess.Popen(
                [python, "-c", _BOOT, str(package), str(child_socket.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[child_socket.fileno()],
                env=_environment(job.hardware),
                start_new_session=True,
            )

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._cleans_up:  # see `Channel.at_exit`
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    self._socket.shutdown(socket.SHUT_WR)
                    self._process.wait(_CLEAN_UP_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with self._socket, self._output:
            if (text := self._read_output()) and self._log.parent.is_dir():
                with self._log.open("a", encoding="utf-8") as file:
                    file.write(scrub(text))

    def disown(self) -> None:
        """In a forked child: leaves the worker to the parent, whose end it must still notice."""
        self._socket.close()
        self._output.close()
        self._process.returncode = 0  # it is no child of this process, so there is none to wait for

    def fileno(self) -> int:
        return self._socket.fileno()

    def named(self, text: str) -> str:
        return f"{self.name}: {text}" if self.name else text

    def send(self, message: Message) -> None:
        # If the worker has died, the next `receive` reports why.
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """Returns the complete messages that have arrived. Raises JobError if the worker died."""
        chunk = b""
        if select.select([self], [], [], 0)[0]:
            with contextlib.suppress(ConnectionError):
                chunk = self._socket.recv(1 << 22)
        elif self._process.poll() is None or select.select([self], [], [], 0)[0]:
            return []
        if not chunk:
            error = self._exit_error()
            raise JobError(self.named(str(error)), error.status)
        *lines, self._pending = (self._pending + chunk).split(b"\n")
        messages = [json.loads(line) for line in lines]
        self._cleans_up |= any("cleans_up" in message for message in messages)
        return messages

    def _read_output(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def _exit_error(self) -> JobError:
        code = self._process.wait()
        output = self._read_output()
        if code == -signal.SIGKILL and machine.oom_kills() > self._oom_kills:
            return out_of_memory("the system ended the worker with SIGKILL")
        # Native code aborts the process when an allocation fails.
        if oom_lines := [line for line in output.splitlines() if is_out_of_memory(line)]:
            return out_of_memory(oom_lines[-1][:200])
        if code < 0:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
            return JobError(f"The worker was ended by {name}. See {self._log}.")
        last_line = " ".join(output.strip().splitlines()[-1:])[:300]
        return JobError(f"The worker exited with status {code} and no result: {last_line}")


def _environment(hardware: Hardware) -> dict[str, str]:
    variables = os.environ | {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # transformers would ask the Hub to convert old checkpoints, from a thread of its own.
        "DISABLE_SAFETENSORS_CONVERSION": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
        # Left unset, transformers would download kernels and run them in place of the model's own.
        hub_kernels.VARIABLE: "YES" if hub_kernels.are_asked_for() else "NO",
    }
    if hardware.threads:
        for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"):
            variables[name] = str(hardware.threads)
    return variables
