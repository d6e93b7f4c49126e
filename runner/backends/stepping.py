"""Greedy search, sampling and teacher forcing, for an engine that gives one step's logits."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.backends.decoding import Decoding
from runner.backends.loaded import LoadedModel
from runner.backends.rules import Rules, stop_strings
from runner.errors import UnsupportedError
from runner.models.protocols import Generated, OnStep

if TYPE_CHECKING:
    from runner.backends.harness import Harness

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
        self, prompts: Any, decoding: Decoding, on_step: OnStep, keep_logits: bool
    ) -> Generated:
        check_no_beams(self.job.optimization.name, decoding)
        special = self.checkpoint.special_tokens
        ends = end_ids(self.harness)
        choose = self._sampler(decoding) if decoding.do_sample else _greedy
        rules, stop = Rules(decoding, ends), stop_strings(decoding, self.harness.tokenizer)
        # Each row's tokens so far, where a setting reads them.
        texts = [list(prompt) for prompt in prompts] if decoding.settings else []
        logits = self.prefill(prompts, decoding.new_tokens)
        rows, done = np.arange(len(logits)), np.zeros(len(logits), bool)
        chosen: list[np.ndarray] = []
        kept = []
        while True:
            if keep_logits:
                kept.append(logits.copy())
            if decoding.fixed_length:
                logits[:, ends] = -np.inf
            for row, ids in enumerate(texts):
                rules.apply(logits[row], ids, len(chosen))
            chosen.append(tokens := choose(logits))
            if not np.isfinite(logits[rows, tokens]).all():  # argmax finds a NaN first
                raise self.harness.not_finite()
            on_step()
            for end in ends:
                done |= tokens == end
            for row, ids in enumerate(texts):
                ids.append(int(tokens[row]))
                if stop and stop.ends(ids):
                    done[row] = True
            if len(chosen) == decoding.new_tokens or done.all():
                break
            logits = self.step(tokens)
        answers = list(map(special.until_end, np.stack(chosen, 1).tolist()))
        if stop:
            answers = list(map(stop.cut, prompts, answers))
        return Generated(answers, list(np.stack(kept, 1)) if kept else None)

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
            return _greedy(chances(logits, decoding) / exponential(self.harness, logits.shape))

        return sample


def end_ids(harness: "Harness") -> list[int]:
    """The end tokens that the model has a logit for."""
    checkpoint = harness.checkpoint
    return [index for index in checkpoint.special_tokens.end_ids if index < checkpoint.vocabulary]


def exponential(harness: "Harness", shape: tuple[int, ...]) -> np.ndarray:
    """A job draws as `torch.multinomial` does, so that a seed gives eager's text on the CPU."""
    if harness.exported:
        return np.random.default_rng().standard_exponential(shape)
    import torch

    return torch.empty(shape).exponential_().numpy()


def check_no_beams(backend: str, decoding: Decoding) -> None:
    if decoding.num_beams > 1:
        raise UnsupportedError(
            f"optimization={backend} has no beam search, and num_beams is {decoding.num_beams}. "
            "Set workload.num_beams=1, or use optimization=eager."
        )


def chances(logits: np.ndarray, decoding: Decoding) -> np.ndarray:
    """Each token's probability, unscaled, after transformers' temperature and its cut-offs."""
    scores = logits / np.float32(decoding.temperature or 1)
    unscaled = np.exp(scores - scores.max(1, keepdims=True))
    if count := min(decoding.top_k or 0, scores.shape[1]):
        unscaled[scores < np.partition(scores, -count)[:, -count, None]] = 0
    if decoding.top_p not in (None, 1):
        rising = np.sort(unscaled)
        is_kept = rising.cumsum(1) > (1 - decoding.top_p) * rising.sum(1, keepdims=True)
        is_kept[:, -1] = True
        unscaled[unscaled < np.take_along_axis(rising, is_kept.argmax(1)[:, None], 1)] = 0
    if least := decoding.settings.get("min_p"):  # the likeliest token has 1
        unscaled[unscaled < least] = 0
    return np.asarray(unscaled)


def _greedy(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits.argmax(1))
