"""Identifies a model by the content of its files, so that figures stay with what they measured."""

import contextlib
import hashlib
import json
from pathlib import Path

from runner.models.files import Files
from runner.result import write_whole
from runner.system import cache

# Of weights, configs, tokenizers, templates and a model's own code.
_SUFFIXES = (".safetensors", ".bin", ".json", ".txt", ".model", ".spm", ".jinja", ".py")


def observe(files: Files) -> dict[str, str]:
    """For a result's `observed`. It is empty where the Hub commit in `revision` says it all."""
    model = files.model
    if model.random_weights:
        return {}
    parts: list[object] = [_content(files)]
    if files.adapter:
        parts.append(_content(files.adapter))
    if model.tokenizer and (folder := Path(model.tokenizer).expanduser()).is_dir():
        parts.append(_digests(list(folder.iterdir())))
    if parts == [files.commit]:
        return {}
    return {"model_digest": hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]}


def _content(files: Files) -> object:
    top = files.model.folder
    if not top:
        return files.commit
    paths: list[Path] = []
    for folder in dict.fromkeys((top, top / files.subfolder)):
        # Folders such as 1_Pooling hold sentence-transformers' modules.
        paths += [*folder.iterdir(), *folder.glob("[0-9]_*/*")]
    digests = _digests(paths)
    if files.model.file and not files.model.is_gguf:
        graph = top / files.subfolder / files.model.file
        # A large graph keeps its weights in files beside it, which begin with its name.
        parts = [path for path in graph.parent.glob("*") if path.name.startswith(graph.name)]
        digests += [[path.name, _digest(path)] for path in sorted(parts) if path.is_file()]
    return digests


def _digests(paths: list[Path]) -> list[list[str]]:
    kept = [path for path in sorted(paths) if path.suffix in _SUFFIXES and path.is_file()]
    return [[path.name, _digest(path)] for path in kept]


def _digest(path: Path) -> str:
    """Reads a large file once. No write leaves a file's ctime as it was."""
    stat = path.stat()
    stamp = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    note = cache.root() / "digests" / hashlib.sha256(json.dumps(stamp).encode()).hexdigest()[:24]
    with contextlib.suppress(OSError):
        return note.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > 2**24:
        with contextlib.suppress(OSError):
            write_whole(note, digest)
    return digest
