"""Transcribes recordings of any length, a window at a time, on any back end. Runs in workers."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.inputs import batches, media
from runner.tasks.generative import SpeechTask


class Window(NamedTuple):
    frame: int  # where it begins
    start: list[int]  # the tokens that steer it
    tokens: list[int]  # the new ones, with any end token


@dataclass
class Transcript:
    windows: list[Window] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # those that count for the text
    frame: int = 0  # up to which it is transcribed
    language: int | None = None  # the token that was detected

    @property
    def steps(self) -> int:
        return sum(len(window.tokens) for window in self.windows)


class Recording(NamedTuple):
    features: np.ndarray
    seconds: float
    decode_s: float
    preprocess_s: float


class Transcriber:
    def __init__(self, harness: Harness, decoding: Decoding, is_whole: bool) -> None:
        """Unless `is_whole`, a recording is one window, held to `decoding`'s length."""
        assert isinstance(harness.task, SpeechTask)
        self.harness, self.task, self.model = harness, harness.task, harness.loaded
        self.decoding, self.is_whole = decoding, is_whole
        self._tokens = harness.checkpoint.whisper_tokens

    def read(self, path: Path) -> Recording:
        start, samples = time.perf_counter(), media.read_audio(path, self.task.rate)
        decoded, features = time.perf_counter(), self.task.preprocess(samples)
        seconds = len(samples) / self.task.rate
        return Recording(features, seconds, decoded - start, time.perf_counter() - decoded)

    def transcribe(self, recordings: Sequence[Recording]) -> list[Transcript]:
        """The timed call."""
        pairs = [(recording, Transcript()) for recording in recordings]
        # A long recording needs timestamps, and so it has fewer steering tokens.
        for is_long in (False, True):
            left = [pair for pair in pairs if self._is_long(pair[0]) == is_long]
            while left:
                self._step(left, is_long)
                left = [(r, t) for r, t in left if self.is_whole and t.frame < r.features.shape[1]]
        return [transcript for _, transcript in pairs]

    def _step(self, pairs: list[tuple[Recording, Transcript]], is_long: bool) -> None:
        encoded = self._encode([(recording, transcript.frame) for recording, transcript in pairs])
        transcripts = [transcript for _, transcript in pairs]
        if self.task.detects_language and not transcripts[0].windows:
            languages = list(self._tokens.languages.values())
            for transcript, row in zip(transcripts, self._languages(encoded), strict=True):
                transcript.language = languages[row.argmax()]
        starts = [self.task.start(transcript.language, is_long) for transcript in transcripts]
        decoding = self.decoding
        if self.is_whole:
            room = self.harness.config.max_target_positions - len(starts[0])
            decoding = dataclasses.replace(decoding, new_tokens=min(room, decoding.new_tokens))
        rows = self.model.transcribe(encoded, starts, decoding)
        for transcript, start, row in zip(transcripts, starts, rows, strict=True):
            transcript.windows.append(Window(transcript.frame, start, row))
            kept, frames = self.task.advance(row)
            transcript.tokens += kept
            transcript.frame += frames

    def force(
        self, recordings: Sequence[Recording], windows: Sequence[Sequence[Window]], detects: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Feeds each recording its windows' tokens. Yields its index, and a table of logits.

        With `detects`, its first table is the one step that chooses the language.
        """
        for number in range(max(map(len, windows))):
            having = [index for index, own in enumerate(windows) if number < len(own)]
            for size in sorted({len(windows[index][number].start) for index in having}):
                group = {
                    i: windows[i][number] for i in having if len(windows[i][number].start) == size
                }
                encoded = self._encode([(recordings[i], own.frame) for i, own in group.items()])
                if detects and not number:
                    yield from zip(group, self._languages(encoded)[:, None], strict=True)
                _, starts, targets = map(list, zip(*group.values(), strict=True))
                tables = self.model.force_transcript(encoded, starts, targets)
                yield from zip(group, map(self._masked, tables), strict=True)

    def _masked(self, logits: np.ndarray) -> np.ndarray:
        """Without the tokens that are never chosen. The rules for timestamps are not applied."""
        if not np.isfinite(logits.max(1)).all():
            raise self.harness.not_finite()
        logits[:, [*self._tokens.suppressed, self._tokens.no_timestamps_id]] = -np.inf
        logits[0, self._tokens.suppressed_first] = -np.inf
        return logits

    def _languages(self, encoded: Any) -> np.ndarray:
        logits = self.model.language_logits(encoded)
        if not np.isfinite(logits).all():
            raise self.harness.not_finite()
        return logits

    def _is_long(self, recording: Recording) -> bool:
        return bool(recording.features.shape[1] > self.task.window_frames)

    def _encode(self, windows: list[tuple[Recording, int]]) -> Any:
        size = self.task.window_frames
        features = np.zeros((len(windows), len(windows[0][0].features), size), np.float32)
        for row, (recording, frame) in zip(features, windows, strict=True):
            own = recording.features[:, frame : frame + size]
            row[:, : own.shape[1]] = own
        return self.model.encode_audio(features)

    def batches(self, paths: Sequence[Path], size: int, stage: str) -> Iterator[list[Recording]]:
        for number, group in enumerate(groups := batches.chunks(paths, size), 1):
            self.harness.channel.progress(f"{stage}, batch {number} of {len(groups)}")
            yield list(map(self.read, group))
