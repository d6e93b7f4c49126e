"""Agreement and quality: rare misses that come together, and means that a few inputs dominate."""

from functools import partial

import numpy as np

from benchmarks.coverage_cases.case import Case, Metrics, Random
from runner import stats
from runner.tasks import generated, neighbors, scoring
from runner.tasks.base import Side
from runner.tasks.text_classification import TextClassification
from runner.tasks.text_ranking import TextRanking


def rate(share: float, random: Random, count: int) -> Metrics:
    return stats.rate("accuracy", int(random.binomial(count, share)), count)


def prompts(hit: float, lost: float, spread: float, random: Random, count: int) -> Metrics:
    """A share `hit` of the prompts loses `lost` of its tokens. `spread` is that of the log KL."""
    pairs = []
    for _ in range(count):
        tokens = min(64, int(random.geometric(1 / 40)))
        misses = int(random.binomial(tokens, lost)) * (random.random() < hit)
        kl = random.lognormal(-(spread**2) / 2, spread)
        texts = {"baseline": "a" * 10, "candidate": "ab" if misses else "a" * 10}
        pairs.append(texts | {"tokens": tokens, "top1_matches": tokens - misses, "kl_mean": kl})
    return generated.compare_answers(pairs, "prompts").metrics


def entities(random: Random, count: int) -> Metrics:
    sizes = random.geometric(0.4, count)
    hits = np.where(random.random(count) < 0.03, 0, sizes)
    return stats.share_of_groups("top1_agreement", hits.tolist(), sizes.tolist())


def _compared(head: str, old: np.ndarray, new: np.ndarray) -> Metrics:
    observed = {"head": head, "labels": list("ab")[: old.shape[1]]}
    return TextClassification("", "").compare(Side(observed, old), Side(observed, new)).metrics


def classifier(random: Random, count: int) -> Metrics:
    """As DistilBERT SST-2 in int8: most texts are far from the boundary, and those move least."""
    is_unsure = random.random(count) < 0.12
    margin = np.where(is_unsure, random.uniform(-6, 6, count), random.normal(7.5, 1.2, count))
    moved = margin + random.normal(0, 0.05, count) * (1 + 4 / np.cosh(margin / 2))
    return _compared("single_label", *(np.column_stack([m, 0 * m]) for m in (margin, moved)))


def scorer(random: Random, count: int) -> Metrics:
    old = random.normal(size=(count, 1))
    return _compared("regression", old, old + 0.1 * random.standard_t(3, old.shape))


def reranker(random: Random, count: int) -> Metrics:
    queries, labels = np.repeat(np.arange(count), 4).astype(str), np.tile([1, 0, 0, 0], count)
    old = 3 * labels + random.normal(size=len(labels))
    new = old + np.repeat(random.lognormal(-3, 1, count), 4) * random.normal(size=len(labels))
    sides = [Side({}, list(zip(queries, side, strict=True))) for side in (old, new)]
    task = TextRanking("", "")
    return task.compare(*sides).metrics | task.quality(labels, sides[0].predictions).metrics


def _embeddings(random: Random, count: int) -> Metrics:
    topics = np.random.default_rng(1).normal(size=(20, 16))
    old = topics[random.integers(20, size=count)] + random.normal(size=(count, 16))
    new = old + random.lognormal(-2.3, 0.6, (count, 1)) * random.normal(size=old.shape)
    return neighbors.compare(list(old), list(new)).metrics


def embedder(count: int) -> Case:
    """A neighbour depends on the number of texts, so the truth is the mean over such files."""
    names = ("top1_agreement", "neighbor_overlap", "cosine_mean")

    def simulate(random: Random, size: int) -> Metrics:
        files = [_embeddings(random, count) for _ in range(size // count)]
        if len(files) == 1:
            return files[0]
        return {name: float(np.mean([found[name] for found in files])) for name in names}

    name = "Embeddings in 20 topics, with skewed errors"
    return Case(name, simulate, names, (count,), "texts", large=200 * count)


def answers(random: Random, count: int) -> Metrics:
    given = random.choice(["red fox", "red", "dog"], count, p=[0.88, 0.06, 0.06])
    return scoring.answer_f1(given, [["red fox"]] * count).metrics


def perplexity(random: Random, count: int) -> Metrics:
    """Its logarithm. A token's loss is skewed, and some references are harder throughout."""
    sizes = random.geometric(0.15, count)
    losses = random.gamma(0.7 * sizes, 3 / 0.7) * random.lognormal(-0.125, 0.5, count)
    return stats.mean_of_groups("perplexity", losses.tolist(), sizes.tolist())


def word_errors(random: Random, count: int) -> Metrics:
    words = random.integers(3, 30, count)
    errors = random.poisson(words * np.where(random.random(count) < 0.03, 1.5, 0.04))
    return stats.error_rate("wer", errors.tolist(), words.tolist())


_TOKENS = ("top1_agreement", "kl_mean", "exact_match_rate", "text_similarity")
CASES = [
    Case("99.5% right", partial(rate, 0.995), ("accuracy",), (4, 32, 400), "texts",
         {"accuracy": 0.995}),
    Case("5% of the prompts lose 30% of their tokens; the log of their KL has a deviation of 1",
         partial(prompts, 0.05, 0.3, 1), _TOKENS, (8, 32, 300), "prompts",
         {"top1_agreement": 0.985, "kl_mean": 1}, large=20_000),
    Case("2% lose all; a deviation of 1.5", partial(prompts, 0.02, 1, 1.5), _TOKENS[:2],
         (8, 32, 300), "prompts", {"top1_agreement": 0.98, "kl_mean": 1}),
    Case("3% of the texts lose all their entities", entities, _TOKENS[:1], (8, 100, 400), "texts",
         {"top1_agreement": 0.97}),
    Case("A classifier that is unsure of 12% of the texts", classifier, _TOKENS[:2],
         (32, 200, 500), "texts", large=200_000),
    Case("A scorer whose errors have heavy tails", scorer,
         ("top1_agreement", "rank_correlation", "score_error_mean"), (8, 100, 400), "texts",
         large=20_000),
    Case("A reranker that moves some queries far more", reranker,
         ("top1_agreement", "rank_correlation", "score_error_mean", "ndcg_at_10"), (8, 48),
         "queries", large=5000),
    embedder(100),
    Case("6% of the answers are wrong, and 6% partly so", answers, ("answer_f1",), (2, 32, 300),
         "answers", {"answer_f1": 0.92}),
    Case("Short references, some far harder", perplexity, ("perplexity",), (2, 8, 32, 300),
         "prompts", {"perplexity": 3}),
    Case("3% of the transcripts run on", word_errors, ("wer",), (4, 32, 300), "recordings",
         {"wer": 0.03 * 1.5 + 0.97 * 0.04}),
]  # fmt: skip
