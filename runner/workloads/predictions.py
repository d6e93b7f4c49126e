"""Carries predictions between processes, as JSON that may hold float32 arrays."""

import base64
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_ARRAY = "float32 array"


def dumps(value: Any) -> str:
    return json.dumps(value, default=_encode)


def loads(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"A prediction holds JSON values and arrays, not {type(value).__name__}.")
    # In base64, since JSON numbers are slow.
    return {_ARRAY: base64.b64encode(value.astype("f4").tobytes()).decode(), "shape": value.shape}


def _decode(value: dict[str, Any]) -> Any:
    if _ARRAY not in value:
        return value
    return np.frombuffer(base64.b64decode(value[_ARRAY]), "f4").reshape(value["shape"]).copy()


class Entry(NamedTuple):
    prediction: Any
    description: str | None


class Predictions:
    """One side's predictions, in a file for each worker. They are never all in memory."""

    def __init__(self, scratch: Path, side: str, workers: int) -> None:
        self._paths = [scratch / f"predictions-{side}-{rank}.jsonl" for rank in range(workers)]

    @contextlib.contextmanager
    def writer(self, rank: int) -> Iterator[Callable[[int, Entry], Any]]:
        """Gives a function that adds the entry of the input with an index."""
        with self._paths[rank].open("w") as file:
            yield lambda index, entry: file.write(f"{index} {dumps(entry)}\n")

    @functools.cached_property
    def _places(self) -> list[tuple[int, Path, int]]:
        """Each entry's index, file and offset, in the order of the inputs."""
        places = []
        for path in self._paths:
            with path.open("rb") as file:
                for line in file:
                    places.append((int(line.partition(b" ")[0]), path, file.tell() - len(line)))
        return sorted(places)

    def entries(self) -> Iterator[Entry]:
        """Yields them in the order of the inputs."""
        with contextlib.ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb")) for path in self._paths}
            for _, path, offset in self._places:
                files[path].seek(offset)
                yield Entry(*loads(files[path].readline().partition(b" ")[2]))

    def __iter__(self) -> Iterator[Any]:
        return (entry.prediction for entry in self.entries())
