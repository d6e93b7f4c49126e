"""An export's loaded model, here or in a process of its own. It is copied into each export."""

import json
import os
import subprocess
import sys
import warnings
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from runner.backends.harness import Harness
from runner.errors import JobError, one_line
from runner.export import harness, replay
from runner.inputs import requests
from runner.job import Job
from runner.system import forks
from runner.tasks.encoding import EncoderTask
from runner.workloads import inference

MODEL, SETTINGS, EXAMPLES = "model", "settings.json", "examples.json"

_BOOT = """\
import importlib, sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
sys.path[:], module = connection.recv()
importlib.import_module(module).serve(connection)
"""


class Engine:
    """Loads the model in this process, and raises UnsupportedError unless it answers as it did."""

    def __init__(self, folder: Path, job: Job, max_prompt_tokens: int) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._scratch, self._max_prompt_tokens = forks.TemporaryFolder(), max_prompt_tokens
        facts = harness.Facts(**json.loads((folder / SETTINGS).read_bytes())["facts"])
        self._harness = harness.ExportedHarness(job, folder / MODEL, facts, self._scratch.path)
        inference.running(self._harness).load_task(self._harness)
        self._harness.load()
        task = self._harness.task
        self.takes = task.takes
        self.was_trained_on_pairs = isinstance(task, EncoderTask) and bool(task.doubts("text"))
        replay.check(self._harness, json.loads((folder / EXAMPLES).read_bytes()))

    def predict(self, inputs: list[Any], new_tokens: int | None) -> list[Any]:
        known = len(notes := self._harness.checkpoint.warnings)
        check_prompts(self._harness, inputs, self._max_prompt_tokens)
        by_index = inference.predict(self._harness, inputs, new_tokens)
        for note in notes[known:]:  # such as of tools that the chat template has no use for
            warnings.warn(note, stacklevel=1)
        return [by_index[index] for index in range(len(inputs))]


def check_prompts(loaded: Harness, prompts: list[Any], limit: int) -> None:
    """For a model such as T5, which takes any length, with memory that grows as its square."""
    task: Any = loaded.task
    if loaded.checkpoint.positions or not requests.has_length(loaded.job, task.takes):
        return
    # Tokenizers refuse a lone surrogate.
    prompts = json.loads(json.dumps(prompts, ensure_ascii=False).encode(errors="replace"))
    length = max(map(len, task.tokenize(prompts)))
    if length > limit:
        raise TypeError(
            f"A prompt has {length:,} tokens, and this model's max_prompt_tokens is {limit:,}. "
            "Send a shorter one."
        )


class EngineProcess:
    """An `Engine` in a fresh interpreter, which ends when this end of its connection closes."""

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

    def predict(self, inputs: list[Any], new_tokens: int | None) -> list[Any]:
        return list(self._ask(inputs, new_tokens))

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
    engine, answer = None, list[Any]()
    while True:
        try:
            arguments = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            if engine:
                answer = engine.predict(*arguments)
            else:
                engine = Engine(*arguments)
            connection.send(answer)
        except ConnectionError:
            return
        except (TypeError, JobError) as error:
            connection.send(error)
        except Exception as error:  # which may not pickle
            connection.send(RuntimeError(f"{type(error).__name__}: {one_line(error)}"))
