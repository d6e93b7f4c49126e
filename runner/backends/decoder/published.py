"""Gives a decoder's matrices the blocks that a published checkpoint holds."""

import functools

import torch

from runner.backends.decoder.blocks import Blocks
from runner.backends.decoder.linear import Linear
from runner.backends.decoder.parts import Decoder
from runner.backends.harness import Harness
from runner.models.published.matrix import Matrix
from runner.models.published.weights import Weights


def attach(decoder: Decoder, source: Harness) -> None:
    """Each matrix is read only when its turn comes."""
    weights = Weights(source.checkpoint)
    weights.note_float_embeddings(source.measurement)

    def read(linear: Linear) -> Blocks | None:
        paths = [path for path in linear.sources if weights.is_quantized(path)]
        matrices = [weights.matrix_of(path) for path in paths]
        if paths == linear.sources and (blocks := stacked(matrices)):
            return blocks
        source.measurement.observed["dequantized"] = True
        source.warn(
            "The engine's kernels need groups of a multiple of 32 inputs, and one order of the "
            "inputs for layers that read the same. Matrices that lack these were turned into "
            "floats, so the memory and the speed are not the quantized model's."
        )
        return None

    for linear in decoder.matrices:
        if any(map(weights.is_quantized, linear.sources)):
            linear.rounded = functools.partial(read, linear)


def stacked(matrices: list[Matrix]) -> Blocks | None:
    """In the smallest of their blocks and the widest of their types, which changes no weight."""
    size = min(matrix.block_size or 0 for matrix in matrices)
    finest = min(matrices, key=lambda matrix: matrix.group_size)
    ordered = [own for matrix in matrices if (own := matrix.in_order_of(finest)) is not None]
    if not size or len(ordered) < len(matrices):
        return None
    bits = max(matrix.layout.bits for matrix in matrices)
    levels = torch.cat(ordered)
    levels = torch.nn.functional.pad(levels, (0, -levels.shape[1] % size))
    parts = zip(*(matrix.in_blocks(size, levels.shape[1]) for matrix in matrices), strict=True)
    scales, zeros = map(torch.cat, parts)
    middle = 2 ** (bits - 1)
    levels = (levels.view(torch.uint8) + middle).unflatten(1, (-1, size))
    packed = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
    unsigned_zeros = zeros.view(torch.uint8) + middle if zeros.any() else None
    return Blocks(packed, scales, bits, size, unsigned_zeros, finest.order)
