"""Where an image or a recording is: at a path, or in a data: URL, in bytes or in memory."""

import base64
import os
import re
import sys
import unicodedata
from pathlib import Path
from typing import Any

from runner.inputs import paths
from runner.inputs.records import Medium

_BASE64_URL = re.compile(r"data:(image|audio|application)/[\w.+;=-]{1,80};base64,")
# Where data sets keep the files that their table names: Common Voice has `clips`.
_SUBFOLDERS = ("", "clips", "images")


def unwrapped(cell: Any) -> Any:
    """Takes it out of the `bytes` and `path` of `datasets`, or out of OpenAI's `url`."""
    if isinstance(cell, dict):
        return cell.get("bytes") or cell.get("path") or cell.get("url")
    return cell


def is_data_url(location: Any) -> bool:
    return isinstance(location, str) and location.startswith("data:")


def is_web_url(location: Any) -> bool:
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def is_pillow_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # whoever holds an image has imported it
    return bool(pillow and isinstance(value, pillow.Image))


def holds_file(cell: Any, medium: Medium | None = None) -> bool:
    """Whether a table's cell names or holds a file of this medium, or of any."""
    if isinstance(cell, list) and cell:
        cell = cell[0]
    if isinstance(cell, dict) and not cell.keys() <= {"bytes", "path"}:
        return False
    location = unwrapped(cell)
    if isinstance(location, bytes) or is_pillow_image(location):
        return True
    if isinstance(location, os.PathLike):
        location = os.fspath(location)
    if isinstance(location, str) and _BASE64_URL.match(location):
        return True
    found = paths.medium_of(location)
    return found is not None and medium in (None, found)


def data_url(data: bytes, content_type: str = "application/octet-stream") -> str:
    return f"data:{content_type};base64,{base64.b64encode(data).decode()}"


def decoded(url: str) -> bytes:
    """The bytes of a data: URL. Raises ValueError."""
    _, marker, data = url.partition(";base64,")
    try:
        if marker:
            return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        pass
    raise ValueError("a data URL holds no valid base64")


def find(name: str, folder: Path) -> Path | None:
    """The file that a table in `folder` names, also with Windows' slashes or macOS' accents."""
    slashed = name.removeprefix("file://").replace("\\", "/")
    spellings = (name, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    for base in (*(folder / subfolder for subfolder in _SUBFOLDERS), Path()):
        for spelling in spellings:
            if paths.is_file(path := base / paths.expanded(spelling)):
                return path.absolute()
    return None
