"""task=automatic-speech-recognition with a CTC head, such as wav2vec2's: one forward pass."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner import stats
from runner.errors import JobError
from runner.inputs import media
from runner.inputs.records import Record
from runner.result import Measurement
from runner.tasks import scoring
from runner.tasks.file_tasks import FileRow, FileTask
from runner.tasks.forward import Arrays
from runner.tasks.task import Comparison, Side

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_TOKENS_PER_S = 50  # wav2vec2's frames
# A recording takes one pass, whose memory grows with it. Too short a one gives no frame.
_SHORTEST_S, _LONGEST_S = 0.025, 600
_COUNTS = "words that both sides have, in order, among those of the longer transcript"


class CtcSpeechRecognition(FileTask):
    """Recordings are never padded: wav2vec2's first norm would take the padding for silence."""

    head = "CTC"
    takes = ("audio",)
    uses_references = True
    columns = ("audio_s_per_s", "items_per_s", "latency_p50_ms", "load_s")

    def needs_weight(self, name: str, head: str) -> bool:
        return not name.endswith("masked_spec_embed")  # which only training reads

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        self.processor = checkpoint.audio_processor
        self._rate: int = self.processor.sampling_rate

    def read(self, path: Path) -> np.ndarray:
        seconds = media.audio_seconds(path)
        if seconds > _LONGEST_S:
            raise JobError(f"'{path}' is over a CTC model's limit of {_LONGEST_S} s. Split it.")
        if seconds < _SHORTEST_S:
            raise JobError(f"'{path}' is under {_SHORTEST_S} s, too short to hear. Remove it.")
        return media.read_audio(path, self._rate)

    def make_up(self, seed: int, tokens: int) -> np.ndarray:
        from runner.inputs import synthetic

        samples = (tokens + 1) * self._rate // _TOKENS_PER_S - 1
        sound = synthetic.sound(synthetic.SOUNDS + seed, math.ceil(tokens / _TOKENS_PER_S))
        return np.resize(sound, samples).astype(np.float32)

    def row_of(self, decoded: np.ndarray) -> FileRow:
        return FileRow(None, max(1, len(decoded) * _TOKENS_PER_S // self._rate), decoded.shape)

    def arrays_of(self, decoded: np.ndarray) -> Arrays:
        encoded = self.processor(
            decoded, sampling_rate=self._rate, return_tensors="np", return_attention_mask=True
        )
        if "input_values" in encoded:  # the samples themselves, so the mask is all ones
            del encoded["attention_mask"]
        return {name: batch[0] for name, batch in encoded.items()}

    def work_in(self, rows: list[FileRow]) -> dict[str, float]:
        return {"audio_s": sum(row.shape[0] for row in rows) / self._rate}

    def decode(self, text: Path, output: np.ndarray) -> dict[str, Any]:
        """Keeps each frame's top logit, by which a gate tells rounding from a change."""
        # The tokenizer drops the blanks itself. Without them, it would merge a double letter.
        transcript = self.tokenizer.decode(output.argmax(1), skip_special_tokens=False)
        return {"text": transcript, "top_logits": output.max(1)}

    def answer(self, prediction: dict[str, Any]) -> str:
        return str(prediction["text"])

    def describe(self, prediction: dict[str, Any]) -> str:
        return self.answer(prediction)

    def labels_of(self, records: Iterable[Record]) -> list[list[str]]:
        return [record.answers for record in records]

    def quality(self, labels: list[list[str]], predictions: Iterable[Any]) -> Measurement:
        return scoring.review_transcripts(list(map(self.answer, predictions)), labels)

    def compare(self, baseline: Side, candidate: Side) -> Comparison:
        comparison, changed, hits, sizes = Comparison(counts=_COUNTS), [], [], []
        for old, new in zip(baseline.predictions, candidate.predictions, strict=True):
            old_words, new_words = old["text"].split(), new["text"].split()
            changed.append(old_words != new_words)
            if old_words or new_words:
                hits.append(_shared_words(old_words, new_words))
                sizes.append(max(len(old_words), len(new_words)))
        comparison.changed = changed
        if not sizes:
            comparison.is_vacuous = True
            comparison.warn("Neither side hears a word. Set data.path to recordings of speech.")
            return comparison
        comparison.metrics = {
            **stats.share_of_groups("top1_agreement", hits, sizes),
            **stats.rate("exact_match_rate", len(sizes) - sum(changed), len(sizes)),
        }
        return comparison


def _shared_words(first: list[str], second: list[str]) -> int:
    # With autojunk, common words would not count in a long transcript.
    matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
    return sum(block.size for block in matcher.get_matching_blocks())
