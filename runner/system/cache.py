"""Where conversions and compiled code are kept between jobs. `cache_size` bounds it."""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from runner.result import write_whole
from runner.system import cache_size
from runner.system.cache_size import KEY_FILE, root

_MANIFEST = "manifest.json"
OWN_FILES = (_MANIFEST, KEY_FILE)


def entry(kind: str, key: Any, make: Callable[[Path], None], model: str | None = None) -> Path:
    """Returns the folder for `key`. If it is missing or damaged, `make` fills it, atomically.

    The folder stays for as long as this process lives. `runner cache` lists it under `model`.
    """
    text = json.dumps(key, indent=1, default=str)
    folder = root() / kind / cache_size.name_of(text.encode())
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cache_size.hold(folder, model)
        manifest = _read_manifest(folder)
        if not manifest or _damaged(folder, manifest):
            _fill(folder, text, make)
            cache_size.trim()
    return folder


def _fill(folder: Path, key_text: str, make: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        make(partial)
        (partial / KEY_FILE).write_text(key_text)
        usual_mode = (partial / KEY_FILE).stat().st_mode
        for name in _files(partial):  # onnx saves its weights for their owner alone
            (partial / name).chmod((partial / name).stat().st_mode | usual_mode)
        record(partial)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@functools.cache
def claim(folder: Path) -> IO[str]:
    """For a folder that a library fills. This process holds it, with any others, until it ends.

    The first to come empties a damaged folder, and removes what a killed process did not `record`.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = folder.with_suffix(".lock").open("a+")
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        manifest = _read_manifest(folder)
        sound = {} if _damaged(folder, manifest) else manifest
        for name in _files(folder) - sound.keys():
            (folder / name).unlink()
    fcntl.flock(lock, fcntl.LOCK_SH)
    folder.mkdir(exist_ok=True)
    cache_size.hold(folder, None)
    return lock


def record(folder: Path) -> None:
    """Declares the folder's files sound."""
    known, manifest = _read_manifest(folder), {}
    for name in _files(folder):
        with contextlib.suppress(FileNotFoundError):  # another process's temporary file
            stamp = _stamp(path := folder / name)
            is_known = name in known and known[name][0] == stamp
            manifest[name] = known[name] if is_known else [stamp, _digest(path)]
    write_whole(folder / _MANIFEST, json.dumps(manifest))


def _files(folder: Path) -> set[str]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)) for path in paths if path.suffix != ".lock"} - {_MANIFEST}


def _read_manifest(folder: Path) -> dict[str, list[Any]]:
    """Maps each file's name to its size and time of change, and its SHA-256."""
    try:
        return {k: [t, d] for k, (t, d) in json.loads((folder / _MANIFEST).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _damaged(folder: Path, manifest: dict[str, list[Any]]) -> list[str]:
    """Reads only the files whose size or time has changed, as after a copy of the cache."""
    damaged, copied = [], {}
    for name, (stamp, digest) in manifest.items():
        if not (path := folder / name).is_file():
            damaged.append(name)
        elif _stamp(path) != stamp and _digest(path) == digest:
            copied[name] = [_stamp(path), digest]
        elif _stamp(path) != stamp:
            damaged.append(name)
    if copied:
        write_whole(folder / _MANIFEST, json.dumps(manifest | copied))
    return damaged


def _stamp(path: Path) -> list[int]:
    return [(stat := path.stat()).st_size, stat.st_mtime_ns]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
