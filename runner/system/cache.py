"""Where exports and compiled code are kept between jobs."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "runner")
    return Path(os.environ.get("RUNNER_CACHE") or default).expanduser().absolute()


def entry(kind: str, key: Any, make: Callable[[Path], None]) -> Path:
    """Returns the folder for `key`. On a miss, `make` fills it, and it appears atomically."""
    text = json.dumps(key, indent=1, default=str)
    folder = root() / kind / hashlib.sha256(text.encode()).hexdigest()[:24]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir()
            try:
                make(partial)
                (partial / "key.json").write_text(text)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
