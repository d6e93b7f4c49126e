"""Turns what a program gives to `runner.load`'s function, or to an export, into inputs."""

import functools
import json
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.inputs import chats, locations, media, paths
from runner.inputs.records import Input, Medium, file_kind, kind_of, noun
from runner.schema import Count, Positive, Text

_CHUNK_INPUTS, _CHUNK_IMAGES = 8192, 128
_LIMITS_OF = {
    "image_chat": ("max_characters", "max_pixels", "max_images", "media_folder"),
    "image": ("max_pixels", "media_folder"),
    "audio": ("max_seconds", "media_folder"),
}


@dataclass(frozen=True)
class Limits:
    """What an export lets in, for each input. The fields are keys of its `model_config`."""

    max_characters: Count = 1_000_000
    max_pixels: Count = 52_000_000  # a phone's 50 megapixels pass
    max_images: Count = 16  # of a chat. A processor makes megabytes of even the smallest
    max_seconds: Positive = 1800
    media_folder: Text | None = None  # the only one whose files are opened

    @staticmethod
    def keys(takes: Collection[str]) -> tuple[str, ...]:
        """The fields that bear on a task that takes these kinds."""
        return next((_LIMITS_OF[kind] for kind in _LIMITS_OF if kind in takes), ("max_characters",))


def to_inputs(
    values: Any,
    takes: Collection[str],
    scratch: Path,
    limits: Limits | None = None,
    is_served: bool = False,
) -> Iterator[list[Input]]:
    """Checks all values, and then yields them in chunks of plain JSON, with a path for each file.

    Raises TypeError, FileNotFoundError or JobError, and decodes no file. What comes as bytes is
    saved in `scratch`; so is an image of Pillow's, but only while its chunk is the latest.
    """
    _check_is_list(values, takes)
    values, scratch = list(values), scratch.absolute()
    items = [_Item(index, scratch, limits, is_served) for index in range(len(values))]
    inputs = [item.input(value, takes) for item, value in zip(items, values, strict=True)]
    chunk: list[Input] = []
    images: dict[Path, Any] = {}
    for item, value in zip(items, inputs, strict=True):
        chunk.append(value)
        images |= item.unsaved
        if len(chunk) == _CHUNK_INPUTS or len(images) >= _CHUNK_IMAGES or item is items[-1]:
            for path, image in images.items():
                media.upright_rgb(image).save(path)
            yield chunk
            for path in images:
                path.unlink()
            chunk, images = [], {}


def _check_is_list(values: Any, takes: Collection[str]) -> None:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        one = noun(file_kind(takes) or "text")
        if isinstance(values, dict) and "chat" in takes:
            one = "chat"
        raise TypeError(f"Pass a list of {one}s, such as predict([{one}]).")
    if hasattr(values, "columns"):  # iterating a frame gives the names of its columns
        raise TypeError("Pass one column of the frame, or a list of pairs.")


class _Item:
    """One of a call's values."""

    def __init__(self, index: int, scratch: Path, limits: Limits | None, is_served: bool) -> None:
        self.index, self.scratch, self.limits, self.is_served = index, scratch, limits, is_served
        self.unsaved: dict[Path, Any] = {}  # images of Pillow's, by the path that they will have
        self.sizes: dict[str, float] = {}

    def input(self, value: Any, takes: Collection[str]) -> Input:
        if medium := file_kind(takes):
            return self._file(medium, value)
        value = self._texts(value, takes)
        if (kind := kind_of(value)) not in takes:
            taken = _listed(takes)
            raise TypeError(f"Item {self.index} is a {kind}, and this model's task takes {taken}.")
        if isinstance(value, str | tuple):
            self._count("characters", len("".join(value)))
        else:
            self._count("characters", len(json.dumps(value, ensure_ascii=False)))
        return _encodable(value)

    def _texts(self, value: Any, takes: Collection[str]) -> Input:
        item, is_sequence = f"Item {self.index}", isinstance(value, list | tuple)
        if chats.is_chat([value]):
            raise TypeError("Pass a list of chats, such as predict([messages]).")
        if isinstance(value, dict) and "chat" not in takes:
            raise TypeError(f"{item} is a dict. Pass the {_listed(takes)} themselves.")
        if isinstance(value, dict) or (is_sequence and chats.is_chat(list(value))):
            try:
                if "image_chat" in takes:
                    return chats.prompt(value, functools.partial(self._file, "image"))
                return chats.prompt(value)
            except ValueError as error:
                raise TypeError(f"In item {self.index}, {error}.") from None
        if is_sequence and len(value) == 2 and all(isinstance(text, str) for text in value):
            return (value[0], value[1])
        if isinstance(value, str):
            return value
        if "image_chat" in takes:
            raise TypeError(f"{item} is {type(value).__name__}. Pass a list of messages.")
        if "text" not in takes:
            raise TypeError(f"{item} is {type(value).__name__}. Pass a tuple of two texts.")
        raise TypeError(f"{item} is {type(value).__name__}, and no text. Use '' for none.")

    def _file(self, medium: Medium, value: Any) -> str:
        """The absolute path of an image or a recording, whose size counts by its header."""
        value = locations.unwrapped(value)
        self._count("images", 1)
        sent = self.scratch / f"item {self.index}"
        if self.sizes["images"] > 1:
            sent = sent.with_name(f"{sent.name}, image {self.sizes['images']:.0f}")
        if medium == "image" and locations.is_pillow_image(value):
            self._count("pixels", value.width * value.height)
            self.unsaved[path := sent.with_suffix(".ppm")] = value  # lossless, and quick
            return str(path)
        if isinstance(value, bytes) or locations.is_data_url(value):
            (path := sent).write_bytes(self._bytes(value))
        else:
            path = self._path(medium, value)
        if self.limits and medium == "audio":
            self._count("seconds", media.audio_seconds(path))
        elif medium == "image" and (self.limits or path == sent):
            formats = media.SAFE_FORMATS if path == sent else None
            self._count("pixels", media.image_pixels(path, formats))
        return str(path)

    def _bytes(self, value: bytes | str) -> bytes:
        try:
            return value if isinstance(value, bytes) else locations.decoded(value)
        except ValueError as error:
            raise TypeError(f"In item {self.index}, {error}.") from None

    def _path(self, medium: Medium, value: Any) -> Path:
        if not isinstance(value, str | os.PathLike):
            taken = "a path or an image of Pillow's" if medium == "image" else "a path"
            raise TypeError(f"Item {self.index} is {type(value).__name__}. Pass {taken}.")
        name, folder = os.fspath(value), self.limits.media_folder if self.limits else None
        if folder or self.is_served:
            if folder and (path := _inside(folder, name)):
                return path
            # Every refusal reads the same, so that it tells a client nothing of any file.
            where = "no file in its media_folder" if folder else "no data URL"
            raise TypeError(
                f"Item {self.index} is {where}, and this model opens no other file. Send the file "
                "as data:<type>;base64,<its bytes>."
            )
        if locations.is_web_url(name):
            raise TypeError(f"Item {self.index} names a URL, and none is fetched. Pass its bytes.")
        if not paths.is_file(path := paths.expanded(name)):
            raise FileNotFoundError(f"Item {self.index}, '{name[:200]}', is no file.")
        return path.absolute()

    def _count(self, unit: str, size: float) -> None:
        """Adds to the item's size, which a chat's images share."""
        total = self.sizes[unit] = self.sizes.get(unit, 0) + size
        if self.limits and total > (limit := getattr(self.limits, f"max_{unit}")):
            raise TypeError(
                f"Item {self.index} has {total:,.0f} {unit}, and this model's max_{unit} is "
                f"{limit:,.0f}. Send a smaller one."
            )


def _inside(folder: str, name: str) -> Path | None:
    # By its words first, or a path that leaves the folder and comes back would tell where that is.
    if ".." in Path(name).parts or not name.isprintable():
        return None
    root = os.path.realpath(paths.expanded(folder))
    path = Path(os.path.realpath(Path(root, name)))
    return path if path.is_relative_to(root) and paths.is_file(path) else None


def _encodable(value: Any) -> Any:
    """Tokenizers refuse a lone surrogate. An image's path may need its own."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, list | tuple):
        return type(value)(map(_encodable, value))
    if isinstance(value, dict) and value.keys() != {"type", "path"}:
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return value


def _listed(takes: Collection[str]) -> str:
    return " or ".join(f"{noun(kind)}s" for kind in takes)
