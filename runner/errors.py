"""The errors that reach the user as one line, with no traceback."""

import difflib
from collections.abc import Iterable


class RefusedError(Exception):
    """The config or an input file was refused before any job ran."""


class JobError(Exception):
    """Ends one job with a status and a reason. The sweep goes on."""

    def __init__(self, reason: str, status: str = "failed") -> None:
        super().__init__(reason)
        self.status = status


class UnsupportedError(JobError):
    """This combination cannot run here."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "unsupported")


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or with all of them where none is near."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."


def one_line(error: BaseException, limit: int = 400) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
