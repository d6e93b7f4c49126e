"""Where conversions and compiled code are kept between jobs, within RUNNER_CACHE_LIMIT.

Beside each entry lies its `.lock`, held while it is made or removed, and its `.used`. That file
names the model, has the time of the last use, and is locked by each process that uses the entry.
What is in use, or is not ours, is never removed.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from runner.result import write_whole
from runner.schema import Size, check, size_in_bytes

_MANIFEST, _KEY_FILE = "manifest.json", "key.json"
OWN_FILES = (_MANIFEST, _KEY_FILE)
_LIMIT_VARIABLE, _DEFAULT_LIMIT = "RUNNER_CACHE_LIMIT", "20GiB"
_RUNNING_JOBS = "running-jobs"
_ENTRY_NAME = "[0-9a-f]" * 24

_held: dict[Path, IO[str]] = {}


@dataclass(frozen=True)
class Entry:
    folder: Path
    kind: str
    model: str
    size_bytes: int
    used_at: float


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "runner")
    return Path(os.environ.get("RUNNER_CACHE") or default).expanduser().absolute()


def limit_bytes() -> int:
    limit = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT
    return size_in_bytes(check(Size, limit, _LIMIT_VARIABLE))


def _name_of(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:24]


def approve(kind: str, value: str) -> None:
    """Keeps a digest of a value that this user has chosen, such as a program or an address."""
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs a flag
        if not is_approved(kind, value):
            write_whole(_approval(kind, value), "")


def is_approved(kind: str, value: str) -> bool:
    marker = _approval(kind, value)
    return marker.exists() and marker.lstat().st_uid == os.getuid()  # the cache may be shared


def _approval(kind: str, value: str) -> Path:
    return root() / kind / _name_of(f"{os.getuid()} {value}".encode())


def entry(kind: str, key: Any, make: Callable[[Path], None], model: str | None = None) -> Path:
    """Returns the folder for `key`. If it is missing or damaged, `make` fills it, atomically.

    The folder stays for as long as this process lives. `runner cache` lists it under `model`.
    """
    text = json.dumps(key, indent=1, default=str)
    folder = root() / kind / _name_of(text.encode())
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _hold(folder, model)
        manifest = _read_manifest(folder)
        if not manifest or _is_damaged(folder, manifest):
            _fill(folder, text, make)
            trim()
    return folder


def _fill(folder: Path, key_text: str, make: Callable[[Path], None]) -> None:
    partial = folder.with_suffix(".partial")
    for leftover in (folder, partial):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir()
    try:
        make(partial)
        (partial / _KEY_FILE).write_text(key_text)
        usual_mode = (partial / _KEY_FILE).stat().st_mode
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
        sound = {} if _is_damaged(folder, manifest) else manifest
        for name in _files(folder) - sound.keys():
            (folder / name).unlink()
    fcntl.flock(lock, fcntl.LOCK_SH)
    folder.mkdir(exist_ok=True)
    _hold(folder, None)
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


def _is_damaged(folder: Path, manifest: dict[str, list[Any]]) -> bool:
    """Reads only the files whose size or time has changed, as after a copy of the cache."""
    copied = {}
    for name, (stamp, digest) in manifest.items():
        if not (path := folder / name).is_file():
            return True
        if _stamp(path) != stamp:
            if _digest(path) != digest:
                return True
            copied[name] = [_stamp(path), digest]
    if copied:
        write_whole(folder / _MANIFEST, json.dumps(manifest | copied))
    return False


def _stamp(path: Path) -> list[int]:
    return [(stat := path.stat()).st_size, stat.st_mtime_ns]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hold(folder: Path, model: str | None) -> None:
    """Keeps the entry until this process ends. The caller holds the entry's `.lock`."""
    note = folder.with_suffix(".used")
    note.write_text(model or "", encoding="utf-8", errors="replace")
    os.utime(note)
    file = note.open()
    fcntl.flock(file, fcntl.LOCK_SH)
    if earlier := _held.get(folder):
        earlier.close()
    _held[folder] = file


@contextlib.contextmanager
def running_job() -> Iterator[None]:
    """Keeps all that is used from now until the block ends, since a job's workers come and go."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a job that needs no cache runs without one
            (folder := root() / _RUNNING_JOBS).mkdir(parents=True, exist_ok=True)
            marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, suffix=".job"))
            os.fchmod(marker.fileno(), 0o644)  # other users may share the cache
            fcntl.flock(marker, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """For a command: refuses a wrong limit before it, and meets the limit after it."""
    limit = limit_bytes()
    try:
        yield
    finally:
        trim(limit)


def entries() -> list[Entry]:
    """Returns what runner has put in the cache, the least recently used first."""
    found = []
    folders = [*root().glob(f"*/{_ENTRY_NAME}"), *root().glob(f"*/{_ENTRY_NAME}.partial")]
    for folder in (*folders, root() / "inductor"):
        with contextlib.suppress(OSError):  # it has no key, or another process is removing it
            if _is_ours(folder):
                found.append(_describe(folder))
    return sorted(found, key=lambda entry: entry.used_at)


def trim(to_bytes: int | None = None) -> list[Entry]:
    """Removes the least recently used entries until the rest fit, and returns those removed."""
    found, removed = entries(), []
    excess_bytes = sum(entry.size_bytes for entry in found)
    excess_bytes -= limit_bytes() if to_bytes is None else to_bytes
    for entry in found:
        if excess_bytes <= 0 and to_bytes != 0:
            break
        if _remove_if_unused(entry.folder):
            removed.append(entry)
            excess_bytes -= entry.size_bytes
    return removed


def _is_ours(folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    if folder.suffix == ".partial" or folder.name == "inductor":
        return folder.with_suffix(".lock").is_file()
    return _name_of((folder / _KEY_FILE).read_bytes()) == folder.name


def _describe(folder: Path) -> Entry:
    files = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    note = folder.with_suffix(".used")
    return Entry(
        folder,
        kind=folder.relative_to(root()).parts[0],
        model=note.read_text(encoding="utf-8", errors="replace") if note.exists() else "",
        size_bytes=sum(file.lstat().st_size for file in files),
        used_at=_used_at(folder),
    )


def _used_at(folder: Path) -> float:
    note = folder.with_suffix(".used")
    return (note if note.exists() else folder).stat().st_mtime


def _remove_if_unused(folder: Path) -> bool:
    note = folder.with_suffix(".used")
    try:
        with folder.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_locked(note) or _used_at(folder) >= _oldest_job_start():
                return False
            if folder.name != "inductor":  # so that what a crash leaves is still known as ours
                folder = folder.replace(folder.with_suffix(".partial"))
            shutil.rmtree(folder)
            note.unlink(missing_ok=True)
    except OSError:  # it is being made or removed, or is another user's
        return False
    return True


def _oldest_job_start() -> float:
    starts = [math.inf]
    for marker in root().glob(f"{_RUNNING_JOBS}/*.job"):
        with contextlib.suppress(OSError):  # its job has just ended
            started_at = marker.stat().st_mtime
            if _is_locked(marker):
                starts.append(started_at)
            elif started_at < time.time() - 60:  # its job was killed
                marker.unlink()
    return min(starts)


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
