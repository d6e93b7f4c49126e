"""`runner.optimize`: a faster copy of a model that the user already holds."""

import contextlib
import copy
import functools
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.backends.compiled import compilation
from runner.backends.pytorch import attention as kernels
from runner.backends.pytorch import linear, quantization
from runner.errors import RefusedError, UnsupportedError, suggest
from runner.job import Attention, Format
from runner.system.device import DTYPES, tf32_arithmetic


@contextlib.contextmanager
def optimize(
    model: Any, precision: str | None = None, attention: str = "auto", compile: bool = False
) -> Iterator[Any]:
    """Yields a copy of `model` for inference, whose `forward` and `generate` have these settings.

    The copy shares the weights that it does not convert. Its settings hold during its own calls
    alone, so `model` runs as before, inside the block too. None keeps the model's precision.
    """
    if not isinstance(model, torch.nn.Module):
        raise RefusedError(f"optimize takes a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(vars(model).get("forward"), types.FunctionType):
        # A copy of that function would still call the first model.
        raise RefusedError("This model is wrapped or compiled already. Pass the plain one.")
    _check_choice("precision", precision or "fp32", Format)
    _check_choice("attention", attention, Attention)
    if quantization.layers(model) and (precision or compile):
        raise UnsupportedError("This model is quantized already. Pass one with float weights.")
    if compile and precision in ("nf4", "fp4"):
        raise UnsupportedError("bitsandbytes layers are not compiled. Use int8, or compile=False.")
    dtype = DTYPES.get(precision or "")
    first = next((w for w in model.parameters() if w.is_floating_point()), torch.empty(0))
    kernels.check(attention, str(first.device), dtype or first.dtype)
    fast = _copy(model, dtype)
    if precision == "int8":
        linear.replace(fast, linear.Int8)
    elif precision in ("nf4", "fp4"):
        linear.replace(fast, functools.partial(quantization.four_bit_layer, kind=precision))
    if precision and not dtype and not quantization.observe(fast)["quantized_layers"]:
        raise UnsupportedError(f"{precision} converted no layer of this model. Use fp16 or bf16.")
    _choose_attention(fast, attention)
    if compile:
        compilation.check_compiler()
        compilation.Compilation(fast, attention)

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if precision in ("fp32", "tf32"):
                stack.enter_context(tf32_arithmetic(first.device, precision == "tf32"))
            if compile:
                stack.enter_context(compilation.settings())
            stack.enter_context(kernels.only(attention))
            stack.enter_context(torch.no_grad())
            yield

    with settings():  # refuses now what cannot be set
        _bind(fast, settings, dtype)
    yield fast


def _check_choice(key: str, value: str, choices: Any) -> None:
    if value not in typing.get_args(choices):
        raise RefusedError(
            f"Unknown {key} {value!r}. {suggest(str(value), typing.get_args(choices))}"
        )


def _copy(model: Any, dtype: torch.dtype | None) -> Any:
    """Converts what a checkpoint would hold. Tables such as rotary frequencies stay as they are."""
    kept = getattr(model, "_keep_in_fp32_modules", None) if dtype == torch.float16 else None
    copies: dict[int, Any] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
            copies[id(tensor)] = tensor
        elif isinstance(tensor, torch.Tensor):
            wanted = torch.float32 if set(kept or ()) & set(name.split(".")) else dtype
            is_weight = isinstance(tensor, torch.nn.Parameter)
            new = tensor.detach().to(wanted or tensor.dtype, copy=not is_weight)
            copies[id(tensor)] = torch.nn.Parameter(new, requires_grad=False) if is_weight else new
    return copy.deepcopy(model, copies).eval()


def _choose_attention(fast: Any, name: str) -> None:
    wanted = kernels.implementation(name)
    if not hasattr(fast, "set_attn_implementation"):
        if name == "eager":
            raise UnsupportedError("Only a transformers model has eager attention. Use math.")
    elif wanted:
        with contextlib.suppress(ValueError):
            fast.set_attn_implementation(wanted)
        if fast.config._attn_implementation != wanted:
            raise UnsupportedError(
                f"This model cannot change to {name} attention. Load it with "
                f"attn_implementation='{wanted}', or use attention='auto'."
            )


def _bind(fast: Any, settings: Callable[[], Any], dtype: torch.dtype | None) -> None:
    inside = False

    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype) if dtype and is_float else value

    def bound(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*given: Any, **named: Any) -> Any:
            nonlocal inside
            if inside:  # `generate` calls `forward` at each step
                return method(*given, **named)
            try:
                inside = True
                with settings():
                    return method(*map(cast, given), **{k: cast(v) for k, v in named.items()})
            finally:
                inside = False

        return call

    for name in ("forward", "generate"):
        if hasattr(fast, name):
            setattr(fast, name, bound(getattr(fast, name)))
