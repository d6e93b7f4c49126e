"""Chooses a kernel for scaled dot-product attention, and reads back which one ran."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.errors import UnsupportedError, one_line

KERNELS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_NO_KERNEL = ("No available kernel", "No viable backend")
_sdpa = torch.nn.functional.scaled_dot_product_attention


def implementation(name: str) -> str | None:
    """Returns the `attn_implementation` that transformers needs to use this kernel."""
    return None if name == "auto" else "eager" if name == "eager" else "sdpa"


@contextlib.contextmanager
def only(name: str) -> Iterator[None]:
    """Disables the other kernels, so that no fallback is reported under this one's name."""
    if name not in KERNELS:
        yield
        return
    # PyTorch gives its reasons as warnings, and then raises an error that has none.
    with warnings.catch_warnings(record=True) as caught, sdpa_kernel(KERNELS[name]):
        warnings.simplefilter("default", UserWarning)  # each once, not at every layer
        try:
            yield
        except RuntimeError as error:
            if not any(phrase in str(error) for phrase in _NO_KERNEL):
                raise
            texts = (str(warning.message).partition(" (Triggered")[0] for warning in caught)
            reasons = " ".join(text for text in texts if "runtime disabled" not in text)
            raise UnsupportedError(
                f"The {name} kernel cannot take these inputs. Change the precision, or use "
                f"optimization.attention=auto. ({one_line(Exception(reasons or error))})"
            ) from error


def check(name: str, device: str, dtype: torch.dtype) -> None:
    """Refuses a kernel that cannot take this device or dtype, before any weights load."""
    if name in ("efficient", "cudnn") and not device.startswith("cuda"):
        raise UnsupportedError(f"The {name} kernel needs CUDA. On the CPU, use flash or math.")
    if name in KERNELS:
        with only(name):
            _sdpa(*torch.zeros(3, 1, 1, 8, 64, device=device, dtype=dtype))


@contextlib.contextmanager
def watch(seen: set[str]) -> Iterator[None]:
    """Adds the kernel of each call to `seen`. It is cheap enough to be in a timed call."""
    names = {kernel.value: name for name, kernel in KERNELS.items()}

    def record(query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
        output = _sdpa(query, key, value, *args, **options)
        # Repeats PyTorch's own choice of kernel, on the inputs as autocast cast them.
        inputs = (tensor.to(output.dtype) for tensor in (query, key, value))
        seen.add(names.get(torch._fused_sdp_choice(*inputs, *args, **options), "other"))
        return output

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", record):
        yield


@contextlib.contextmanager
def math_as_sums() -> Iterator[None]:
    """Writes the math kernel's matmuls as sums, which compile to plain loops for one query."""

    def attend(query: Any, key: Any, value: Any, attn_mask: Any = None, **options: Any) -> Any:
        if attn_mask is None or query.shape[2] != 1 or options.get("enable_gqa"):
            return _sdpa(query, key, value, attn_mask, **options)
        scale = options.get("scale") or query.shape[-1] ** -0.5
        scores, mask = (query.float() * key.float()).sum(-1) * scale, attn_mask[:, :, 0]
        is_boolean = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -torch.inf) if is_boolean else scores + mask
        return (scores.softmax(-1)[..., None] * value.float()).sum(2, keepdim=True).to(query.dtype)

    with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attend):
        yield


def named_in(operators: Iterable[str]) -> set[str]:
    """The kernels among the operators of a profile, or of generated code."""
    fused = [operator for operator in operators if "_scaled_dot_product_" in operator]
    return {name for name in KERNELS if any(name in operator for operator in fused)}


def describe(requested: str, seen: set[str]) -> str:
    """Returns `observed.attention`, which is eager for a model that never calls SDPA."""
    ran = ", ".join(sorted(seen)) or "eager"
    if requested not in ("auto", ran):
        raise UnsupportedError(
            f"This model ran {ran} attention, not {requested}. Use optimization.attention=auto."
        )
    return ran
