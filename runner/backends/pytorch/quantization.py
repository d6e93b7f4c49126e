"""int8, NF4 and FP4: what to ask for, and what a loaded model holds."""

import importlib
import logging
from typing import Any

import torch
import transformers

from runner.backends.pytorch.linear import Int8
from runner.errors import UnsupportedError
from runner.job import Precision
from runner.system import hub_kernels
from runner.system.device import dtype_name

_CAST_LOGGER = logging.getLogger("bitsandbytes.autograd._functions")


def import_bitsandbytes() -> None:
    with hub_kernels.withheld_from_bitsandbytes():
        importlib.import_module("bitsandbytes")
    importlib.import_module("transformers.integrations.bitsandbytes")
    _CAST_LOGGER.setLevel(logging.NOTSET)
    _CAST_LOGGER.addFilter(_only_once)


def _only_once(_: logging.LogRecord) -> bool:
    """int8 warns at each call of each layer that it casts its input to fp16, inside the timing."""
    _CAST_LOGGER.setLevel(logging.ERROR)  # cheaper than dropping records once they are made
    return True


def check_saved(precision: Precision, saved: dict[str, Any]) -> None:
    """Refuses to run a checkpoint that was saved quantized under any other precision."""
    if not saved:
        return
    if not (saved.get("load_in_4bit") or saved.get("load_in_8bit")):
        raise UnsupportedError(
            f"The checkpoint holds {saved.get('quant_method')} weights, which cannot run here. "
            "Use a plain or bitsandbytes checkpoint."
        )
    stored = saved.get("bnb_4bit_quant_type", "fp4") if saved.get("load_in_4bit") else "int8"
    if stored != precision.format:
        raise UnsupportedError(
            f"The checkpoint holds {stored} weights, so it cannot run as {precision.format}. Use "
            f"precision={stored}, and name an unquantized baseline with baseline.model.name."
        )
    double = bool(saved.get("bnb_4bit_use_double_quant"))
    if stored != "int8" and precision.double_quant not in (None, double):
        raise UnsupportedError(
            f"The checkpoint was saved with double_quant={double}. Unset precision.double_quant."
        )


def settings(precision: Precision, dtype: torch.dtype) -> Any:
    if precision.format == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=precision.format,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=bool(precision.double_quant),
    )


def four_bit_layer(weight: torch.Tensor, bias: Any, kind: str) -> torch.nn.Module:
    """Builds a bitsandbytes layer from weights that are already loaded."""
    import bitsandbytes.nn as bnb

    layer = bnb.Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type=kind, device="meta")
    layer.weight = bnb.Params4bit(weight.detach().cpu(), quant_type=kind, module=layer)
    layer.bias = bias if bias is None else torch.nn.Parameter(bias.detach().clone(), False)
    layer.support_avx512bf16_for_cpu = False  # that kernel takes only some shapes
    return layer.to(weight.device)


def layers(model: torch.nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt")
        and not module.get_parameter("weight").is_floating_point()
    ]


def bind(model: torch.nn.Module, precision: Precision, dtype: torch.dtype) -> None:
    """Makes the layers compute as the job asks, whatever the checkpoint was saved with."""
    # On a CPU with AVX-512 bf16, bitsandbytes moves to a fused kernel at the first call. That
    # kernel computes in bf16, undoes double quantization, and takes only some shapes.
    avoid_fused = precision.double_quant or (precision.compute_dtype and dtype != torch.bfloat16)
    for layer in layers(model):
        if state := _state(layer):
            layer.compute_dtype = dtype
            if avoid_fused or state.shape[0] % 32 or state.shape[1] % state.blocksize:
                layer.support_avx512bf16_for_cpu = False


def observe(model: torch.nn.Module) -> dict[str, Any]:
    if count := sum(isinstance(module, Int8) for module in model.modules()):
        return {"quantized_layers": count, "quantization": "int8", "recipe": "weight_only"}
    converted = layers(model)
    if not converted:
        return {"quantized_layers": 0}
    four_bit = [(layer, state) for layer in converted if (state := _state(layer))]
    if not four_bit:
        return {"quantized_layers": len(converted), "quantization": "int8"}
    dtypes = {
        torch.bfloat16 if getattr(state, "packing_format_for_cpu", False) else layer.compute_dtype
        for layer, state in four_bit
    }
    return {
        "quantized_layers": len(converted),
        "quantization": four_bit[0][1].quant_type,
        "double_quant": all(state.nested for _, state in four_bit),
        "quantized_compute_dtype": ", ".join(sorted(map(dtype_name, dtypes))),
    }


def scales(model: torch.nn.Module) -> list[torch.Tensor]:
    """The quantization state, which is not among the parameters."""
    tensors = [t for m in model.modules() if isinstance(m, Int8) for t in (m.rows, m.columns)]
    for layer in layers(model):
        if state := _state(layer):
            tensors += [state.absmax, state.state2.absmax] if state.nested else [state.absmax]
        else:
            tensors.append(layer.weight.SCB if layer.weight.SCB is not None else layer.state.SCB)
    return tensors


def count_parameters(model: torch.nn.Module) -> tuple[int, int, int]:
    """Returns the counts of quantized, all and embedding parameters."""
    tables = {id(m.weight): m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    quantized = (weight for weight in model.parameters() if not weight.is_floating_point())
    return (
        sum(map(count_values, quantized)),
        sum(map(count_values, model.parameters())),
        sum(map(count_values, tables.values())),
    )


def count_values(parameter: torch.Tensor) -> int:
    """A 4-bit parameter packs two values in a byte."""
    state = getattr(parameter, "quant_state", None)
    return int(torch.Size(state.shape).numel()) if state else parameter.numel()


def _state(layer: Any) -> Any:
    return getattr(layer.weight, "quant_state", None)
