"""Gives each row of a padded batch the rules that transformers would give it alone.

In a batch, transformers counts the padding as part of the prompt: toward `min_length`, and among
the tokens that must not be repeated.
"""

from typing import Any

import torch
import transformers

from runner.backends.decoding import Decoding

_READ_THE_SOURCE = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")
_READ_THE_TEXT = ("repetition_penalty", "no_repeat_ngram_size", "min_length", "forced_bos_token_id")
# A forced end comes after the others, which could else forbid it.
SETTINGS = (*_READ_THE_SOURCE, *_READ_THE_TEXT, "forced_eos_token_id")


def is_needed(decoding: Decoding, prompts: dict[str, Any], is_causal: bool) -> bool:
    affected = _READ_THE_SOURCE + _READ_THE_TEXT if is_causal else _READ_THE_SOURCE
    if decoding.settings.keys().isdisjoint(affected):
        return False
    return not prompts["attention_mask"].all()


class RowRules:
    """A logits processor that applies `SETTINGS`, which the generation config must then lack."""

    def __init__(
        self, decoding: Decoding, prompts: dict[str, Any], is_causal: bool, end_ids: list[int]
    ) -> None:
        self._beams, self._rows = decoding.num_beams, []
        for ids, mask in zip(prompts["input_ids"], prompts["attention_mask"], strict=True):
            prompt = ids[mask.bool()][None]
            padding = len(ids) - prompt.shape[1] if is_causal else 0
            max_length = decoding.new_tokens + (prompt.shape[1] if is_causal else 1)
            self._rows.append((padding, _rules(decoding.settings, prompt, max_length, end_ids)))

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        groups = zip(self._rows, ids.split(self._beams), scores.split(self._beams), strict=True)
        return torch.cat([rules(own[:, pad:], logits) for (pad, rules), own, logits in groups])


def _rules(settings: dict[str, Any], prompt: Any, max_length: int, end_ids: list[int]) -> Any:
    rules, device = transformers.LogitsProcessorList(), prompt.device
    if penalty := settings.get("encoder_repetition_penalty"):
        rules.append(transformers.EncoderRepetitionPenaltyLogitsProcessor(penalty, prompt))
    if penalty := settings.get("repetition_penalty"):
        rules.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))
    if size := settings.get("no_repeat_ngram_size"):
        rules.append(transformers.NoRepeatNGramLogitsProcessor(size))
    if size := settings.get("encoder_no_repeat_ngram_size"):
        rules.append(transformers.EncoderNoRepeatNGramLogitsProcessor(size, prompt))
    if end_ids and (length := settings.get("min_length")):
        rules.append(transformers.MinLengthLogitsProcessor(length, end_ids, device))
    if (token := settings.get("forced_bos_token_id")) is not None:
        rules.append(transformers.ForcedBOSTokenLogitsProcessor(token))
    if (token := settings.get("forced_eos_token_id")) is not None:
        rules.append(transformers.ForcedEOSTokenLogitsProcessor(max_length, token, device))
    return rules
