"""What llama-server and vLLM share: keys of ours that become flags of theirs."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from runner.backends.server import HOST, Server, Words, words
from runner.errors import RefusedError, UnsupportedError
from runner.job import Job
from runner.schema import Count, Text


@dataclass(frozen=True)
class KnownServer(Server):
    """A program whose flags are known. `command` is the program, and `args` go after our own."""

    args: Words = None
    slots: Count | None = None
    context: Count | None = None
    cache_type: Text | None = None
    batch_tokens: Count | None = None
    draft: Text | None = None

    has_known_flags = True
    key_flags: ClassVar[dict[str, tuple[str, ...]]]  # with which `args` would set each of those
    key_values: ClassVar[dict[str, list[Any]]]  # as `serving_axes`. None is the server's own

    @property
    def serving_axes(self) -> dict[str, list[Any]]:
        """A key that the user has set, or has given a flag for, stays as it is."""
        is_open = {key: not (getattr(self, key) or self._given(key)) for key in self.key_values}
        return {key: values for key, values in self.key_values.items() if is_open[key]}

    def _given(self, key: str) -> str:
        """The value that the user's own flags give a key, or an empty text."""
        line = [*words(self.command), *words(self.args)]
        line = [part for word in line for part in word.split("=", 1)]
        values = [value for flag, value in itertools.pairwise(line) if flag in self.key_flags[key]]
        return values[-1] if values else ""

    def check_config(self, job: Job) -> None:
        if self.url or not self.command:
            raise RefusedError(
                f"optimization={self.name} starts its command. For a server that runs already, "
                "use optimization=server."
            )
        super().check_config(job)
        self._check_args(self.args)

    def check(self, job: Job) -> None:
        if self.draft in ("int8", "int4"):
            raise UnsupportedError(
                "A server makes no quantized copy of its model. Set optimization.draft to lookup, "
                "or to another model."
            )
        super().check(job)

    @abstractmethod
    def flags(self, job: Job, file: Path | None) -> list[str]:
        """Those that name the model, and pass on the job's settings."""

    def command_line(self, job: Job, port: int, file: Path | None) -> list[str]:
        address = ["--host", HOST, "--port", str(port)]
        return [*words(self.command), *self.flags(job, file), *address, *words(self.args)]
