"""Splits the texts at random: some for the search, and the rest held out for the validation."""

import hashlib
import heapq
from collections.abc import Iterable
from typing import NamedTuple

from runner.errors import UnsupportedError
from runner.inputs.builtin import CALIBRATION_PAIRS, CALIBRATION_TEXTS
from runner.inputs.reader import Reader
from runner.inputs.records import Record
from runner.job import Data

_MIN_TEXTS, _MIN_FOR_SEARCH = 4, 3
_MAX_TEXTS, _MAX_FOR_SEARCH, _SEARCH_SHARE = 20_000, 512, 0.2


class Drawn(NamedTuple):
    rank: bytes  # in a seeded shuffle
    place: int  # in the file
    record: Record


def split(records: Iterable[Record], seed: int, builtin: str) -> tuple[list[Drawn], list[Drawn]]:
    """Both parts are shuffled, so that any prefix is a fair sample. A repeat counts once.

    `builtin` names the workload's built-in texts.
    """
    drawn: dict[bytes, Drawn] = {}
    for place, record in enumerate(records):
        # Pairs with one first text, such as a query's, stay together.
        texts = filter(None, (record.text, record.pair))
        rank = b"".join(
            hashlib.blake2b(f"{seed} {t}".encode(), digest_size=12).digest() for t in texts
        )
        drawn.setdefault(rank, Drawn(rank, place, record))
        if len(drawn) >= 2 * _MAX_TEXTS:
            drawn = {item.rank: item for item in heapq.nsmallest(_MAX_TEXTS, drawn.values())}
    shuffled = sorted(drawn.values())[:_MAX_TEXTS]
    count = min(_MAX_FOR_SEARCH, max(_MIN_FOR_SEARCH, round(len(shuffled) * _SEARCH_SHARE)))
    while count < len(shuffled) and shuffled[count].record.text == shuffled[count - 1].record.text:
        count += 1
    # Quantization is calibrated on these, except in the workload whose inputs they are.
    calibration = list(Reader(Data(), CALIBRATION_PAIRS, ["pair"]))
    if builtin != CALIBRATION_TEXTS:
        calibration += Reader(Data(), CALIBRATION_TEXTS)
    seen = {(record.text, record.pair) for record in calibration}
    held_out = [
        item for item in shuffled[count:] if (item.record.text, item.record.pair) not in seen
    ]
    if not held_out or count + len(held_out) < _MIN_TEXTS:
        raise UnsupportedError(
            f"A tune needs {_MIN_TEXTS} different texts or queries, to hold some out for the "
            "validation. Give data.path a larger file."
        )
    return shuffled[:count], held_out


def in_file_order(drawn: list[Drawn]) -> list[Record]:
    return [item.record for item in sorted(drawn, key=lambda item: item.place)]
