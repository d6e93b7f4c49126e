"""optimization=server: any OpenAI-compatible server, at an address or started by a command."""

import contextlib
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args
from urllib.parse import urlsplit

from runner.backends.decoding import Decoding, DecodingKeys
from runner.backends.harness import Harness
from runner.backends.interface import Backend, Setting, Target
from runner.backends.loaded import LoadedModel
from runner.backends.served import ROUTE_OF_TASK, Route
from runner.backends.server.fields import HONOURED
from runner.channel import Alone
from runner.errors import Planned, RefusedError, UnsupportedError
from runner.job import SERVED, Job
from runner.result import Measurement
from runner.schema import Positive, Text
from runner.system import machine, redact

if TYPE_CHECKING:
    from runner.backends.server.connection import Connection
    from runner.models.files import Files
    from runner.tasks.task import Task

HOST = "127.0.0.1"
Words = Text | list[Any] | None  # a command line, or its words
_LOCAL_KEYS = (
    *("model.adapter", "model.config", "model.random_weights"),
    *("hardware.device_index", "hardware.device_map", "hardware.memory_limit"),
)


@dataclass(frozen=True)
class Server(Backend):
    url: Text | None = None
    command: Words = None
    served_name: Text | None = None
    api_key_env: Text | None = None
    prefix_cache: bool = False
    ready_timeout_s: Positive | None = None
    request_timeout_s: Positive = 300

    modes = ("generate",)
    precisions: ClassVar[tuple[str, ...]] = (SERVED,)
    media = ("image_chat",)
    is_served = True
    needs_gguf: ClassVar[bool] = False
    has_known_flags: ClassVar[bool] = False
    # Those of any engine. Once connected, `Connection.check_decoding` knows which it is.
    decoding_settings = tuple(set().union(*HONOURED.values()))

    @property
    def takes_threads(self) -> bool:
        return not self.url

    @property
    def sizes_context(self) -> bool:
        """Whether the job's prompts decide how much context the server starts with."""
        return False

    @property
    def serving_axes(self) -> dict[str, list[Any]]:
        """The keys that `tune_server` may vary, with their values. Of `slots`, only the default."""
        return {}

    def with_context(self, tokens: int) -> Self:
        """The same, with room for a request of so many tokens."""
        return self

    def check_decoding(self, decoding: Decoding) -> None:
        if decoding.num_beams > 1:
            raise UnsupportedError(
                f"A server has no beam search, and num_beams is {decoding.num_beams}. Set "
                "model.generation_config.num_beams=1, and unset workload.num_beams."
            )
        super().check_decoding(decoding)

    @property
    def route(self) -> Route | None:
        """The one that its address names, which then takes all requests."""
        last = urlsplit(self._address).path.rpartition("/")[2]
        return next((route for route in get_args(Route) if route == last), None)

    @property
    def task_name(self) -> str | None:
        """The task that it is known to run, whatever the job's model is."""
        return next((name for name, route in ROUTE_OF_TASK.items() if route == self.route), None)

    def runs(self, task: "Task") -> bool:
        return self.route == "invocations" or super().runs(task)

    @property
    def _address(self) -> str:
        return (self.url or "").strip().rstrip("/")

    def url_of(self, route: Route, base_url: str) -> str:
        if self.url and self.route:
            return self._address
        return f"{base_url.removesuffix('/v1') if route == 'invocations' else base_url}/{route}"

    @property
    def base_url(self) -> str:
        """What the routes are appended to."""
        url = self._address.removesuffix(f"/{self.route or 'completions'}").removesuffix("/chat")
        return url if urlsplit(url).path else f"{url}/v1"

    def api_key(self) -> str | None:
        if not self.api_key_env:
            return None
        # No message quotes the name, since it may be the key itself.
        if not (key := os.environ.get(self.api_key_env, "").strip()):
            raise RefusedError(
                "api_key_env names a variable that is not set. Export the key, and give the "
                "variable's name, such as optimization.api_key_env=OPENAI_API_KEY."
            )
        if not (key.isascii() and key.isprintable()):
            raise RefusedError("The key in api_key_env's variable is not one line of ASCII.")
        redact.remember_secret(key)
        return key

    def check_config(self, job: Job) -> None:
        if bool(self.url) == bool(self.command):
            raise RefusedError(
                "A server needs one of url and command. Set optimization.url=http://127.0.0.1:8080"
                "/v1 for one that runs, or optimization.command to start one, and not both."
            )
        if self.url and not _is_address(self.url.strip()):
            raise RefusedError(
                "A server's url takes no login or query. For a key, use optimization.api_key_env."
                if {"@", "?"} & set(self.url)
                else "A server's url begins with http:// or https://, and looks like "
                "http://127.0.0.1:8080/v1."
            )
        self._check_words(self.command)

    def _check_words(self, line: Words) -> None:
        key, given = self.api_key(), re.search(r"--api[-_]key[ =](\S+)", shlex.join(words(line)))
        if given and "$" not in given[1] and given[1].strip("'") != key:
            raise RefusedError(
                "A key in a command would be stored with the results. Export it, and name its "
                "variable with optimization.api_key_env."
            )

    def _check_args(self, args: Words) -> None:
        self._check_words(args)
        for word in words(args):
            if word.partition("=")[0] in ("--port", "--host"):
                raise RefusedError(f"runner sets {word} itself. Take it out of optimization.args.")

    def check(self, job: Job) -> None:
        if not job.workload.takes_server:
            raise UnsupportedError(
                f"workload={job.workload.name} cannot measure a server. Use load_test, "
                "generation, agreement or tune."
            )
        if job.precision.format not in self.precisions:
            raise UnsupportedError(
                f"optimization={self.name} cannot set or confirm {job.precision.name}: the server "
                "has its own precision. Unset precision."
            )
        super().check(job)
        for key in (*_LOCAL_KEYS, *(f"precision.{key}" for key in job.precision.keys_that_are_set)):
            if job.get(key) is not None and job.get(key) is not False:
                raise UnsupportedError(f"{key} does not reach a server. Unset it.")
        if job.profile:
            raise UnsupportedError("A server gives no profile. Unset that.")
        if job.model.file and not job.model.is_gguf:
            raise UnsupportedError("A server's model.file is a GGUF file. Name one, or unset it.")
        if self.command and not shutil.which(program := words(self.command)[0]):
            raise UnsupportedError(
                f"There is no program '{program}'. Install it, or give its path in "
                "optimization.command."
            )

    def check_files(self, job: Job, files: "Files") -> None:
        if job.dry_run and files.is_gguf_only and not files.model.folder:
            raise Planned  # any more checks need its config, and so its download

    def command_line(self, job: Job, port: int, file: Path | None) -> list[str]:
        values = {
            "{port}": port,
            "{model}": file or job.model.folder or job.model.name,
            "{threads}": job.hardware.threads or machine.usable_cores(),
        }
        line = words(self.command)
        if not any("{port}" in word for word in line):
            line += ["--port", "{port}"]
        if file and not any("{model}" in word or file.name in word for word in line):
            raise UnsupportedError("The command does not use the GGUF file. Put {model} in it.")
        for mark, value in values.items():
            if value is None and any(mark in word for word in line):
                raise UnsupportedError("The command's {model} needs model.name or model.file.")
            line = [word.replace(mark, str(value)) for word in line]
        return line

    def absolute_command(self) -> Words:
        """`command`, as it runs from any folder."""
        program, *arguments = words(self.command)
        if "/" not in program:  # it is on the PATH
            return self.command
        return shlex.join([str(Path(program).absolute()), *arguments])

    def variables(self, job: Job) -> dict[str, str]:
        """What a server that is started gets, besides the worker's own environment."""
        return {"CUDA_VISIBLE_DEVICES": ""} if job.hardware.device == "cpu" else {}

    def observe(self, job: Job, log: str) -> Measurement:
        """What a server that was started has shown of itself, given the start of its log."""
        return Measurement()

    def preflight(self, job: Job, channel: Alone) -> None:
        """Raises JobError for what can be told quickly, with no server started."""
        from runner.backends.server import gguf_file

        self.check(job)
        if self.route and isinstance(job.workload, DecodingKeys):
            raise UnsupportedError(
                f"The {self.route} route shows no steps. Use workload=load_test or agreement."
            )
        gguf_file.of(job, channel)
        if self.url and not job.dry_run:
            with contextlib.closing(self.connect(job, channel)) as connection:
                connection.check_routes()

    def connect(self, job: Job, channel: Alone) -> "Connection":
        """Starts the server if the job is to, and waits until it is ready."""
        from runner.backends.server.connection import Connection

        if job.dry_run:
            self.preflight(job, channel)
            raise Planned
        self.check(job)
        return Connection(self, job, channel)

    def load(self, harness: Harness, head: str) -> LoadedModel:
        from runner.backends.server.model import ServedModel

        if self.route:
            raise UnsupportedError(f"runner.load takes no {self.route} route. Call it yourself.")
        if harness.checkpoint.adapter:
            raise UnsupportedError("An adapter does not reach a server. Name the merged model.")
        return ServedModel(harness, self.connect(harness.job, harness.channel))

    def is_offered(self, job: Job) -> bool:
        return False  # the user has to name it

    def candidates(self, target: Target) -> list[Setting]:
        return [Setting(SERVED)]


def words(line: Words) -> list[str]:
    """Splits as a shell does, and runs no shell."""
    try:
        parts = shlex.split(line) if isinstance(line, str) else map(str, line or ())
    except ValueError as error:
        raise RefusedError(f"Cannot split the server's command line: {error}.") from None
    return [os.path.expanduser(part) for part in parts]  # noqa: PTH111


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(has_host) and "@" not in url and not (parts.query or parts.fragment)
