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
from runner.backends.pytorch import linear, packed, quantization
from runner.errors import RefusedError, UnsupportedError, suggest
from runner.job import Attention, Format
from runner.schemes import bnb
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
        # A copy of that function would still call the original model.
        raise RefusedError("This model is wrapped or compiled already. Pass the plain one.")
    if precision == "int10":
        raise UnsupportedError("Only optimization=native has int10. Use runner.load, or int8 here.")
    _check_choice("precision", precision or "fp32", Format)
    _check_choice("attention", attention, Attention)
    if bnb.layers(model) and (precision or compile):
        raise UnsupportedError("This model is quantized already. Pass one with float weights.")
    if compile and precision in ("nf4", "fp4"):
        raise UnsupportedError("bitsandbytes layers are not compiled. Use int8, or compile=False.")
    dtype = DTYPES.get(precision or "")
    weight = next((w for w in model.parameters() if w.is_floating_point()), torch.empty(0))
    kernels.check(attention, str(weight.device), dtype or weight.dtype)
    optimized = _copy(model, dtype)
    if precision in packed.FORMATS:
        packed.convert(optimized, precision)
    elif precision in ("nf4", "fp4"):
        linear.replace(optimized, functools.partial(bnb.four_bit_layer, kind=precision))
    if precision and not dtype and not quantization.count_parameters(optimized)[0]:
        raise UnsupportedError(f"{precision} converted no layer of this model. Use fp16 or bf16.")
    _choose_attention(optimized, attention)
    if compile:
        compilation.Compilation(optimized, attention)

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if precision in ("fp32", "tf32"):
                stack.enter_context(tf32_arithmetic(weight.device, precision == "tf32"))
            if compile:
                stack.enter_context(compilation.settings())
            stack.enter_context(kernels.only(attention))
            stack.enter_context(torch.no_grad())
            yield

    with settings():  # raises now, not at the first call, if a setting is unsupported
        _bind(optimized, settings, dtype)
    yield optimized


def _check_choice(key: str, value: str, choices: Any) -> None:
    if value not in (valid := typing.get_args(choices)):
        raise RefusedError(f"Unknown {key} {value!r}. {suggest(str(value), valid)}")


def _copy(model: Any, dtype: torch.dtype | None) -> Any:
    """Casts only the state dict, so tables such as rotary frequencies keep their dtype."""
    fp32_modules = getattr(model, "_keep_in_fp32_modules", None) if dtype == torch.float16 else None
    copies: dict[int, Any] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and not tensor.is_floating_point():
            copies[id(tensor)] = tensor
        elif isinstance(tensor, torch.Tensor):
            target = torch.float32 if set(fp32_modules or ()) & set(name.split(".")) else dtype
            is_weight = isinstance(tensor, torch.nn.Parameter)
            new = tensor.detach().to(target or tensor.dtype, copy=not is_weight)
            copies[id(tensor)] = torch.nn.Parameter(new, requires_grad=False) if is_weight else new
    return copy.deepcopy(model, copies).eval()


def _choose_attention(optimized: Any, name: str) -> None:
    implementation = kernels.implementation(name)
    if not hasattr(optimized, "set_attn_implementation"):
        if name == "eager":
            raise UnsupportedError("Only a transformers model has eager attention. Use math.")
    elif implementation:
        with contextlib.suppress(ValueError):
            optimized.set_attn_implementation(implementation)
        if optimized.config._attn_implementation != implementation:
            raise UnsupportedError(
                f"This model cannot change to {name} attention. Load it with "
                f"attn_implementation='{implementation}', or use attention='auto'."
            )


def _bind(optimized: Any, settings: Callable[[], Any], dtype: torch.dtype | None) -> None:
    inside = False

    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype) if dtype and is_float else value

    def bound(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if inside:  # `generate` calls `forward` at each step
                return method(*args, **kwargs)
            try:
                inside = True
                with settings():
                    return method(*map(cast, args), **{k: cast(v) for k, v in kwargs.items()})
            finally:
                inside = False

        return call

    for name in ("forward", "generate"):
        if hasattr(optimized, name):
            setattr(optimized, name, bound(getattr(optimized, name)))
