"""Whisper's way through recordings of any length: a window at a time, on any back end."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runner.inputs import media
from runner.models.protocols import Generated, OnStep, SpeechModel
from runner.tasks.generative import Batch

if TYPE_CHECKING:
    from runner.backends.decoding import Decoding
    from runner.backends.loaded import LoadedModel

_FRAMES_PER_TIMESTAMP = 2


class Window(NamedTuple):
    frame: int  # where it begins
    start: list[int]  # the tokens that steer it
    tokens: list[int]  # the new ones, with any end token


@dataclass
class _Transcript:
    features: np.ndarray  # of the whole recording, as bins x frames
    language: int | None  # its token
    windows: list[Window] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # those that count for the text
    frame: int = 0  # up to which it is transcribed

    @property
    def frames(self) -> int:
        return int(self.features.shape[1])


@dataclass
class _Transcribed(Generated):
    windows: list[list[Window]] = field(default_factory=list)  # of each recording


class Recordings(Batch):
    """Follows transformers' `generate`, for each recording as if it were alone in its batch."""

    def __init__(self, model: LoadedModel, paths: list[Path], language: int | None) -> None:
        """`language` is its token. Without one, a model of several languages detects it."""
        super().__init__()
        checkpoint = model.checkpoint
        self._model, self._harness = model.as_a(SpeechModel), model.harness
        self._tokens, self._processor = checkpoint.whisper_tokens, checkpoint.audio_processor
        self._positions: int = checkpoint.config.max_target_positions
        self._window_frames: int = self._processor.nb_max_frames
        self._language, self._detects = language, bool(self._tokens.languages) and not language
        self._audio_s, self.preparing_s = 0.0, {"decode_s": 0.0, "preprocess_s": 0.0}
        self._features = list(map(self._read, paths))

    def _read(self, path: Path) -> np.ndarray:
        """Returns bins x frames: one window of them, or more."""
        processor, rate = self._processor, self._processor.sampling_rate
        started = time.perf_counter()
        samples = media.read_audio(path, rate)
        decoded = time.perf_counter()
        is_long = len(samples) > processor.n_samples
        options = {"truncation": False, "padding": "longest"} if is_long else {}
        encoded = processor(samples, sampling_rate=rate, return_tensors="np", **options)
        self.preparing_s["decode_s"] += decoded - started
        self.preparing_s["preprocess_s"] += time.perf_counter() - decoded
        self._audio_s += len(samples) / rate
        return np.asarray(encoded["input_features"][0], np.float32)

    def generate(self, decoding: Decoding, on_step: OnStep, keep_logits: bool) -> Generated:
        """At a fixed length, a recording is one window."""
        transcripts = [_Transcript(features, self._language) for features in self._features]
        # A long recording needs timestamps, and so it has fewer steering tokens.
        for is_long in (False, True):
            unfinished = [t for t in transcripts if (t.frames > self._window_frames) == is_long]
            while unfinished:
                self._transcribe_window(unfinished, is_long, decoding)
                if decoding.fixed_length:
                    break
                unfinished = [t for t in unfinished if t.frame < t.frames]
        windows = [transcript.windows for transcript in transcripts]
        return _Transcribed([transcript.tokens for transcript in transcripts], windows=windows)

    def _transcribe_window(
        self, transcripts: list[_Transcript], is_long: bool, decoding: Decoding
    ) -> None:
        encoded = self._encode([t.features[:, t.frame :] for t in transcripts])
        if self._detects and not transcripts[0].windows:
            languages = list(self._tokens.languages.values())
            for transcript, logits in zip(transcripts, self._language_logits(encoded), strict=True):
                transcript.language = languages[logits.argmax()]
        starts = [self._tokens.start(transcript.language, is_long) for transcript in transcripts]
        limit = min(decoding.new_tokens, self._positions - len(starts[0]))
        decoding = dataclasses.replace(decoding, new_tokens=limit)
        rows = self._model.transcribe(encoded, starts, decoding)
        for transcript, start, row in zip(transcripts, starts, rows, strict=True):
            transcript.windows.append(Window(transcript.frame, start, row))
            kept, frames = self._advance(row)
            transcript.tokens += kept
            transcript.frame += frames

    def _advance(self, tokens: list[int]) -> tuple[list[int], int]:
        """Returns those of a window's new tokens that count, and the frames to the next window.

        Two timestamps in a row end a sentence. One that the window cuts off is heard again.
        """
        first_timestamp = self._tokens.no_timestamps_id + 1
        if tokens[-1:] == [self._tokens.end_id]:
            tokens = tokens[:-1]
        is_time = [token >= first_timestamp for token in tokens]
        ends = [i for i in range(len(tokens) - 1) if is_time[i] and is_time[i + 1]]
        if not ends or is_time[-2:] == [False, True]:
            return tokens, self._window_frames
        frames = (tokens[ends[-1]] - first_timestamp) * _FRAMES_PER_TIMESTAMP
        return tokens[: ends[-1] + 1], frames or self._window_frames

    def counts(self, generated: Generated) -> dict[str, float]:
        assert isinstance(generated, _Transcribed)
        steps = sum(len(window.tokens) for windows in generated.windows for window in windows)
        return {"audio_s": self._audio_s, "output_tokens": steps}

    def targets(self, generated: Generated, decoding: Decoding) -> list[Any]:
        """A candidate gets the baseline's windows and language."""
        assert isinstance(generated, _Transcribed)
        return [{"windows": windows, "detected": self._detects} for windows in generated.windows]

    def force(
        self, targets: list[Any], generated: Generated | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """A part is one window, or the one step that detects the language."""
        rows = [[Window(*window) for window in target["windows"]] for target in targets]
        for number in range(max(map(len, rows))):
            by_start: dict[int, dict[int, Window]] = {}  # a call's starts have one length
            for index, windows in enumerate(rows):
                if number < len(windows):
                    by_start.setdefault(len(windows[number].start), {})[index] = windows[number]
            for group in by_start.values():
                encoded = self._encode([self._features[i][:, w.frame :] for i, w in group.items()])
                if number == 0 and targets[0]["detected"]:
                    yield from zip(group, self._language_logits(encoded)[:, None], strict=True)
                starts = [window.start for window in group.values()]
                fed = [window.tokens for window in group.values()]
                tables = self._model.force_transcript(encoded, starts, fed)
                yield from zip(group, map(self._masked, tables), strict=True)

    def _masked(self, logits: np.ndarray) -> np.ndarray:
        """Without the tokens that are never chosen. The rules for timestamps are not applied."""
        if not np.isfinite(logits.max(1)).all():
            raise self._harness.not_finite()
        logits[:, [*self._tokens.suppressed, self._tokens.no_timestamps_id]] = -np.inf
        logits[0, self._tokens.suppressed_first] = -np.inf
        return logits

    def _language_logits(self, encoded: Any) -> np.ndarray:
        logits = self._model.language_logits(encoded)
        if not np.isfinite(logits).all():
            raise self._harness.not_finite()
        return logits

    def _encode(self, rests: list[np.ndarray]) -> Any:
        """Runs the encoder on the first window of what is left of each recording."""
        features = np.zeros((len(rests), len(rests[0]), self._window_frames), np.float32)
        for row, rest in zip(features, rests, strict=True):
            window = rest[:, : self._window_frames]
            row[:, : window.shape[1]] = window
        return self._model.encode_audio(features)
