"""What an export lets in: which files it opens, and how large an input may be.

It is copied into each export.
"""

import base64
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.export import frames
from runner.inputs import media, paths, requests
from runner.inputs.records import MEDIA
from runner.job import Job
from runner.schema import Count, Positive, Text

# Pillow's other decoders are seldom hardened, and that of EPS runs a program.
_SENT_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")


@dataclasses.dataclass(frozen=True)
class Intake:
    """Its fields are keys of `model_config`. Its methods raise TypeError or JobError."""

    max_characters: Count = 1_000_000
    max_new_tokens: Count = 4096
    max_pixels: Count = 52_000_000  # a phone's 50 megapixels pass
    max_prompt_tokens: Count = 4096  # where the model states no limit
    max_seconds: Positive = 1800
    media_folder: Text | None = None

    @classmethod
    def defaults(cls, job: Job, takes: Sequence[str]) -> dict[str, Any]:
        """The keys that bear on this model."""
        keys = ["max_characters"]
        if "image" in takes:
            keys = ["max_pixels", "media_folder"]
        elif "audio" in takes:
            keys = ["max_seconds", "media_folder"]
        elif requests.has_length(job, takes):
            keys += ["max_new_tokens", "max_prompt_tokens"]
        return {key: getattr(cls, key) for key in keys}

    def inputs(self, given: Any, takes: Sequence[str], scratch: Path) -> list[Any]:
        """Files that come as bytes are saved in `scratch`. No file is decoded."""
        values = frames.listed(given, takes)
        requests.check_is_list(values, takes)
        medium = next((medium for medium in MEDIA if medium in takes), None)
        if medium:
            values = [self._file(i, value, scratch) for i, value in enumerate(values)]
        values = requests.checked(values, takes)
        for index, value in enumerate(values):
            if medium == "image":
                self._check_image(index, value, scratch)
            elif medium == "audio":
                self._check(index, media.audio_seconds(Path(value)), "seconds")
            else:
                self._check(index, _characters(value), "characters")
        return values

    def check_length(self, new_tokens: int | None) -> None:
        if new_tokens and new_tokens > self.max_new_tokens:
            raise TypeError(
                f"new_tokens is over this model's max_new_tokens of {self.max_new_tokens:,}. "
                "Lower it."
            )

    def _file(self, index: int, value: Any, scratch: Path) -> Any:
        if isinstance(value, str) and value.startswith("data:"):
            value = _decoded(index, value)
        if isinstance(value, bytes):
            (path := scratch / f"item {index}").write_bytes(value)
            return path
        if isinstance(value, str | os.PathLike) and (self.media_folder or is_served()):
            return self._in_media_folder(index, os.fspath(value))
        return value

    def _in_media_folder(self, index: int, name: str) -> Path:
        """Every refusal reads the same, so that it tells a client nothing of any file."""
        if self.media_folder:
            folder = os.path.realpath(paths.expanded(self.media_folder))
            # By its words first, or a path that leaves the folder and comes back would tell
            # where the folder is.
            if ".." not in Path(name).parts and name.isprintable():
                path = Path(os.path.realpath(Path(folder, name)))
                if path.is_relative_to(folder) and paths.is_file(path):
                    return path
        where = "no file in its media_folder" if self.media_folder else "no data URL"
        raise TypeError(
            f"Item {index} is {where}, and this model opens no other file. Send the file as "
            "data:<type>;base64,<its bytes>."
        )

    def _check_image(self, index: int, value: Any, scratch: Path) -> None:
        if not isinstance(value, str):
            self._check(index, value.width * value.height, "pixels")
            return
        formats = _SENT_FORMATS if Path(value).parent == scratch else None
        self._check(index, media.image_pixels(Path(value), formats), "pixels")

    def _check(self, index: int, size: float, unit: str) -> None:
        if size > (limit := getattr(self, f"max_{unit}")):
            raise TypeError(
                f"Item {index} has {size:,.0f} {unit}, and this model's max_{unit} is "
                f"{limit:,.0f}. Send a smaller one."
            )


def is_served() -> bool:
    """Whether this process is MLflow's server, which says so only after loading, or MLServer."""
    is_mlflows = os.environ.get("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "").lower() in ("true", "1")
    return is_mlflows or "mlserver" in sys.modules


def _decoded(index: int, url: str) -> bytes:
    _, marker, data = url.partition(";base64,")
    try:
        if marker:
            return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        pass
    raise TypeError(f"The data URL of item {index} holds no valid base64.")


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, tuple):
        return sum(map(len, value))
    return len(json.dumps(value, ensure_ascii=False))
