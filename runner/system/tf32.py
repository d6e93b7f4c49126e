"""Switches TF32 on CUDA.

From 2.9 on, PyTorch has two sets of switches, and reading an old one raises where the new ones
disagree with it. Users set either, and the compiler reads both, so both are set here.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def _new_switches() -> list[Any]:
    """The last is the CPU's, which `set_float32_matmul_precision` sets too."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    if not hasattr(cudnn, "conv"):
        return []
    return [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul]


def switch(enabled: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = enabled
    # The old switches leave cuDNN to inherit from `torch.backends.fp32_precision`.
    for operator in _new_switches()[:-1]:
        operator.fp32_precision = "tf32" if enabled else "ieee"


@contextlib.contextmanager
def switched(enabled: bool) -> Iterator[None]:
    """Afterwards, every switch is as the user had it."""
    previous = [(operator, operator.fp32_precision) for operator in _new_switches()]
    for operator, _ in previous:
        operator.fp32_precision = "ieee"  # now the old switches can be read
    matmul = torch.get_float32_matmul_precision()
    try:
        cudnn = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        cudnn = True
    try:
        switch(enabled)
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = cudnn
        for operator, precision in previous:
            operator.fp32_precision = "none"  # a value that was inherited stays so
            if operator.fp32_precision != precision:
                operator.fp32_precision = precision
