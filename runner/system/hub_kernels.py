"""Kernels that libraries fetch from the Hub. They are off unless the user asks for them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest import mock

from runner.errors import JobError, one_line

VARIABLE = "USE_HUB_KERNELS"


def are_asked_for() -> bool:
    """Takes the words that transformers does. Unset, it would mean yes there."""
    return os.environ.get(VARIABLE, "").lower() in ("1", "on", "true", "y", "yes")


def apply(model: Any) -> None:
    """Swaps them into a transformers model. Call it outside any timing, since it downloads."""
    try:
        model.use_kernels = True
    except Exception as error:
        raise JobError(
            f"Cannot load kernels from the Hub. Unset {VARIABLE}, or check your connection and "
            f"the package 'kernels'. ({one_line(error, 200)})"
        ) from error


@contextlib.contextmanager
def withheld_from_bitsandbytes() -> Iterator[None]:
    """On a CPU with AVX-512 bf16, its import fetches a kernel whatever the variable says."""
    if are_asked_for() or "bitsandbytes" in sys.modules or not find_spec("kernels"):
        yield
        return
    with mock.patch("kernels.get_kernel", return_value=SimpleNamespace(gemm_4bit_forward=None)):
        yield


def loaded() -> str:
    """Names each kernel that this process has loaded, with its commit."""
    kernels: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    names = {
        f"{k.repo_info.repo_id}@{k.repo_info.revision}" if k.repo_info else str(k.metadata.name)
        for k in kernels
    }
    return ", ".join(sorted(names))
