"""An export's model in a process of its own, for a forked child."""

import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

from runner.errors import JobError, one_line
from runner.runtime.engine import Reply
from runner.runtime.exported import ExportedEngine
from runner.system import forks

_BOOT = """\
import importlib, sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
sys.path[:], module = connection.recv()
importlib.import_module(module).serve(connection)
"""


class EngineProcess:
    """An `ExportedEngine` in a fresh interpreter, which ends when this connection closes."""

    def __init__(self, *arguments: Any) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a Ctrl-C is for the program to handle
            )
        forks.notify(self)
        self._connection.send((sys.path, __name__))
        self._ask(*arguments)

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed

    def predict(self, inputs: list[Any], new_tokens: int | None) -> Reply:
        return Reply(*self._ask(inputs, new_tokens))

    def after_fork(self) -> None:
        self._connection.close()

    def _ask(self, *arguments: Any) -> Any:
        try:
            self._connection.send(arguments)
            answer = self._connection.recv()
        except BaseException as error:
            # A late answer would go to the next call.
            self._connection.close()
            self._process.kill()
            self._process.wait()
            if isinstance(error, EOFError | ConnectionError):
                raise RuntimeError("The model's process has ended. Call again.") from error
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer


def serve(connection: Connection) -> None:
    """The other end of an `EngineProcess`. The first message says what to load."""
    engine = None
    while True:
        try:
            arguments = connection.recv()
            if engine:
                connection.send(engine.predict(*arguments))
            else:
                engine = ExportedEngine(*arguments)
                connection.send(None)
        except (EOFError, ConnectionError):
            return
        except (TypeError, JobError) as error:
            connection.send(error)
        except Exception as error:  # which may not pickle
            connection.send(RuntimeError(f"{type(error).__name__}: {one_line(error)}"))
