"""What guesses the next tokens of one answer: a lookup in its text, or a model."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from runner.backends.speculation.length import Guess, Length

if TYPE_CHECKING:
    from runner.backends.speculation.row import RowModel
    from runner.backends.speculation.search import Search

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 16


class Trust(NamedTuple):
    """The log-odds that a model's token is kept, before an answer has shown otherwise."""

    usual: float
    per_margin: float  # for each nat by which that token leads the next likeliest


# As SmolLM2-135M has them in chat.
TRUST = {"int8": Trust(4.0, 8.0), "int4": Trust(2.5, 1.5)}
TRUST_IN_ANOTHER_MODEL = Trust(1.2, 1.0)


class Draft(ABC):
    def __init__(self, length: Length) -> None:
        self.length = length
        self.guesses: list[Guess] = []  # of the latest proposal

    @abstractmethod
    def propose(self, ids: list[int], room: int) -> list[int]:
        """Returns up to `room` tokens that may follow the prompt and the answer so far."""

    def learn(self, drafted: int, chosen: list[int]) -> None:
        self.length.learn(self.guesses, drafted, chosen)


class Lookup(Draft):
    """Proposes what followed the text's last tokens when they came before."""

    def propose(self, ids: list[int], room: int) -> list[int]:
        after, matched = longest_match(ids)
        following = ids[after : after + room] if matched >= _SHORTEST_MATCH else []
        # A match of two tokens goes on about half of the time, and the odds grow with its length.
        lengths = range(matched, matched + len(following))
        chances = [self.length.chance(math.log(length / 2)) for length in lengths]
        self.guesses = list(map(Guess, following, chances))
        return following[: self.length.worth_drafting(chances)]


def longest_match(ids: list[int]) -> tuple[int, int]:
    """Finds the latest of the longest earlier copies of the text's end.

    Returns the index that follows it, and its length.
    """
    text = np.array(ids)
    ends = np.flatnonzero(text[:-1] == text[-1])
    after, length = 0, 0
    while len(ends) and length < _LONGEST_MATCH:
        after, length = int(ends[-1]) + 1, length + 1
        ends = ends[ends >= length]
        ends = ends[text[ends - length] == text[-1 - length]]
    return after, length


class ModelDraft(Draft):
    """Follows the target's own rules and random numbers, and stops after a token it doubts."""

    def __init__(
        self, length: Length, model: RowModel, trust: Trust, search: Search, vocabulary: int
    ) -> None:
        super().__init__(length)
        self._model, self._trust, self._search = model, trust, search
        self._vocabulary = vocabulary  # the target's, which may be padded to another size
        self._has_guessed = False
        self._cached = 0  # how many tokens of the text its cache holds

    def propose(self, ids: list[int], room: int) -> list[int]:
        model, text = self._model, list(ids)
        room = min(room, model.most_tokens - len(ids))
        self.guesses = []
        if room < 1:
            return []
        if model.owner is not model:  # the target has replaced what this one wrote
            if not self._cached:
                model.reserve(self._search.length, kept=0)
            self._cached = len(ids) - 1
        elif not self._cached:
            model.start(self._known(ids[:-1]), min(self._search.length, model.most_tokens))
            self._cached = len(ids) - 1
        else:  # without the guesses that the target has turned down
            self._cached = min(self._cached, len(ids) - 1)
        while len(self.guesses) < room and self._is_worth_another(room):
            (logits,) = model.extend(self._known(text[self._cached :]), self._cached, count=1)
            self._cached = len(text)
            scores = self._search.scores(self._widened(logits), text)
            token = int(scores.argmax())
            best, scores[token] = float(scores[token]), -np.inf
            if not math.isfinite(best):
                break
            margin = best - float(scores.max())
            self.guesses.append(Guess(token, self.length.chance(margin * self._trust.per_margin)))
            text.append(token)
            if self._search.ends(text):
                break
        return text[len(ids) :]

    def _is_worth_another(self, room: int) -> bool:
        """Every answer tries one token, so that even a costly draft has an accepted share."""
        if not self._has_guessed:
            self._has_guessed = True
            return True
        chances = [self.length.chance(self._trust.usual)] * (room - len(self.guesses))
        chances[0] *= math.prod(guess.chance for guess in self.guesses)
        return self.length.worth_drafting(chances, has_begun=bool(self.guesses)) > 0

    def _known(self, tokens: list[int]) -> list[int]:
        last = self._model.checkpoint.vocabulary - 1
        return [min(token, last) for token in tokens]

    def _widened(self, logits: np.ndarray) -> np.ndarray:
        widened = np.full(self._vocabulary, -np.inf, np.float32)
        widened[: len(logits)] = logits[: self._vocabulary]
        return widened
