"""task=automatic-speech-recognition: a recording in, and Whisper's transcript out."""

from __future__ import annotations

import dataclasses
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.errors import UnsupportedError, suggest
from runner.job import Data
from runner.models.files import Files
from runner.models.protocols import Prompt
from runner.result import Measurement
from runner.schema import Text, path_of
from runner.tasks import scoring
from runner.tasks.ctc import CtcSpeechRecognition
from runner.tasks.generative import Batch, GenerativeTask, Question
from runner.tasks.task import Match, Task
from runner.tasks.windows import Recordings

if TYPE_CHECKING:
    from runner.backends.decoding import Decoding
    from runner.backends.loaded import LoadedModel
    from runner.models.checkpoint import Checkpoint

_STEERING = re.compile(r"<\|.*\|>")
_SAMPLING_KEYS = ("do_sample", "top_k", "top_p", "temperature")
# Every back end takes these from `checkpoint.whisper_tokens`.
_SUPPRESSING = ("suppress_tokens", "begin_suppress_tokens")
# Entries of the generation config that Whisper's own `generate` reads, and no back end applies.
_WHISPER_ONLY = (
    *("return_timestamps", "condition_on_prev_tokens", "no_speech_threshold"),
    *("logprob_threshold", "compression_ratio_threshold"),
)


@dataclass
class SpeechRecognition(GenerativeTask):
    language: Text | None = None

    head = "SpeechSeq2Seq"
    takes = ("audio",)
    columns = ("audio_s_per_s", "items_per_s", "output_tokens_per_s", "latency_p50_ms", "load_s")
    answers_whole = True
    has_perplexity = False

    @classmethod
    def match(cls, files: Files) -> Match:
        is_whisper = files.saved_config.get("model_type") == "whisper"
        return Match.SAVED_FOR if is_whisper and files.generates else Match.NO

    def for_checkpoint(self, files: Files) -> Task:
        if CtcSpeechRecognition.match(files):
            return CtcSpeechRecognition(path_of(CtcSpeechRecognition), self.name)
        return self

    def fixed_tokens(self, checkpoint: Checkpoint) -> int:
        return int(checkpoint.config.max_source_positions)

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        if any(getattr(workload, key, None) for key in _SAMPLING_KEYS):
            raise UnsupportedError(
                "Speech is not sampled. Unset workload.do_sample, top_k, top_p and temperature."
            )
        self.tokens, self.processor = checkpoint.whisper_tokens, checkpoint.audio_processor
        added = self.tokenizer.get_added_vocab()
        self._added_words = {added[word] for word in added if not _STEERING.fullmatch(word)}
        self._code = self._language_code()

    def _language_code(self) -> str | None:
        """Such as `de`. None where the model detects each recording's language."""
        languages, asked = self.tokens.languages, self.language or self.tokens.saved_language
        if not asked:
            return None if languages else "en"
        code: str = self.tokens.code_of(asked)
        if not languages and code != "en":
            raise UnsupportedError("This model knows only English. Unset task.language.")
        if languages and code not in languages:
            hint = suggest(asked, [*languages, *self.tokens.language_names])
            raise UnsupportedError(f"task.language: this model has no '{asked}'. {hint}")
        return code

    def observe(self) -> dict[str, Any]:
        facts = {"language": self._code or "detected"}
        if self.tokens.mode != "transcribe":
            facts["mode"] = self.tokens.mode
        return facts

    def tokenize(self, texts: list[Any], new_tokens: int | None = None) -> list[list[int]]:
        """A recording has no tokens. Its batch reads the file."""
        return [[] for _ in texts]

    def synthetic(self, count: int, length: int, seed: int) -> list[Question]:
        from runner.inputs.reader import Reader  # an export holds no built-in inputs

        if length != (window := self.fixed_tokens(self.checkpoint)):
            raise UnsupportedError(f"A window of speech has {window:,} tokens. Unset input_tokens.")
        sounds = itertools.islice(itertools.cycle(Reader(Data(), takes=self.takes)), count)
        return [Question(record, Prompt([], record.input)) for record in sounds]

    def batch(self, model: LoadedModel, prompts: list[Prompt]) -> Batch:
        paths = [Path(prompt.source) for prompt in prompts]
        return Recordings(model, paths, self.tokens.languages.get(self._code))

    def adapt(self, decoding: Decoding) -> Decoding:
        saved = self.checkpoint.generation_config
        settings = {k: v for k, v in decoding.settings.items() if k not in _SUPPRESSING}
        settings |= {key: saved[key] for key in _WHISPER_ONLY if saved.get(key)}
        return dataclasses.replace(decoding, settings=settings)

    def default_limit(self, prompt_tokens: int, measured_tokens: int) -> int:
        """For each window. Whisper's `max_length` does not count the steering tokens."""
        saved, config = self.checkpoint.generation_config, self.checkpoint.config
        limit = saved.get("max_new_tokens") or saved.get("max_length")
        return int(limit or config.max_target_positions)

    def check_fit(self, prompts: list[Prompt], new_tokens: int) -> None:
        any_language = next(iter(self.tokens.languages.values()), None)
        start = self.tokens.start(any_language, is_long=False)
        room = self.checkpoint.config.max_target_positions - len(start)
        if new_tokens > room:
            raise UnsupportedError(f"A window holds {room} new tokens. Lower workload.new_tokens.")

    def detokenize(self, rows: list[list[int]]) -> list[str]:
        """Steering tokens and timestamps are no words, whether or not the tokenizer knows them."""
        end, added = self.tokens.end_id, self._added_words
        words = [[token for token in row if token < end or token in added] for row in rows]
        return super().detokenize(words)

    def review(self, _: list[Any], outputs: list[str], references: list[list[str]]) -> Measurement:
        return scoring.review_transcripts(outputs, references)
