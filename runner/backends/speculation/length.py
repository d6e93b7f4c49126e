"""How many tokens to draft. It goes by this answer alone, and by no clock.

So a prompt takes the same passes on any day, and after any other prompt.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

MOST_TOKENS = 15  # with the token before them, a pass has 16
_LEARNING_RATE = 0.45
_FORGETTING = 0.995  # a step, so that a draft that was given up gets another try


class Costs(NamedTuple):
    """What a pass of the target costs beyond a plain step, in such steps."""

    checking: float  # for any draft at all
    token: float  # for each drafted token


class Guess(NamedTuple):
    token: int
    chance: float  # of being the target's, if the guesses before it are


class Length:
    """Drafts a token where its chance to be kept is worth its cost, at the speed so far."""

    def __init__(self, costs: Costs, drafting_cost: float, fixed: int | None) -> None:
        self._checking, self._per_token = costs.checking, costs.token + drafting_cost
        self._fixed, self.most = fixed, fixed or MOST_TOKENS
        self._bias = 0.0  # how much better the draft has done than its evidence said, in log-odds
        self._tokens, self._steps = 1, 1.0  # of the answer so far, and what they have cost

    def chance(self, log_odds: float) -> float:
        return (1 + math.tanh((log_odds + self._bias) / 2)) / 2

    def worth_drafting(self, chances: Iterable[float], has_begun: bool = False) -> int:
        """How many of the next tokens, each with its chance where the ones before it are kept."""
        if self._fixed:
            return self._fixed
        speed = max(1.0, self._tokens / self._steps)
        gain = 0.0 if has_begun else -speed * self._checking
        best_count, best_gain, all_kept = 0, 0.0, 1.0
        for count, chance in enumerate(chances, 1):
            all_kept *= chance
            gain += all_kept - speed * self._per_token
            if gain > best_gain:
                best_count, best_gain = count, gain
        return best_count

    def learn(self, guesses: list[Guess], drafted: int, chosen: list[int]) -> None:
        """Takes the tokens that a pass has chosen. A guess teaches even if it was not drafted."""
        self._tokens += len(chosen)
        self._steps += 1 + drafted * self._per_token + (self._checking if drafted else 0)
        self._bias *= _FORGETTING
        for guess, token in zip(guesses, chosen, strict=False):
            self._bias += _LEARNING_RATE * ((guess.token == token) - guess.chance)
