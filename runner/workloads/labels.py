"""A classifier's logits as labels, and the user's labels as the model's."""

import re
from collections.abc import Sequence

import numpy as np

from runner.errors import JobError

_BOOLEANS = {"false": 0, "true": 1}


def chosen(logits: np.ndarray, kind: str) -> np.ndarray:
    """A row of flags for each text: the top label, or each label that is over one half."""
    if kind == "multi_label":
        return logits > 0
    return np.asarray(np.arange(logits.shape[1]) == logits.argmax(1)[:, None])


def log_probabilities(logits: np.ndarray, kind: str) -> np.ndarray:
    """Over all labels; where several may hold, over yes and no for each in turn."""
    logits = logits.astype(np.float64)
    if kind == "multi_label":
        return -np.logaddexp(0, np.concatenate([-logits, logits], axis=1))
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def named(flags: np.ndarray, names: Sequence[str]) -> str:
    return ", ".join(name for name, flag in zip(names, flags, strict=True) if flag)


def expected(cells: Sequence[str | None], names: Sequence[str], kind: str) -> np.ndarray:
    """The user's labels as rows of flags. A name wins over an id; a blank cell sets none."""
    by_name = {name.casefold(): index for index, name in enumerate(names)}
    parts = {cell: _split(cell, by_name, kind) for cell in set(cells)}
    words = {word for some in parts.values() for word in some}
    # A model may call its labels "1" to "5". Then 0 to 4 are all ids, and not four names.
    by_id = not words <= set(by_name) and all(_as_id(word, names) is not None for word in words)
    rows = {}
    for cell, some in parts.items():
        rows[cell] = np.zeros(len(names), bool)
        for word in some:
            if len(names) == 1 and _as_id(word, "01") is not None:  # one logit: no or yes
                rows[cell][0] = _as_id(word, "01")
                continue
            index = _as_id(word, names) if by_id else by_name.get(word, _as_id(word, names))
            if index is None:
                raise JobError(
                    f"The label '{word[:40]}' is not one of the model's. Use the ids 0 to "
                    f"{len(names) - 1}, or the names {', '.join(names[:30])}."
                )
            rows[cell][index] = True
    return np.array([rows[cell] for cell in cells])


def _split(cell: str | None, by_name: dict[str, int], kind: str) -> list[str]:
    cell = (cell or "").casefold()
    whole = kind != "multi_label" or cell in by_name
    words = [cell] if whole else [word.strip(" []'\"") for word in re.split("[,;|]", cell)]
    return [re.sub(r"^(\d+)\.0+$", r"\1", word) for word in words if word]


def _as_id(word: str, names: Sequence[str]) -> int | None:
    index = int(word) if re.fullmatch("[0-9]{1,9}", word) else _BOOLEANS.get(word)
    return index if index is not None and index < len(names) else None
