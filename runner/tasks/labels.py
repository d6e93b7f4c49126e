"""Matches the user's labels to a classifier's."""

import re
from collections.abc import Sequence

import numpy as np

from runner.errors import JobError

_BOOLEANS = {"false": 0, "true": 1}
_LISTED = 10


def parse(cells: Sequence[str | None], names: Sequence[str], kind: str) -> list[np.ndarray]:
    """Returns the labels as rows of flags. A name wins over an id; a blank cell sets none."""
    by_name = {name.casefold(): index for index, name in enumerate(names)}
    parts = {cell: _split(cell, by_name, kind) for cell in dict.fromkeys(cells)}
    words = {word for cell_words in parts.values() for word in cell_words}
    # A model may call its labels "1" to "5". Then 0 to 4 are all ids, and not four names.
    by_id = not words <= set(by_name) and all(_as_id(word, names) is not None for word in words)
    rows = {}
    for cell, cell_words in parts.items():
        rows[cell] = np.zeros(len(names), bool)
        for word in cell_words:
            if len(names) == 1 and _as_id(word, "01") is not None:  # one logit: no or yes
                rows[cell][0] = _as_id(word, "01")
                continue
            index = _as_id(word, names) if by_id else by_name.get(word, _as_id(word, names))
            if index is None:
                raise JobError(
                    f"The label '{word[:40]}' is not one of the model's. Use the ids 0 to "
                    f"{len(names) - 1}, or the names {_listed(names)}."
                )
            rows[cell][index] = True
    return [rows[cell] for cell in cells]


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:_LISTED])
    return shown if len(names) <= _LISTED else f"{shown} and {len(names) - _LISTED:,} more"


def _split(cell: str | None, by_name: dict[str, int], kind: str) -> list[str]:
    cell = (cell or "").casefold()
    whole = kind != "multi_label" or cell in by_name
    words = [cell] if whole else [word.strip(" []'\"") for word in re.split("[,;|]", cell)]
    return [re.sub(r"^(\d+)\.0+$", r"\1", word) for word in words if word]


def _as_id(word: str, names: Sequence[str]) -> int | None:
    index = int(word) if re.fullmatch("[0-9]{1,9}", word) else _BOOLEANS.get(word)
    return index if index is not None and index < len(names) else None
