"""The terminal: tables on standard output, and progress and diagnostics on standard error."""

import errno
import os
import shutil
import sys
import time
from typing import TextIO

from runner.system.redact import redact

_CLEAR = "\r\x1b[K"
# A terminal redraws one line, but a log keeps every line, so it gets fewer.
_LOG_INTERVAL_S, _REDRAW_INTERVAL_S = 10.0, 0.05


def show(text: str) -> None:
    _write(sys.stdout, (_CLEAR if _is_terminal(sys.stdout) else "") + text + "\n")


def say(text: str) -> None:
    """It may quote a model, a server or someone else's result, so it passes no control code."""
    lines = "\n".join(map(printable, redact(text).split("\n")))
    _write(sys.stderr, (_CLEAR if _is_terminal(sys.stderr) else "") + lines + "\n")


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _write(stream: TextIO | None, text: str) -> None:
    """A reader that has gone, such as `head` or a closed terminal, must not stop a sweep."""
    if stream is None:
        return
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


class Progress:
    """What one job is doing, and for how long it has run."""

    def __init__(self) -> None:
        self._start = self._shown_at = time.monotonic()

    def show(self, text: str) -> None:
        now, is_terminal = time.monotonic(), _is_terminal(sys.stderr)
        if now - self._shown_at < (_REDRAW_INTERVAL_S if is_terminal else _LOG_INTERVAL_S):
            return
        self._shown_at, line = now, f"  {now - self._start:.0f} s: {text}"
        if is_terminal:
            width = shutil.get_terminal_size().columns - 1
            _write(sys.stderr, _CLEAR + printable(redact(line))[:width])
        else:
            say(line)
