"""The recipe `rotated`: int8 weights with one scale a row, which a plain integer product can use.

One scale cannot serve values of very different sizes. As in QuaRot, each group of input channels is
first mixed by a Hadamard matrix, in the weights and in the activations. That spreads an outlier
over its group, and in floats it changes nothing.
"""

import math
from dataclasses import dataclass

import torch

_GROUP = 32


@dataclass
class Rotated:
    levels: torch.Tensor  # outputs x inputs, in int8
    scales: torch.Tensor  # one for each output
    rotation: torch.Tensor  # for each group of inputs


def quantize(weight: torch.Tensor, bits: int) -> Rotated:
    rotation = torch.ones(1, 1)
    while len(rotation) < math.gcd(weight.shape[1], _GROUP):
        rotation = torch.kron(rotation, torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2))
    mixed = (weight.reshape(-1, len(rotation)) @ rotation).view(weight.shape)
    scales = mixed.abs().amax(1) / (2 ** (bits - 1) - 1)
    levels = mixed.div_(scales[:, None]).nan_to_num_().round_().to(torch.int8)
    return Rotated(levels, scales, rotation)
