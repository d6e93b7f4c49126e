"""Greedy search, sampling and teacher forcing, for an engine that gives one step's logits."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from runner.backends.interface import Decoding, Generated, LoadedModel
from runner.errors import UnsupportedError

Choose = Callable[[np.ndarray], np.ndarray]


class SteppedModel(LoadedModel):
    """A causal model. Both methods return rows x vocabulary, which the next call may overwrite."""

    @abstractmethod
    def prefill(self, prompts: Any, new_tokens: int) -> np.ndarray:
        """Starts a cache with room for `new_tokens`."""

    @abstractmethod
    def step(self, tokens: np.ndarray) -> np.ndarray:
        """Adds a token to each row."""

    def seed(self, seed: int) -> None:
        import torch

        torch.manual_seed(seed)

    def generate(
        self, prompts: Any, decoding: Decoding, on_step: Callable[[], None], keep_logits: bool
    ) -> Generated:
        if decoding.num_beams > 1:
            name = self.job.optimization.name
            raise UnsupportedError(
                f"optimization={name} has no beam search. Use optimization=eager or ctranslate2."
            )
        special = self.checkpoint.special_tokens
        ends = [index for index in special.end_ids if index < self.checkpoint.vocabulary]
        choose = self._sampler(decoding) if decoding.do_sample else _greedy
        logits = self.prefill(prompts, decoding.new_tokens)
        rows, done = np.arange(len(logits)), np.zeros(len(logits), bool)
        chosen, kept = [], []
        while True:
            if keep_logits:
                kept.append(logits.copy())
            if decoding.fixed_length:
                logits[:, ends] = -np.inf
            chosen.append(tokens := choose(logits))
            if not np.isfinite(logits[rows, tokens]).all():  # argmax finds a NaN first
                raise self.harness.not_finite()
            on_step()
            for end in ends:
                done |= tokens == end
            if len(chosen) == decoding.new_tokens or done.all():
                break
            logits = self.step(tokens)
        texts = list(map(special.until_end, np.stack(chosen, 1).tolist()))
        return Generated(texts, list(np.stack(kept, 1)) if kept else None)

    def teacher_force(self, prompts: Any, targets: list[list[int]]) -> list[np.ndarray]:
        steps = max(map(len, targets))
        fed = np.array([target + [0] * (steps - len(target)) for target in targets])
        kept = [self.prefill(prompts, steps).copy()]
        kept += [self.step(tokens).copy() for tokens in fed.T[:-1]]
        tables = zip(np.stack(kept, 1), targets, strict=True)
        return [table[: len(target)] for table, target in tables]

    def _sampler(self, decoding: Decoding) -> Choose:
        def sample(logits: np.ndarray) -> np.ndarray:
            if not np.isfinite(logits.max(1)).all():
                raise self.harness.not_finite()
            return _greedy(_chances(logits, decoding) / self._exponential(logits.shape))

        return sample

    def _exponential(self, shape: tuple[int, ...]) -> np.ndarray:
        """A job draws as `torch.multinomial` does, so that a seed gives eager's text on the CPU."""
        if self.harness.exported:
            return np.random.default_rng().standard_exponential(shape)
        import torch

        return torch.empty(shape).exponential_().numpy()


def _chances(logits: np.ndarray, decoding: Decoding) -> np.ndarray:
    """Each token's probability, unscaled, after transformers' temperature, top-k and top-p."""
    scores = logits / np.float32(decoding.temperature or 1)
    chances = np.exp(scores - scores.max(1, keepdims=True))
    if count := min(decoding.top_k or 0, scores.shape[1]):
        chances[scores < np.partition(scores, -count)[:, -count, None]] = 0
    if decoding.top_p not in (None, 1):
        rising = np.sort(chances)
        is_kept = rising.cumsum(1) > (1 - decoding.top_p) * rising.sum(1, keepdims=True)
        is_kept[:, -1] = True
        chances[chances < np.take_along_axis(rising, is_kept.argmax(1)[:, None], 1)] = 0
    return np.asarray(chances)


def _greedy(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits.argmax(1))
