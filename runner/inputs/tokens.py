"""A row of tokens, and a padded batch of such rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Row(NamedTuple):
    """What the model sees at once. An input may take several, such as a context's windows."""

    ids: list[int]
    types: list[int] | None = None  # which text of a pair each token belongs to
    is_truncated: bool = False

    @property
    def length(self) -> int:
        return len(self.ids)


def collate(rows: Sequence[Row], pad_id: int, has_types: bool) -> dict[str, np.ndarray]:
    """Pads on the right."""
    shape = len(rows), max(row.length for row in rows)
    ids = np.full(shape, pad_id, np.int64)
    mask, types = np.zeros_like(ids), np.zeros_like(ids)
    for index, row in enumerate(rows):
        ids[index, : row.length] = row.ids
        mask[index, : row.length] = 1
        types[index, : row.length] = row.types or 0
    arrays = {"input_ids": ids, "attention_mask": mask}
    if has_types:
        arrays["token_type_ids"] = types
    return arrays
