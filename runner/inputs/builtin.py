"""The inputs of a job that has no file: texts that are kept here, or files that code makes."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

from runner.inputs import synthetic, values
from runner.inputs.records import File, Kind, Record, file_kind

CALIBRATION_TEXTS, CALIBRATION_PAIRS = "prompts.txt", "calibration_pairs.tsv"
CALIBRATION_PROMPTS = "calibration_prompts.txt"  # of a decoder
# A tune's gate needs hundreds of inputs.
_LARGE_COUNT = 500
_WITH_LARGE_SET = ("prompts.txt", "entities.txt", "questions.json", "ranking.tsv")
_IMAGE_CHATS = 16  # few, since an image is up to a thousand tokens
_IMAGE_PROMPTS = (
    "Describe this image.",
    "Which colours stand out, and where are they?",
    "Write a caption for this picture.",
    "What shapes can you see? List them from the largest to the smallest.",
    "Is this a photograph or a drawing? Explain how you can tell.",
    "Describe the picture to someone who cannot see it.",
    "What is in the middle of the image, and what is around it?",
    "Suggest a title for this artwork, and say why it fits.",
)


def texts_file(name: str, large: bool = False) -> Path:
    """`name` is a file of this folder, or an absolute path."""
    return Path(__file__).parent / (f"tune_{name}" if large and name in _WITH_LARGE_SET else name)


def made_kind(takes: Collection[str]) -> Kind | None:
    """The kind of the inputs that code makes for such a task. None where it takes texts."""
    return "image_chat" if "image_chat" in takes else file_kind(takes)


def made(kind: Kind, limit: int | None, large: bool) -> Iterator[Record]:
    medium = file_kind([kind]) or "image"
    if large:
        files = synthetic.for_tuning(medium, min(limit or _LARGE_COUNT, _LARGE_COUNT))
    else:
        files = synthetic.files(medium, _IMAGE_CHATS if kind == "image_chat" else None)
    for path, prompt in zip(files, itertools.cycle(_IMAGE_PROMPTS)):
        file = File(medium, str(path.absolute()), path.name)
        yield values.asking_about(file, prompt) if kind == "image_chat" else Record((file,))
