"""Groups, shards and pads token ids."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def chunks(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def spread(items: Iterable[T], total: int, count: int) -> Iterator[T]:
    """Up to `count` of `total` items, at even steps."""
    wanted = {index * total // count for index in range(count)}
    return (item for index, item in enumerate(items) if index in wanted)


def within_budget(order: Sequence[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Batches of at most `budget` tokens, padding included. A longer text is a batch by itself."""
    groups: list[list[int]] = []
    width = 0
    for index in order:
        width = max(width, lengths[index])
        if not groups or width * (len(groups[-1]) + 1) > budget:
            groups.append([])
            width = lengths[index]
        groups[-1].append(index)
    return groups


def shards(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Balances texts over shards: longest first, each to the shard with the fewest tokens."""
    assigned: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, shard) for shard in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        total, shard = totals[0]
        heapq.heapreplace(totals, (total + lengths[index], shard))
        assigned[shard].append(index)
    return [sorted(shard) for shard in assigned]


def pad(rows: Sequence[Sequence[int]], pad_id: int, left: bool) -> dict[str, list[list[int]]]:
    width = max(map(len, rows))

    def fill(row: Sequence[int], value: int) -> list[int]:
        padding = [value] * (width - len(row))
        return [*padding, *row] if left else [*row, *padding]

    return {
        "input_ids": [fill(row, pad_id) for row in rows],
        "attention_mask": [fill([1] * len(row), 0) for row in rows],
    }


def synthetic(
    tokenizer: Any, vocabulary: int, rows: int, length: int, seed: int
) -> list[list[int]]:
    """Rows of exactly `length` random ids, none of them special."""
    special = set(tokenizer.all_special_ids)
    ids = [i for i in range(min(len(tokenizer), vocabulary)) if i not in special]
    generator = random.Random(seed)
    return [generator.choices(ids, k=length) for _ in range(rows)]


def one_token_words(tokenizer: Any, vocabulary: int) -> tuple[list[str], int]:
    """Returns words, each with its leading space, and how many special tokens a text gets."""
    pieces = {
        f" {tokenizer.decode([i]).strip()}" for i in range(min(len(tokenizer), vocabulary, 5000))
    }
    words = sorted(word for word in pieces if word[1:].isascii() and word[1:].isalpha())
    extra = len(tokenizer("")["input_ids"])
    words = [word for word in words if len(tokenizer(word * 2)["input_ids"]) == extra + 2]
    return words or [" a"], extra
