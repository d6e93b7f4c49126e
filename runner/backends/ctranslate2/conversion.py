"""What a job, or an export that has no torch, needs to know of CTranslate2's conversion."""

from pathlib import Path

from runner.backends.ctranslate2 import whisper
from runner.backends.ctranslate2.model import CTranslate2Model
from runner.backends.harness import Harness
from runner.models import check_inputs

_OWN_SOURCES = ("architectures.py", "converter.py", "corrections.py", "whisper.py")
SOURCES = [*map(Path(__file__).with_name, _OWN_SOURCES), *check_inputs.GENERATOR_SOURCES]


def model_class(harness: Harness) -> type[CTranslate2Model]:
    return whisper.CTranslate2Whisper if whisper.is_whisper(harness.config) else CTranslate2Model


def convert(source: Harness, folder: Path) -> None:
    from runner.backends.ctranslate2 import converter  # imports torch

    converter.convert(source, folder)
