"""Which of a repository's files are GGUF models, and which files make up one of them."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def shards(name: str) -> list[str]:
    """All the files of the model that `name` is one of, in order."""
    count = int(match[1]) if (match := _SHARD.search(name)) else 1
    return [_SHARD.sub(f"-{n:05}-of-{count:05}", name) for n in range(1, count + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each. It leaves out hidden files, and vision towers, which run no text."""
    models = set()
    for name in filter(is_gguf, names):
        own = PurePosixPath(name).name.lower()
        if not own.startswith(".") and "mmproj" not in own:
            models.add(shards(name)[0])
    return sorted(models)
