"""For objects that a fork may copy into a child, as a pre-forking server does."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Protocol


class Listener(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, where no other thread exists, and a lock may be held for ever."""


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def notify(listener: Listener) -> None:
    """Keeps no listener alive."""
    _listeners.add(listener)


def _in_child() -> None:
    for listener in list(_listeners):
        listener.after_fork()


os.register_at_fork(after_in_child=_in_child)


class TemporaryFolder:
    """Unlike tempfile's, it is removed only by the process that made it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="runner-"))
        self._remove = weakref.finalize(self, _remove, self.path, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
