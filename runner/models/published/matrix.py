"""One quantized matrix, in the same form whatever its file's layout."""

from dataclasses import dataclass

import torch

from runner.models.published.config import Layout

_BLOCK_SIZES = (128, 64, 32)  # that the kernels take


@dataclass
class Matrix:
    """A weight is (level - zero) x scale, with the zero and the scale of its group of inputs."""

    layout: Layout
    levels: torch.Tensor  # outputs x inputs: signed in int8, or in FP8
    scales: torch.Tensor  # outputs x groups, in FP32
    zeros: torch.Tensor | None  # as `scales`, in int8. None where all are 0
    group_size: int  # the last group may be shorter
    order: torch.Tensor | None = None  # the input that each column multiplies
    # Of activations that are rounded with a calibrated scale.
    input_scale: torch.Tensor | None = None
    input_zero: torch.Tensor | None = None

    @property
    def block_size(self) -> int | None:
        """The largest of the kernels' blocks that lies within one group."""
        fitting = (size for size in _BLOCK_SIZES if self.group_size % size == 0)
        return next(fitting, _BLOCK_SIZES[-1] if self.scales.shape[1] == 1 else None)

    def in_blocks(self, size: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The scales and the zeros of each block of `size`, in rows that are padded to `width`."""
        groups = torch.arange(0, width, size) // self.group_size
        groups = groups.clamp(max=self.scales.shape[1] - 1)
        scales = self.scales[:, groups]
        if self.zeros is None:
            return scales, torch.zeros_like(scales, dtype=torch.int8)
        return scales, self.zeros[:, groups]

    def in_order_of(self, other: "Matrix") -> torch.Tensor | None:
        """The levels with their columns as `other` has them, unless that would break a group."""
        if self.order is None and other.order is None:
            return self.levels
        inputs = torch.arange(self.levels.shape[1])
        columns = inputs if self.order is None else self.order.argsort()
        if other.order is not None:
            columns = columns[other.order]
        keeps_groups = torch.equal(columns // self.group_size, inputs // self.group_size)
        return self.levels[:, columns] if keeps_groups else None

    def floats(self) -> torch.Tensor:
        """In FP32, which holds every product of a level and a 16-bit scale exactly."""
        weight = self.levels.float()
        for group, columns in enumerate(weight.split(self.group_size, 1)):
            if self.zeros is not None:
                columns -= self.zeros[:, group, None]
            columns *= self.scales[:, group, None]
        return weight if self.order is None else weight[:, self.order.argsort()]
