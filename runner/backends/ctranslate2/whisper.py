"""Whisper in CTranslate2."""

from typing import Any

import ctranslate2
import numpy as np

from runner.backends.ctranslate2 import search
from runner.backends.ctranslate2.model import CTranslate2Model, to_numpy
from runner.backends.decoding import Decoding


class CTranslate2Whisper(CTranslate2Model):
    def engine_class(self) -> Any:
        return ctranslate2.models.Whisper

    def encode_audio(self, features: np.ndarray) -> Any:
        return self._engine.encode(ctranslate2.StorageView.from_array(features))

    def language_logits(self, encoded: Any) -> np.ndarray:
        names = [self._tokens[token] for token in self.checkpoint.whisper_tokens.languages.values()]
        rows = map(dict, self._engine.detect_language(encoded))
        shares = np.array([[row[name] for name in names] for row in rows], np.float32)
        return np.asarray(np.log(shares.clip(np.finfo(np.float32).tiny)))

    def transcribe(
        self, encoded: Any, starts: list[list[int]], decoding: Decoding
    ) -> list[list[int]]:
        search.check_whisper(decoding)
        tokens, longest = self.checkpoint.whisper_tokens, decoding.new_tokens
        first = tokens.max_first_timestamp
        suppressed = tokens.suppressed + ([tokens.end_id] if decoding.fixed_length else [])
        results = self._engine.generate(
            encoded,
            starts,
            beam_size=decoding.num_beams,
            max_length=_max_length(longest, starts),
            suppress_tokens=suppressed,
            max_initial_timestamp_index=len(self._tokens) if first is None else first,
            return_scores=self._checks_scores,
        )
        self.check_scores(results)
        rows = (result.sequences_ids[0] for result in results)
        return [[*row, tokens.end_id][:longest] for row in rows]  # it leaves out the end token

    def force_transcript(
        self, encoded: Any, starts: list[list[int]], targets: list[list[int]]
    ) -> list[np.ndarray]:
        """Runs the decode loop on a forced prefix, within which it masks the end token's logit."""
        tokens = self.checkpoint.whisper_tokens
        results = self._engine.generate(
            encoded,
            # A last token is fed to no step. Any text in its place keeps that step in the prefix.
            [[*start, *target[:-1], 0] for start, target in zip(starts, targets, strict=True)],
            beam_size=1,
            max_length=_max_length(max(map(len, targets)), starts),
            suppress_tokens=[],
            suppress_blank=False,
            return_logits_vocab=True,
        )
        tables = [
            np.stack([to_numpy(step) for step in result.logits[0][: len(target)]])
            for result, target in zip(results, targets, strict=True)
        ]
        for table in tables:
            table[:, tokens.end_id] = table[:, tokens.previous_id]
        return tables


def copy_end_token(model: Any, tokens: Any) -> None:
    """Gives a token that is never fed or chosen the end token's logit, for `force_transcript`."""
    weight = model.get_output_embeddings().weight.data
    weight[tokens.previous_id] = weight[tokens.end_id]


def configure(config: Any, tokens: Any) -> None:
    """The converter reads these from the model, whose own generation settings are replaced."""
    config.suppress_ids, config.suppress_ids_begin = tokens.suppressed, tokens.suppressed_first
    config.lang_ids = sorted(tokens.languages.values())


def _max_length(new_tokens: int, starts: list[list[int]]) -> int:
    """It generates up to half of this, and less where the start leaves no room."""
    return max(2 * new_tokens, new_tokens + len(starts[0]) - 1)
