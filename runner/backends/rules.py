"""The generation config's rules in NumPy, for the loops that are not transformers' own."""

from typing import Any

import numpy as np

from runner.backends.decoding import Decoding

# The entries that `Rules`, `StopStrings` and the sampler apply as transformers does.
SETTINGS = (
    *("sequence_bias", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "stop_strings", "min_p"),
)


class Rules:
    """Changes one row's logits before its next token is chosen, in transformers' order."""

    def __init__(self, decoding: Decoding, end_ids: list[int]) -> None:
        self._settings, self._limit, self._ends = decoding.settings, decoding.new_tokens, end_ids
        # transformers never bans an end token alone.
        lone_ends = [[end] for end in end_ids]
        words = self._settings.get("bad_words_ids", ())
        self._bad_words = [word for word in words if word not in lone_ends]

    def apply(self, logits: np.ndarray, ids: list[int], step: int) -> None:
        """`ids` are the prompt's tokens with no padding, and then the `step` new ones."""
        settings = self._settings
        for sequence, bias in settings.get("sequence_bias", ()):
            if _ends_with(ids, sequence[:-1]):
                logits[sequence[-1]] += bias
        if penalty := settings.get("repetition_penalty"):
            seen = logits[ids]
            logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
        if size := settings.get("no_repeat_ngram_size"):
            logits[_repeats(ids, size)] = -np.inf
        logits[[word[-1] for word in self._bad_words if _ends_with(ids, word[:-1])]] = -np.inf
        if len(ids) < settings.get("min_length", 0) or step < settings.get("min_new_tokens", 0):
            logits[self._ends] = -np.inf

        begins_at = 0
        if "forced_bos_token_id" in settings and len(ids) - step == 1:
            begins_at = 1
            if step == 0:
                _force(logits, settings["forced_bos_token_id"])
        if "forced_eos_token_id" in settings and step == self._limit - 1:
            _force(logits, settings["forced_eos_token_id"])
        _ban(logits, settings.get("suppress_tokens", []))
        if step == begins_at:
            _ban(logits, settings.get("begin_suppress_tokens", []))


class StopStrings:
    """A text ends with the token that completes one of them, which may begin in the prompt."""

    def __init__(self, strings: list[str], tokenizer: Any) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        # A token holds a byte or more. The first one of those that are decoded may lose its space.
        self._reach = max(len(string.encode()) for string in strings) + 1

    def ends(self, ids: list[int]) -> bool:
        tail = ids[-self._reach :]
        before, after = self._text(tail[:-1]), self._text(tail)
        return any(after.rfind(string) > before.rfind(string) for string in self._strings)

    def cut(self, prompt: list[int], row: list[int]) -> list[int]:
        """Returns the new tokens up to and with the first one that ends the text."""
        ids = prompt[-self._reach :]
        for count, token in enumerate(row, 1):
            ids.append(token)
            if self.ends(ids):
                return row[:count]
        return row

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def stop_strings(decoding: Decoding, tokenizer: Any) -> StopStrings | None:
    strings = decoding.settings.get("stop_strings")
    return StopStrings(strings, tokenizer) if strings else None


def _ends_with(ids: list[int], tail: list[int]) -> bool:
    return not tail or ids[-len(tail) :] == tail


def _repeats(ids: list[int], size: int) -> np.ndarray:
    """The tokens that would complete an n-gram that `ids` hold already."""
    if len(ids) < size:
        return np.zeros(0, int)
    ngrams = np.lib.stride_tricks.sliding_window_view(np.array(ids), size)
    return np.asarray(ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1])


def _ban(logits: np.ndarray, tokens: list[int]) -> None:
    logits[[token for token in tokens if token < len(logits)]] = -np.inf


def _force(logits: np.ndarray, tokens: int | list[int]) -> None:
    logits[:] = -np.inf
    logits[tokens] = 0
