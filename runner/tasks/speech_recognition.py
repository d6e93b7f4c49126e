"""task=automatic-speech-recognition: a recording in, and Whisper's transcript out."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from runner import stats
from runner.errors import UnsupportedError, suggest
from runner.result import Measurement
from runner.schema import Text
from runner.tasks import generated
from runner.tasks.generative import SpeechTask
from runner.tasks.task import Comparison, Match

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint
    from runner.models.files import Files

_FRAMES_PER_TIMESTAMP = 2
_STEERING = re.compile(r"<\|.*\|>")


@dataclass
class SpeechRecognition(SpeechTask):
    """Follows transformers' `generate`, for each recording as if it were alone in its batch."""

    language: Text | None = None

    head = "SpeechSeq2Seq"

    @classmethod
    def match(cls, files: Files) -> Match:
        is_whisper = files.saved_config.get("model_type") == "whisper"
        return Match.SAVED_FOR if is_whisper and files.generates else Match.NO

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        self.tokens, self._language = checkpoint.whisper_tokens, None
        added = self.tokenizer.get_added_vocab()
        self._added_words = {added[word] for word in added if not _STEERING.fullmatch(word)}
        languages = self.tokens.languages
        if asked := self.language or self.tokens.saved_language:
            code = self.tokens.code_of(asked)
            if not languages and code != "en":
                raise UnsupportedError("This model knows only English. Unset task.language.")
            if languages and code not in languages:
                hint = suggest(asked, [*languages, *self.tokens.language_names])
                raise UnsupportedError(f"task.language: this model has no '{asked}'. {hint}")
            self._language = languages.get(code)

    def observe(self) -> dict[str, Any]:
        codes = {token: code for code, token in self.tokens.languages.items()}
        given = codes.get(self._language or -1, "en")
        facts = {"language": "detected" if self.detects_language else given}
        return facts | ({} if self.tokens.mode == "transcribe" else {"mode": self.tokens.mode})

    @property
    def detects_language(self) -> bool:
        return bool(self.tokens.languages) and self._language is None

    def preprocess(self, samples: np.ndarray) -> np.ndarray:
        processor = self.checkpoint.audio_processor
        whole = {"truncation": False, "padding": "longest"}
        options = whole if len(samples) > processor.n_samples else {}
        encoded = processor(samples, sampling_rate=self.rate, return_tensors="np", **options)
        return np.asarray(encoded["input_features"][0], np.float32)

    def start(self, detected: int | None, is_long: bool) -> list[int]:
        tokens, language = self.tokens, self._language or detected
        steering = [language, tokens.mode_id] if language else []
        return [tokens.start_id, *steering, *([] if is_long else [tokens.no_timestamps_id])]

    def advance(self, tokens: list[int]) -> tuple[list[int], int]:
        """Two timestamps in a row end a sentence. One that the window cuts off is heard again."""
        zero = self.tokens.no_timestamps_id + 1
        tokens = tokens[:-1] if tokens[-1:] == [self.tokens.end_id] else tokens
        is_time = [token >= zero for token in tokens]
        ends = [i for i in range(len(tokens) - 1) if is_time[i] and is_time[i + 1]]
        if not ends or is_time[-2:] == [False, True]:
            return tokens, self.window_frames
        frames = (tokens[ends[-1]] - zero) * _FRAMES_PER_TIMESTAMP
        return tokens[: ends[-1] + 1], frames or self.window_frames

    def detokenize(self, rows: list[list[int]]) -> list[str]:
        """Steering tokens and timestamps are no words, whether or not the tokenizer knows them."""
        end, added = self.tokens.end_id, self._added_words
        words = ([token for token in row if token < end or token in added] for row in rows)
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in words]

    def review(self, _: list[Any], outputs: list[str], references: list[list[str]]) -> Measurement:
        review = word_error_rate(outputs, [next(iter(own), "") for own in references])
        if empty := sum(not text.strip() for text in outputs):
            review.warn(f"{empty} of {len(outputs)} transcripts are empty.")
        if 0 < (scored := review.metrics.get("labelled_items", 0)) < len(outputs):
            review.warn(
                f"WER covers the {scored} of {len(outputs)} recordings that have a reference."
            )
        review.metrics["empty_outputs"] = empty
        return review

    def compare(self, pairs: list[dict[str, Any]]) -> Comparison:
        return generated.compare(pairs, "recordings")


def word_error_rate(outputs: list[str], references: list[str]) -> Measurement:
    """All the errors over all the references' words. Recordings with no reference are left out."""
    pairs = zip(map(_normalized, references), map(_normalized, outputs), strict=True)
    if not (known := [(reference, output) for reference, output in pairs if reference]):
        return Measurement()
    try:
        import jiwer
    except ImportError:
        return Measurement(warnings=["There is no WER without jiwer. Install it."])
    counts = (jiwer.process_words(*pair) for pair in known)
    errors = [count.substitutions + count.deletions + count.insertions for count in counts]
    rate = stats.error_rate("wer", errors, [len(words.split()) for words, _ in known])
    return Measurement(metrics={"labelled_items": len(known), **rate})


def _normalized(text: str) -> str:
    """In lower case, with no apostrophes, and with a space for any other punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return " ".join("".join(" " if unicodedata.category(c)[0] == "P" else c for c in text).split())
