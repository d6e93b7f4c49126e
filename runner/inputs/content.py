"""Reads a message's content into texts and images, and puts a row's images in their places.

An image is `{"type": "image", "path": ...}`. Here its path is still whatever the user gave for it.
"""

import re
from typing import Any

from runner.inputs import locations
from runner.inputs.records import Message, image_parts

_IMAGE_TYPES = ("image", "image_url", "input_image")
_LOCATION_KEYS = ("path", "image", "url", "image_url")
# LLaVA's mark, with the line break that sets it apart from the text.
_IMAGE_MARK = re.compile(r"\n?<image>\n?")


def parsed(content: Any, where: str) -> str | list[dict[str, Any]]:
    """A text, or a list of parts. Raises ValueError."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"{where} is not text")
    return [_part(part, where) for part in content]


def joined(content: str | list[dict[str, Any]]) -> str:
    """Its texts alone."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def place_images(turns: list[Message], images: list[Any]) -> None:
    """Fills the image parts that are empty, as in TRL, or else LLaVA's marks. Raises ValueError.

    With neither, the images go before the first text of the user's.
    """
    if images and not image_parts(turns):
        for turn in turns:
            turn["content"] = _split_at_marks(turn["content"])
    first = next((turn for turn in turns if turn["role"] == "user"), None)
    if images and first and not image_parts(turns):
        first["content"] = [*(_image() for _ in images), *_as_parts(first["content"])]
    parts = image_parts(turns)
    empty = [part for part in parts if part["path"] is None]
    if not empty and [part["path"] for part in parts] == images:  # a row may list them twice
        return
    if len(empty) != len(images):
        raise ValueError(
            f"the messages have empty places for {len(empty)} image(s), and {len(images)} stand "
            "beside them, under images"
        )
    for part, image in zip(empty, images, strict=True):
        part["path"] = image


def _part(part: Any, where: str) -> dict[str, Any]:
    if isinstance(part, str):
        return _text(part)
    if not isinstance(part, dict):
        raise ValueError(f"{where} is not text")
    given = [locations.unwrapped(part[key]) for key in _LOCATION_KEYS if part.get(key) is not None]
    if isinstance(part.get("base64"), str):
        given.append("data:;base64," + part["base64"].rpartition(",")[2])
    given = [location for location in given if not _is_blank(location)]
    if part.get("type") in _IMAGE_TYPES or (given and part.get("type") is None):
        if len(given) > 1:
            raise ValueError(f"{where} has a part that gives several images")
        return _image(*given)
    if part.get("type") == "text" and not isinstance(part.get("text"), str):
        raise ValueError(f"{where} has a text part with no text")
    if given or not isinstance(part.get("text"), str):
        raise ValueError(
            f"{where} has a part of type {part.get('type')!r:.40}, which is not text or an image"
        )
    return _text(part["text"])


def _is_blank(location: Any) -> bool:
    return location is None or (isinstance(location, str) and not location)


def _split_at_marks(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if "<image>" not in joined(content):
        return content
    parts = []
    for number, text in enumerate(_IMAGE_MARK.split(joined(content))):
        if number:
            parts.append(_image())
        parts += _as_parts(text)
    return parts


def _as_parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [_text(content)] if content else []
    return content


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _image(location: Any = None) -> dict[str, Any]:
    return {"type": "image", "path": location}
