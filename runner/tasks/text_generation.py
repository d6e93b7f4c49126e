"""task=text-generation: a prompt in, the new text out. Encoder-decoders too."""

from __future__ import annotations

import difflib
from typing import TYPE_CHECKING, Any

from runner import stats
from runner.inputs.tokens import MAX_CHARS_PER_TOKEN
from runner.tasks.base import Comparison, GenerativeTask, Match

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint
    from runner.models.files import Files

_USUAL_MAX_LENGTH = 2048
_AUDIO_KEYS = {"num_mel_bins", "input_feat_per_channel"}


class TextGeneration(GenerativeTask):
    @classmethod
    def match(cls, files: Files) -> Match:
        # A speech model generates too, but not from text.
        if not files.generates or files.saved_config.keys() & _AUDIO_KEYS:
            return Match.NO
        return Match.ON_REQUEST if files.has_modules else Match.SAVED_FOR

    def head_for(self, checkpoint: Checkpoint) -> str:
        return "Seq2SeqLM" if checkpoint.config.is_encoder_decoder else "CausalLM"

    def tokenize(self, texts: list[str], new_tokens: int | None = None) -> list[list[int]]:
        """An overlong prompt keeps its end where the model continues it, and else its start."""
        if new_tokens is None:
            return list(self.tokenizer(texts)["input_ids"])
        is_causal = self.checkpoint.is_causal
        limit = self.checkpoint.positions or self.stated_max_length or _USUAL_MAX_LENGTH
        limit = max(1, limit - new_tokens) if is_causal else limit
        characters = limit * MAX_CHARS_PER_TOKEN
        texts = [text[-characters:] if is_causal else text[:characters] for text in texts]
        self.tokenizer.truncation_side = "left" if is_causal else "right"
        return list(self.tokenizer(texts, truncation=True, max_length=limit)["input_ids"])

    def detokenize(self, rows: list[list[int]]) -> list[str]:
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    def compare(self, pairs: list[dict[str, Any]]) -> Comparison:
        pairs = [p | {"similarity": similarity(p["baseline"], p["candidate"])} for p in pairs]
        comparison = Comparison(counts="steps with the same next token", outputs=pairs)
        matches = sum(pair["baseline"] == pair["candidate"] for pair in pairs)
        comparison.metrics = {
            **stats.rate("exact_match_rate", matches, len(pairs)),
            **stats.rate("text_similarity", sum(pair["similarity"] for pair in pairs), len(pairs)),
        }
        if "tokens" not in pairs[0]:
            comparison.warn("The vocabularies differ, so there is no top-1 agreement or KL.")
            return comparison
        tokens, hits = ([pair[name] for pair in pairs] for name in ("tokens", "top1_matches"))
        kl_sums = [pair["kl_mean"] * pair["tokens"] for pair in pairs]
        comparison.metrics |= {
            "compared_tokens": sum(tokens),
            **stats.share_of_groups("top1_agreement", hits, tokens),
            **stats.mean_of_groups("kl_mean", kl_sums, tokens),
        }
        return comparison


def similarity(first: str, second: str) -> float:
    # With autojunk, the ratio collapses on texts of 200 characters or more.
    return difflib.SequenceMatcher(None, first, second, autojunk=False).ratio()
