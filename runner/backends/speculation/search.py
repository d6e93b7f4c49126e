"""Chooses one row's tokens, for the target and for its draft.

Sampling takes the largest of the scores plus Gumbel noise, and both models get the same noise at a
position. So a draft's token is kept only where it is the very token that the target draws, and a
seed gives one text with any draft and with none.
"""

from abc import ABC, abstractmethod

import numpy as np

from runner.backends import stepping
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.rules import Rules, stop_strings


class Search(ABC):
    """For one answer. `ids` are always the prompt and the new tokens so far."""

    def __init__(self, harness: Harness, prompt: list[int], decoding: Decoding) -> None:
        self.harness, self.decoding = harness, decoding
        self.length = len(prompt) + decoding.new_tokens  # the most that the text may have
        self._noise: dict[int, np.ndarray] = {}  # by position

    @abstractmethod
    def apply_rules(self, logits: np.ndarray, ids: list[int]) -> np.ndarray:
        """Returns log-probabilities, up to a constant. It may change `logits`."""

    @abstractmethod
    def ends(self, ids: list[int]) -> bool: ...

    def scores(self, logits: np.ndarray, ids: list[int]) -> np.ndarray:
        """The next token is the one with the largest."""
        scores = self.apply_rules(logits, ids)
        if not self.decoding.do_sample:
            return scores
        if len(ids) not in self._noise:
            self._noise[len(ids)] = -np.log(stepping.exponential(self.harness, scores.shape))
        return np.asarray(scores + self._noise[len(ids)])

    def choose(self, logits: np.ndarray, ids: list[int]) -> int:
        """Takes the target's logits."""
        scores = self.scores(logits, ids)
        self._noise.pop(len(ids), None)
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):  # argmax finds a NaN first
            raise self.harness.not_finite()
        return token


class NumpySearch(Search):
    """As `stepping.SteppedModel` chooses."""

    def __init__(self, harness: Harness, prompt: list[int], decoding: Decoding) -> None:
        super().__init__(harness, prompt, decoding)
        self._prompt_tokens, self._end_ids = len(prompt), stepping.end_ids(harness)
        self._rules = Rules(decoding, self._end_ids)
        self._stop = stop_strings(decoding, harness.tokenizer)

    def apply_rules(self, logits: np.ndarray, ids: list[int]) -> np.ndarray:
        if self.decoding.fixed_length:
            logits[self._end_ids] = -np.inf
        if self.decoding.settings:
            self._rules.apply(logits, ids, len(ids) - self._prompt_tokens)
        if not self.decoding.do_sample:
            return logits
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.log(stepping.chances(logits[None], self.decoding)[0]))

    def ends(self, ids: list[int]) -> bool:
        if len(ids) == self.length or ids[-1] in self._end_ids:
            return True
        return self._stop is not None and self._stop.ends(ids)
