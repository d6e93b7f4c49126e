"""For each kind of input: built-in examples as a caller would pass them, and what reads them."""

import io
import wave
from collections.abc import Sequence
from typing import Any, NamedTuple

from runner.inputs import locations, synthetic
from runner.inputs.builtin import CALIBRATION_PAIRS
from runner.inputs.reader import Reader
from runner.inputs.records import Kind
from runner.job import Data


class Form(NamedTuple):
    description: str  # for a model card
    is_string: bool = False  # whether JSON holds it as one string
    packages: tuple[str, ...] = ()
    # Whether transformers prepares it for a decoder with torch, and with NumPy where there is none.
    varies_with_torch: bool = False


FORMS: dict[Kind, Form] = {
    "text": Form("a text", is_string=True),
    "pair": Form("a pair of texts"),
    "chat": Form(
        "a chat (a list of messages, or a dict of `messages` and `tools`)", packages=("jinja2",)
    ),
    "image_chat": Form(
        'a chat whose messages have parts, such as `{"type": "image", "url": "data:..."}`',
        packages=("jinja2", "pillow"),
    ),
    "image": Form(
        "an image (a path, bytes, a data URL or an image of Pillow's)",
        is_string=True,
        packages=("pillow",),
    ),
    "audio": Form(
        "a recording (a path, bytes or a data URL)",
        is_string=True,
        packages=("soundfile", "soxr"),
        varies_with_torch=True,
    ),
}

_GREETING, _ODD_TEXT = "Hello there.", "Zoë's CAFÉ, 東京 ☃"
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}
_FILE_COUNTS: dict[Kind, int] = {"image": 6, "audio": 2, "image_chat": 2}  # these cost the most
_LONG_CHARACTERS = 12_000


def cheapest(takes: Sequence[Kind]) -> Any:
    """One input for a task that takes these kinds."""
    if "text" in takes:
        return _GREETING
    if "pair" in takes:
        return (_GREETING, _GREETING)
    return usual(takes[0], "prompts.txt", 1)[0]


def usual(kind: Kind, texts_file: str, count: int) -> list[Any]:
    """`count` texts or pairs from a built-in file, or a few inputs of any other kind."""
    if kind == "text":
        return [*_read(kind, texts_file, count), _ODD_TEXT]
    if kind == "pair":
        return [list(pair) for pair in _read(kind, texts_file or CALIBRATION_PAIRS, count)]
    if kind == "chat":
        chat = [{"role": "user", "content": _read("text", texts_file, 1)[0]}]
        return [chat, {"messages": chat, "tools": [_TOOL]}]
    inputs = _read(kind, "", _FILE_COUNTS[kind])
    return inputs if kind == "image_chat" else [str(path) for path in inputs]


def overlong(kind: Kind) -> list[Any]:
    """Inputs that pass an encoder's limit on tokens, if this kind has any."""
    if kind not in ("text", "pair"):
        return []
    text = " ".join(_read("text", "comments.csv", 500))[:_LONG_CHARACTERS]
    return [text] if kind == "text" else [[_GREETING, text]]


def without_files(kind: Kind, inputs: list[Any]) -> list[Any]:
    """Small inputs that JSON can hold whole: the first of `inputs`, or data URLs in their place."""
    if kind == "image":
        return [_image_url(number) for number in range(8)]
    if kind == "audio":
        return [_sound_url(str(path)) for path in synthetic.files("audio")[:4]]
    if kind == "image_chat":
        parts = [{"type": "image", "url": _image_url(0)}, {"type": "text", "text": "What is this?"}]
        return [[{"role": "user", "content": parts}]]
    return inputs[:8]


def _read(kind: Kind, texts_file: str, count: int) -> list[Any]:
    return [record.input for record in Reader(Data(limit=count), texts_file, (kind,))]


def _image_url(number: int) -> str:
    data = io.BytesIO()
    synthetic.image(number).resize((32, 32)).save(data, "PNG")
    return locations.data_url(data.getvalue(), "image/png")


def _sound_url(path: str) -> str:
    """Half a second, of which Whisper is far surer than of a long sound with no words."""
    data = io.BytesIO()
    with wave.open(path) as source, wave.open(data, "wb") as part:
        part.setparams(source.getparams())
        part.writeframes(source.readframes(source.getframerate() // 2))
    return locations.data_url(data.getvalue(), "audio/wav")
