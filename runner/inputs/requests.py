"""The inputs that a program gives to `runner.load`'s function, or to an exported model."""

import numbers
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.inputs import chats, media, paths
from runner.inputs.batches import chunks
from runner.inputs.records import MEDIA, Input, kind_of, noun
from runner.job import Job

_CHUNK_TEXTS, _CHUNK_IMAGES = 8192, 128


def checked(values: Iterable[Any], takes: Sequence[str]) -> list[Any]:
    """Raises TypeError or FileNotFoundError for what a task that `takes` these kinds cannot."""
    medium = next((medium for medium in MEDIA if medium in takes), None)
    check_is_list(values, takes)
    if medium:
        return [_file(index, value, medium) for index, value in enumerate(values)]
    return [_text(index, value, takes) for index, value in enumerate(values)]


def check_is_list(values: Any, takes: Sequence[str]) -> None:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        one = noun(next((medium for medium in MEDIA if medium in takes), "text"))
        if isinstance(values, dict) and "chat" in takes:
            one = "chat"
        raise TypeError(f"Pass a list of {one}s, such as predict([{one}]).")
    if hasattr(values, "columns"):  # iterating a frame gives the names of its columns
        raise TypeError("Pass one column of the frame, or a list of pairs.")


def has_length(job: Job, takes: Sequence[str]) -> bool:
    """Whether a call may set `new_tokens`. A recording is always transcribed whole."""
    return job.workload.mode == "generate" and "audio" not in takes


def checked_length(new_tokens: Any, job: Job, takes: Sequence[str]) -> int | None:
    """Raises TypeError for a `new_tokens` that cannot be applied."""
    if new_tokens is None:
        return None
    if not has_length(job, takes):
        raise TypeError("new_tokens is for text generation. Leave it out.")
    is_whole = isinstance(new_tokens, numbers.Integral) and not isinstance(new_tokens, bool)
    if not is_whole or new_tokens < 1:
        raise TypeError(f"new_tokens must be a whole number from 1 up, not {new_tokens!r:.40}.")
    return int(new_tokens)


def in_chunks(values: list[Any], folder: Path) -> Iterator[list[Input]]:
    """Images become files in `folder`, which the next chunk overwrites."""
    for chunk in chunks(values, _CHUNK_IMAGES if any(map(_is_image, values)) else _CHUNK_TEXTS):
        yield [_saved(v, folder, index) if _is_image(v) else v for index, v in enumerate(chunk)]


def _saved(image: Any, folder: Path, index: int) -> str:
    """The format loses nothing, and costs little."""
    media.upright_rgb(image).save(path := folder / f"image-{index}.ppm")
    return str(path)


def _file(index: int, value: Any, medium: str) -> Any:
    if medium == "image" and _is_image(value):
        return value
    if not isinstance(value, str | os.PathLike):
        taken = "a path or an image of Pillow's" if medium == "image" else "a path"
        raise TypeError(f"Item {index} is {type(value).__name__}. Pass {taken}.")
    if not paths.is_file(path := paths.expanded(os.fspath(value))):
        raise FileNotFoundError(f"Item {index}, '{str(value)[:200]}', is no file.")
    return str(path.absolute())


def _text(index: int, value: Any, takes: Sequence[str]) -> Input:
    is_sequence = isinstance(value, list | tuple)
    if chats.is_chat([value]):
        raise TypeError("Pass a list of chats, such as predict([messages]).")
    if isinstance(value, dict) and "chat" not in takes:
        taken = " or ".join(f"{name}s" for name in takes)
        raise TypeError(f"Item {index} is a dict. Pass the {taken} themselves.")
    if isinstance(value, dict) or (is_sequence and chats.is_chat(list(value))):
        try:
            value = chats.prompt(value)
        except ValueError as error:
            raise TypeError(f"In item {index}, {error}.") from None
    elif is_sequence and [isinstance(text, str) for text in value] == [True, True]:
        value = tuple(value)
    elif "text" not in takes and not isinstance(value, str):
        raise TypeError(f"Item {index} is {type(value).__name__}. Pass a tuple of two texts.")
    elif not isinstance(value, str):
        raise TypeError(f"Item {index} is {type(value).__name__}, and no text. Use '' for none.")
    if (kind := kind_of(value)) not in takes:
        taken = " or ".join(f"{name}s" for name in takes)
        raise TypeError(f"Item {index} is a {kind}, and this model's task takes {taken}.")
    return value


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # whoever holds an image has imported it
    return bool(pillow and isinstance(value, pillow.Image))
