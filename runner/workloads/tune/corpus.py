"""A tune of a search splits the queries, and both parts draw on the one corpus."""

import random
from collections.abc import Iterable, Iterator

from runner.facts import Facts
from runner.inputs.records import Record, SearchText
from runner.inputs.spool import Reading
from runner.result import Measurement

Placed = tuple[int, Record]  # with its position in the file


def shuffled(records: Iterable[Record], seed: int) -> tuple[list[Placed], dict[str, Placed]]:
    """Returns the distinct queries, and the passages by their ids."""
    placed = list(enumerate(records))
    random.Random(seed).shuffle(placed)
    queries: dict[str, Placed] = {}
    passages: dict[str, Placed] = {}
    for place, record in placed:
        if record.is_passage:
            passages[_part(record).id] = place, record
        else:
            queries.setdefault(record.text, (place, record))
    return list(queries.values()), passages


def with_passages(queries: list[Placed], passages: dict[str, Placed]) -> Iterator[Placed]:
    """In an order of which any prefix is a search, since the budget decides where it is cut.

    Each query brings its relevant passages and one more. The rest of the corpus comes last.
    """
    unused = dict(passages)
    for place, query in queries:
        relevant = [unused.pop(name) for name in _part(query).relevant or () if name in unused]
        yield from [*relevant[:1], (place, query), *relevant[1:]]
        if unused:
            yield unused.popitem()[1]
    yield from unused.values()


def doubts(winner: Measurement, reading: Reading) -> list[str]:
    """Warnings of a validation that had time for only a part of the corpus."""
    passages = reading.count - Facts.of(reading.observed).data_queries
    if (searched := winner.metrics.get("searched_passages", passages)) == passages:
        return []
    return [
        f"The validation searched {searched:,} of the {passages:,} passages, which is easier than "
        "searching all. For all of them, run workload=agreement with the winner's settings."
    ]


def _part(record: Record) -> SearchText:
    assert isinstance(record.parts[0], SearchText)
    return record.parts[0]
