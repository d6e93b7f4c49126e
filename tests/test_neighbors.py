"""An embedder agrees where a search with its vectors finds the same text."""

import tracemalloc

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

from runner.tasks import neighbors

RANDOM = np.random.default_rng(0)
OLD = 3 + RANDOM.normal(size=(300, 64))  # with a large common part, as e5's have


def agreement(new, old=OLD):
    return neighbors.compare(list(old), list(new)).metrics["top1_agreement"]


def test_with_no_near_ties_it_is_the_share_of_an_exact_search(monkeypatch):
    new = OLD + 0.3 * np.random.default_rng(1).normal(size=OLD.shape)
    search = NearestNeighbors(n_neighbors=2, metric="cosine").fit(OLD)
    before, after = (
        [next(other for other in found if other != own) for own, found in enumerate(rows)]
        for rows in (search.kneighbors(side, return_distance=False) for side in (OLD, new))
    )
    lenient, exact = agreement(new), np.equal(before, after).mean()
    monkeypatch.setattr(neighbors, "_NEAR_TIE", 0)
    assert 0.3 < exact == pytest.approx(agreement(new))
    assert exact < lenient < 1


def test_there_is_no_cliff_at_a_cosine():
    """A part that no baseline vector has changes no search."""
    old = np.pad(OLD, ((0, 0), (0, 1)))
    found = neighbors.compare(list(old), list(old + 8 * np.eye(65)[-1])).metrics
    assert found["cosine_mean"] < 0.96
    assert found["top1_agreement"] == 1


@pytest.mark.parametrize(
    "broken", [0 * OLD, -OLD, OLD[::-1], OLD[:, ::-1], 0 * OLD + OLD.mean(0), OLD - OLD[0]]
)
@pytest.mark.parametrize("repeats", [1, 3])
def test_a_broken_candidate_fails_also_where_texts_are_repeated(broken, repeats):
    assert agreement(*(np.repeat(side, repeats, 0) for side in (broken, OLD))) < 0.7


def test_two_different_texts_have_no_choice_of_neighbour():
    found = neighbors.compare(list(OLD[[0, 1, 0]]), list(-OLD[[0, 1, 0]]))
    assert (found.is_vacuous, "top1_agreement" in found.metrics) == (True, False)
    assert found.metrics["cosine_mean"] == pytest.approx(-1)


def test_memory_does_not_hold_a_large_files_vectors(monkeypatch):
    class Stream:
        def __iter__(self):
            random = np.random.default_rng(0)
            return (random.normal(size=512) for _ in range(4000))

    monkeypatch.setattr(neighbors, "_MAX_SEARCHED", 100)
    tracemalloc.start()
    found = neighbors.compare(Stream(), Stream())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.changed) == 4000
    assert peak < 4000 * 512 * 8
