"""Progress and diagnostics, on standard error."""

import shutil
import sys
import time

from runner.system.redact import redact

_CLEAR = "\r\x1b[K"
# A terminal redraws one line, but a log keeps every line, so it gets fewer.
_LOG_INTERVAL_S = 10.0


def say(text: str) -> None:
    print((_CLEAR if sys.stderr.isatty() else "") + redact(text), file=sys.stderr, flush=True)


class Progress:
    """What one job is doing, and for how long it has run."""

    def __init__(self) -> None:
        self._start = self._shown_at = time.monotonic()

    def show(self, text: str) -> None:
        now = time.monotonic()
        line = f"  {now - self._start:.0f} s: {text}"
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(_CLEAR + redact(line)[:width], end="", file=sys.stderr, flush=True)
        elif now - self._shown_at >= _LOG_INTERVAL_S:
            self._shown_at = now
            say(line)
