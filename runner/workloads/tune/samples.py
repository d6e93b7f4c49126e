"""Parts the texts: some for the search, and others that only the proof sees."""

import hashlib
import heapq
from collections.abc import Iterable

from runner.errors import UnsupportedError
from runner.inputs.texts import Record, Texts
from runner.job import Data

LEAST = 4
_MOST, _MOST_FOR_SEARCH, _SEARCH_SHARE = 20_000, 512, 0.2

# A text's rank in a seeded shuffle, its place in the file, and the text.
Drawn = tuple[bytes, int, Record]


def split(
    records: Iterable[Record], seed: int, calibrates: bool
) -> tuple[list[Drawn], list[Drawn]]:
    """Both in random order, so that any first part is a fair sample. A repeat counts once."""
    drawn: dict[bytes, Drawn] = {}
    for place, record in enumerate(records):
        rank = hashlib.blake2b(f"{seed} {record.text}".encode(), digest_size=12).digest()
        drawn.setdefault(rank, (rank, place, record))
        if len(drawn) >= 2 * _MOST:
            drawn = {one[0]: one for one in heapq.nsmallest(_MOST, drawn.values())}
    shuffled = sorted(drawn.values())[:_MOST]
    count = min(_MOST_FOR_SEARCH, max(2, round(len(shuffled) * _SEARCH_SHARE)))
    # The default int8 recipe of encoders is calibrated on the built-in prompts.
    seen = {record.text for record in Texts(Data(), "prompts.txt")} if calibrates else set()
    unseen = [one for one in shuffled[count:] if one[2].text not in seen]
    if count + len(unseen) < LEAST:
        raise UnsupportedError(
            f"A tune needs {LEAST} different texts or more, to keep some from the search for the "
            "proof. Give data.path a larger file."
        )
    return shuffled[:count], unseen


def in_file_order(drawn: list[Drawn]) -> list[Record]:
    return [record for _, _, record in sorted(drawn, key=lambda one: one[1])]
