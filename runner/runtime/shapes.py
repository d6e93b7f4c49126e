"""Pads batches of texts to a few shapes, for a model that records a CUDA graph for each."""

from dataclasses import dataclass

import numpy as np

from runner.models import padding
from runner.tasks.encoding import EncoderTask
from runner.tasks.forward import Arrays

_WIDTH_MULTIPLE = 8  # the attention kernels take a mask whose rows are aligned so


@dataclass(frozen=True, eq=False)
class Shapes:
    task: EncoderTask
    batch_size: int | None
    token_budget: int

    def width(self, length: int) -> int:
        """Rounds up, but never to a length at which the model would give another answer."""
        length = max(1, length)  # an empty text is given a token
        width = min(_rounded(length, 4, _WIDTH_MULTIPLE), self.task.max_length)
        key = padding.batch_key(self.task.checkpoint.config)
        return width if width > length and key(width) == key(length) else length

    def of(self, lengths: list[int]) -> tuple[int, int]:
        """The rows and the width of a batch. A full one gets no more rows."""
        width = self.width(max(lengths))
        full = self.batch_size or max(1, self.token_budget // width)
        return max(len(lengths), min(_rounded(len(lengths), 2), full)), width

    def pad(self, arrays: Arrays, rows: int, width: int) -> Arrays:
        """Repeats the last text, since a row with no token would pool to NaN."""
        padded = {}
        for name, array in arrays.items():
            value = self.task.checkpoint.config.pad_token_id if name == "input_ids" else 0
            wide = np.pad(array, ((0, 0), (0, width - array.shape[1])), constant_values=value)
            padded[name] = np.pad(wide, ((0, rows - len(array)), (0, 0)), mode="edge")
        return padded


def _rounded(size: int, sizes_per_doubling: int, least_step: int = 1) -> int:
    """Rounds up. With 4 sizes for each doubling, those after 64 are 80, 96, 112, 128, 160."""
    power_of_two = 1 << (size.bit_length() - 1)
    step = max(least_step, power_of_two // sizes_per_doubling)
    return -(-size // step) * step
