"""Decodes image and audio files. A file that cannot be decoded is named."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import JobError, UnsupportedError, one_line
from runner.inputs.records import Medium

MAX_AUDIO_S = 2 * 3600
# A processor scales the short side up, which makes a thin strip enormous.
MAX_ASPECT_RATIO = 500
_UNKNOWN_SIZE = 0x7F000000
_BLOCK_FRAMES = 2**20
_FIX = {
    "image": "Replace it, or save it as JPEG or PNG.",
    "audio": "Replace it, or save it as WAV, FLAC, MP3 or Ogg.",
}


def check(path: Path, medium: Medium) -> None:
    """Reads the header alone."""
    with _image(path) if medium == "image" else _audio(path):
        pass


def read_image(path: Path) -> Any:
    with _image(path) as image:
        return upright_rgb(image)


def upright_rgb(image: Any) -> Any:
    """As transformers' pipeline converts it, but 16-bit and float greys are scaled, not clipped."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        ranges = (65535,) if ";16" in image.mode else (1, 255, 65535)
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    return image.convert("RGB")


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Returns the mean of the channels, as float32 at `rate` samples a second."""
    with _audio(path) as file:
        import soxr

        blocks = []
        while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
            blocks.append(block.mean(1))
        samples = np.concatenate(blocks)
        if not np.isfinite(samples).all():
            raise ValueError("it holds NaN or infinity")
        return samples if file.samplerate == rate else soxr.resample(samples, file.samplerate, rate)


@contextlib.contextmanager
def _image(path: Path) -> Iterator[Any]:
    with _named(path, "image") as raw:
        from PIL import Image, UnidentifiedImageError

        try:
            image = Image.open(raw)
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or in a format that Pillow lacks") from None
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
        yield image


@contextlib.contextmanager
def _audio(path: Path) -> Iterator[Any]:
    with _named(path, "audio") as raw:
        import soundfile

        with soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            if not file.frames:
                raise ValueError("it holds no sound")
            # libsndfile reads what is left. A stream's header states no real size, but a huge one.
            sizes = re.search(r"(?m)^ *(?:data|SSND) : (\d+) \(should be (\d+)", file.extra_info)
            if sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE:
                raise ValueError("it is cut short")
            if file.frames > MAX_AUDIO_S * file.samplerate:
                hours = MAX_AUDIO_S / 3600
                raise JobError(f"'{path}' is over the limit of {hours:g} hours. Split it.")
            yield file


@contextlib.contextmanager
def _named(path: Path, medium: Medium) -> Iterator[Any]:
    if not path.is_file():
        raise JobError(f"There is no file '{path}'. Check its path.")
    try:
        with path.open("rb", buffering=0 if medium == "audio" else -1) as raw:
            yield raw
    except ImportError as error:
        raise UnsupportedError(f"Reading this {medium} needs {error.name}. Install it.") from error
    except (JobError, MemoryError):
        raise
    except Exception as error:  # each decoder raises its own kinds
        reason = getattr(error, "error_string", None) or one_line(error, 200)
        raise JobError(f"Cannot read '{path}': {reason.rstrip('.')}. {_FIX[medium]}") from error
