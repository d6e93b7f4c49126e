"""Decodes image and audio files. A file that cannot be decoded is named."""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from runner.errors import JobError, one_line
from runner.inputs import locations
from runner.inputs.records import Medium

MAX_AUDIO_S = 2 * 3600
# A processor scales the short side up, which makes a thin strip enormous.
MAX_ASPECT_RATIO = 500
# For bytes from elsewhere. Pillow's other decoders are seldom hardened, and EPS runs a program.
SAFE_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_UNKNOWN_SIZE = 0x7F000000
_BLOCK_SAMPLES = 2**20
_FIX = {
    "image": "Replace it, or save it as JPEG or PNG.",
    "audio": "Replace it, or save it as WAV, FLAC, MP3 or Ogg.",
}


def check(path: Path, medium: Medium, name: str | None = None) -> None:
    """Reads the header alone. A message has `name` in place of the path."""
    with _image(path, name=name) if medium == "image" else _audio(path, name):
        pass


def image_pixels(path: Path, formats: Sequence[str] | None = None) -> int:
    """By the header. With `formats`, no other decoder of Pillow's looks at the file."""
    with _image(path, formats) as image:
        return int(image.width * image.height)


def audio_seconds(path: Path) -> float:
    """By the header. No more than that is ever read."""
    with _audio(path) as file:
        return float(file.frames / file.samplerate)


def read_image(path: Path) -> Any:
    with _image(path) as image:
        return upright_rgb(image)


def open_part(part: dict[str, str]) -> Any:
    """The image of a chat's part."""
    return read_image(Path(part["path"]))


def data_url(part: dict[str, str]) -> str:
    """For a server, which then sees the same pixels as a model here."""
    image = open_part(part)
    image.info.clear()  # a colour profile would apply on that side alone
    image.save(data := io.BytesIO(), "PNG", compress_level=1)
    return locations.data_url(data.getvalue(), "image/png")


def upright_rgb(image: Any) -> Any:
    """As transformers' pipeline converts it, but with nothing lost that a viewer would show.

    16-bit and float greys are scaled and not clipped, and what is transparent is put on white.
    """
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        ranges = (65535,) if ";16" in image.mode else (1, 255, 65535)
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        # Premultiplied greys convert to nothing but their plain form.
        drawing = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), drawing)
    return image.convert("RGB")


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Returns the mean of the channels, as float32 at `rate` samples a second."""
    import soxr

    with _audio(path) as file:
        # Resampled as it is read, so that memory grows with the seconds, and not with the rate.
        stream, blocks = soxr.ResampleStream(file.samplerate, rate, 1), []
        frames = max(1, _BLOCK_SAMPLES // file.channels)
        while len(block := file.read(frames, "float32", always_2d=True)):
            if not np.isfinite(samples := block.mean(1)).all():
                raise ValueError("it holds NaN or infinity")
            blocks.append(samples if file.samplerate == rate else stream.resample_chunk(samples))
        if not blocks:
            raise ValueError("it holds no sound")
        blocks.append(stream.resample_chunk(np.zeros(0, np.float32), last=True))
        return np.concatenate(blocks)


@contextlib.contextmanager
def _image(
    path: Path, formats: Sequence[str] | None = None, name: str | None = None
) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    if formats:
        Image.init()
        formats = [name for name in formats if name in Image.OPEN]
    with _opened(path, "image", name) as file:
        try:
            image = Image.open(file, formats=formats)
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or in a format that is not read here") from None
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
        yield image


@contextlib.contextmanager
def _audio(path: Path, name: str | None = None) -> Iterator[Any]:
    import soundfile

    with (
        _opened(path, "audio", name) as raw,
        soundfile.SoundFile(raw.fileno(), closefd=False) as file,
    ):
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
def _opened(path: Path, medium: Medium, name: str | None) -> Iterator[IO[bytes]]:
    """Turns whatever the block raises into a JobError that names the file."""
    if not path.is_file():
        raise JobError(f"There is no file '{path}'. Check its path.")
    name = name or f"'{path}'"
    try:
        with path.open("rb") as file:
            yield file
    except (JobError, MemoryError):
        raise
    except Exception as error:  # each decoder raises its own kinds
        reason = getattr(error, "error_string", None) or one_line(error, 200)
        raise JobError(f"Cannot read {name}: {reason.rstrip('.')}. {_FIX[medium]}") from error
