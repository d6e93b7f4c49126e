"""The baseline's distribution at each step, in a size that does not grow with the vocabulary.

It keeps the likeliest tokens exactly, and of the rest, their total mass and a sample.
"""

from typing import IO, NamedTuple

import numpy as np

from runner.models.protocols import TopTokens

HEAD, SAMPLE = 512, 256
_NEAR_TIE = 0.25  # in logits
_MASKED = 100  # a token whose logit is this far below the first is no measure of their size
_MIN_REST = 1e-7  # of probability: what float32 leaves unknown of 1 minus a sum


class Sketch(NamedTuple):
    """Each array has a row for each step."""

    ids: np.ndarray  # the head's tokens, the likeliest first, and then the sample's
    logits: np.ndarray  # of those tokens
    tail: np.ndarray  # the log-sum-exp of all the logits outside the head
    width: np.ndarray  # of the vocabulary

    @classmethod
    def of(cls, logits: np.ndarray) -> "Sketch":
        width = np.array(logits.shape[1])
        head = min(HEAD, int(width))
        ids = np.argpartition(-logits, head - 1, axis=1)[:, :head]
        ids = np.take_along_axis(ids, np.lexsort((ids, -_at(logits, ids))), 1)
        ids[:, 0] = logits.argmax(1)  # the first of a tie, even of one that is wider than the head
        rest = _outside(logits, ids)
        ids = np.concatenate([ids, [_sample(row, step) for step, row in enumerate(rest)]], axis=1)
        return cls(ids.astype(np.int32), _at(logits, ids), _log_sum_exp(rest), width)

    def head(self) -> TopTokens:
        logprobs = _log_softmax(np.column_stack([self.logits[:, :-SAMPLE], self.tail]))
        return TopTokens(self.ids[:, :-SAMPLE], logprobs[:, :-1])

    def divergence(self, candidate: np.ndarray) -> dict[str, float]:
        """Takes the candidate's logits at the same steps. KL is from the baseline, in nats.

        It is exact over the head and the tail's mass, and sampled for the shape within the tail.
        """
        # Some models pad their vocabulary. The baseline's padding counts as agreeing.
        candidate = candidate[:, : self.width]
        is_shared = self.ids < candidate.shape[1]
        old = np.where(is_shared, self.logits, -np.inf).astype(np.float64)
        ids = np.where(is_shared, self.ids, self.ids[:, :1])
        new = np.where(is_shared, _at(candidate, ids), -np.inf).astype(np.float64)
        new_tail = _log_sum_exp(_outside(candidate, ids[:, :-SAMPLE]))
        p = _log_softmax(np.column_stack([old[:, :-SAMPLE], self.tail]))
        q = _log_softmax(np.column_stack([new[:, :-SAMPLE], new_tail]))
        kl = (np.exp(p) * _difference(p, q)).sum(1)
        # The sample is drawn from the baseline. Normalizing by it cancels most of its noise.
        gaps = -_difference(old[:, -SAMPLE:], new[:, -SAMPLE:])
        within_tail = _log_sum_exp(gaps) - np.log(SAMPLE) - gaps.mean(1)
        kl += np.where(self.tail > -np.inf, np.exp(p[:, -1]) * within_tail, 0)
        return {
            "tokens": len(kl),
            "top1_matches": int((self.ids[:, 0] == candidate.argmax(1)).sum()),
            "kl_mean": float(kl.mean()) if kl.mean() > 1e-15 else 0.0,
            "expected_misses": float(np.abs(_lead(old) - _lead(new)).sum()),
            "difference": _relative_difference(old, new),
        }


def save(steps: np.ndarray | TopTokens, file: IO[bytes]) -> None:
    """Takes logits, of which it saves the sketch, or a server's likeliest tokens."""
    for array in steps if isinstance(steps, TopTokens) else Sketch.of(steps):
        np.save(file, array)


def load(kind: type[Sketch | TopTokens], file: IO[bytes]) -> Sketch | TopTokens:
    return kind(*(np.load(file) for _ in kind._fields))


def divergence(old: Sketch | TopTokens, new: np.ndarray | TopTokens) -> dict[str, float]:
    """Takes what `load` returns for the baseline, and what `save` takes for the candidate."""
    if isinstance(old, Sketch) and not isinstance(new, TopTokens):
        return old.divergence(new)
    return listed_divergence(
        old.head() if isinstance(old, Sketch) else old,
        new if isinstance(new, TopTokens) else Sketch.of(new).head(),
    )


def combined(old: dict[str, float], new: dict[str, float]) -> dict[str, float]:
    """The figures of `Sketch.divergence`, over the steps of both. `old` may be empty."""
    if not old:
        return new
    sums = {name: old[name] + new[name] for name in ("tokens", "top1_matches", "expected_misses")}
    kl = np.average([old["kl_mean"], new["kl_mean"]], weights=[old["tokens"], new["tokens"]])
    return sums | {"kl_mean": float(kl), "difference": max(old["difference"], new["difference"])}


def listed_divergence(old: TopTokens, new: TopTokens) -> dict[str, float]:
    """For a side that gives only its likeliest tokens.

    The KL is over the tokens that both list, with all others as one. That is a lower bound.
    """
    same = old.ids[:, :, None] == new.ids[:, None, :]
    is_shared = same.any(2)
    # Where `new` does not list a token, it is at most as likely as the last that it does.
    at_old = np.where(is_shared, _at(new.logprobs, same.argmax(2)), new.logprobs[:, -1:])
    p, q = (np.where(is_shared, np.exp(side), 0) for side in (old.logprobs, at_old))
    p_rest, q_rest = (np.maximum(1 - side.sum(1), _MIN_REST) for side in (p, q))
    gaps = np.subtract(old.logprobs, at_old, out=np.zeros(p.shape), where=p > 0)
    kl = (p * gaps).sum(1) + p_rest * np.log(p_rest / q_rest)
    return {
        "tokens": len(kl),
        "top1_matches": int((old.ids[:, 0] == new.ids[:, 0]).sum()),
        "kl_top20_mean": max(0.0, float(kl.mean())),
        "expected_misses": float(np.abs(_lead(old.logprobs) - _lead(at_old)).sum()),
        "difference": _relative_difference(old.logprobs, at_old),
    }


def _relative_difference(old: np.ndarray, new: np.ndarray) -> float:
    """The largest difference of two logits, over the largest logit. A step's offset is none."""
    is_known = old > old[:, :1] - _MASKED
    if not np.isfinite(new[is_known]).all():
        return 1.0
    gaps = _difference(old, new)
    largest = np.abs(gaps - gaps[:, :1])[is_known].max()
    return float(largest / max(np.abs(old[is_known]).max(), 1e-30))


def _lead(logits: np.ndarray) -> np.ndarray:
    """Whether the first token beats the second, as a smooth step from 0 to 1.

    Its changes add up to nearly as many as a sharp step's, but every near tie has a part in them.
    So a hundred tokens give a usable guess, where a count of misses would mostly be 0, 1 or 2.
    """
    return np.nan_to_num(np.exp(_log_softmax(logits[:, :2] / _NEAR_TIE)[:, 0]))


def _at(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return np.take_along_axis(logits, ids, 1)


def _outside(logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    rest = logits.astype(np.float64)
    np.put_along_axis(rest, ids, -np.inf, 1)
    return rest


def _sample(logits: np.ndarray, step: int) -> np.ndarray:
    """Draws tokens in proportion to their probability, at even steps through its running sum."""
    if logits.max() == -np.inf:
        return np.zeros(SAMPLE, int)
    running = np.exp(logits - logits.max()).cumsum()
    points = (np.arange(SAMPLE) + np.random.default_rng(step).random()) / SAMPLE
    return np.searchsorted(running, points * running[-1])


def _difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.subtract(first, second, out=np.zeros_like(first), where=first > -np.inf)


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    largest = np.nan_to_num(logits.max(1), neginf=0)
    with np.errstate(divide="ignore"):
        return np.asarray(largest + np.log(np.exp(logits - largest[:, None]).sum(1)))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return np.asarray(logits - _log_sum_exp(logits)[:, None])
