"""precision.recipe=bitsandbytes: int8, NF4 and FP4, made while transformers loads the model."""

import importlib
import logging
from dataclasses import dataclass
from typing import Any, ClassVar

from runner.backends.base import Harness, Setting, Target
from runner.backends.scheme import EAGER, Formats, TorchScheme
from runner.system import hub_kernels

_CAST_LOGGER = logging.getLogger("bitsandbytes.autograd._functions")


@dataclass(frozen=True)
class BitsAndBytes(TorchScheme):
    double_quant: bool | None = None

    formats: ClassVar[Formats] = {EAGER: ("int8", "nf4", "fp4")}
    packages = ("accelerate", "bitsandbytes")
    takes_device_map = True

    @property
    def keys(self) -> list[str]:
        return [] if self.format == "int8" else self.all_keys

    def saved_format(self, saved: dict[str, Any]) -> str | None:
        if saved.get("load_in_4bit"):
            return str(saved.get("bnb_4bit_quant_type", "fp4"))
        return "int8" if saved.get("load_in_8bit") else None

    def cannot_convert(self, harness: Harness) -> str | None:
        saved = harness.checkpoint.saved_quantization
        double = bool(saved.get("bnb_4bit_use_double_quant"))
        if saved.get("load_in_4bit") and self.double_quant not in (None, double):
            return (
                f"The checkpoint was saved with double_quant={double}. "
                "Unset precision.double_quant."
            )
        return None

    def candidates(self, target: Target) -> list[Setting]:
        has_int8 = target.is_cuda and target.mode == "generate"
        names = ("int8", "nf4") if has_int8 else ("nf4",)
        return [self.setting(name, -3, Setting.SAVES_MEMORY) for name in names]

    @property
    def bytes_per_weight(self) -> float:
        if self.format == "int8":
            return 1
        # Each 64 weights have a scale of 4 bytes, or of about 1 under double quantization.
        return 0.516 if self.double_quant else 0.5625

    def import_libraries(self) -> None:
        import_bitsandbytes()

    def load_options(self, harness: Harness, dtype: Any) -> dict[str, Any]:
        from transformers import BitsAndBytesConfig

        options: dict[str, Any] = {"device_map": {"": harness.device.name}}
        if harness.checkpoint.saved_quantization:
            return options
        if self.format == "int8":
            return options | {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
        # PEFT trains a classifier's head whole, which takes floats.
        is_classifier = harness.checkpoint.head == "SequenceClassification"
        trains_head = is_classifier and harness.job.workload.mode == "train"
        config = BitsAndBytesConfig(
            llm_int8_skip_modules=["classifier", "score"] if trains_head else None,
            load_in_4bit=True,
            bnb_4bit_quant_type=self.format,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=bool(self.double_quant),
        )
        return options | {"quantization_config": config}

    def convert(self, model: Any, harness: Harness) -> None:
        """Makes the layers compute as the job asks, whatever the checkpoint was saved with."""
        from runner.models import memory

        dtype = memory.weights_dtype(harness.job, harness.device.compute_dtype)
        # On a CPU with AVX-512 bf16, bitsandbytes moves to a fused kernel at the first call. That
        # kernel computes in bf16, undoes double quantization, and takes only some shapes.
        avoid_fused = self.double_quant or harness.job.precision.compute_dtype not in (None, "bf16")
        for layer in layers(model):
            if state := _state(layer):
                layer.compute_dtype = dtype
                if avoid_fused or state.shape[0] % 32 or state.shape[1] % state.blocksize:
                    layer.support_avx512bf16_for_cpu = False

    def quantized_layers(self, model: Any) -> list[Any]:
        return layers(model)

    def scales(self, model: Any) -> list[Any]:
        scales = []
        for layer in layers(model):
            if state := _state(layer):
                scales += [state.absmax, state.state2.absmax] if state.nested else [state.absmax]
            else:
                scales.append(layer.weight.SCB if layer.weight.SCB is not None else layer.state.SCB)
        return scales

    def observe(self, model: Any) -> dict[str, Any]:
        from runner.system.device import dtype_name

        four_bit = [(layer, state) for layer in layers(model) if (state := _state(layer))]
        if not four_bit:
            return super().observe(model) | {"quantization": "int8"}
        dtypes = set()
        for layer, state in four_bit:
            dtypes.add("bfloat16" if _is_fused(state) else dtype_name(layer.compute_dtype))
        return super().observe(model) | {
            "quantization": four_bit[0][1].quant_type,
            "double_quant": all(state.nested for _, state in four_bit),
            "quantized_compute_dtype": ", ".join(sorted(dtypes)),
        }

    def warnings(self, model: Any) -> list[str]:
        fused = [layer for layer in layers(model) if _is_fused(_state(layer))]
        if all(str(layer.compute_dtype).endswith("bfloat16") for layer in fused):
            return []
        return [
            "On this CPU, bitsandbytes computes 4-bit layers in bfloat16. To hold it to FP32, "
            "set precision.compute_dtype=fp32."
        ]


def import_bitsandbytes() -> None:
    with hub_kernels.withheld_from_bitsandbytes():
        importlib.import_module("bitsandbytes")
    importlib.import_module("transformers.integrations.bitsandbytes")
    _CAST_LOGGER.setLevel(logging.NOTSET)
    _CAST_LOGGER.addFilter(_only_once)


def layers(model: Any) -> list[Any]:
    return [
        module
        for module in model.modules()
        if type(module).__name__ in ("Linear4bit", "Linear8bitLt")
        and type(module).__module__.startswith("bitsandbytes")  # peft's wrappers have these names
        and not module.weight.is_floating_point()
    ]


def four_bit_layer(weight: Any, bias: Any, kind: str) -> Any:
    """Builds a layer from weights that are loaded already."""
    import bitsandbytes.nn as bnb
    import torch

    layer = bnb.Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type=kind, device="meta")
    layer.weight = bnb.Params4bit(weight.detach().cpu(), quant_type=kind, module=layer)
    layer.bias = bias if bias is None else torch.nn.Parameter(bias.detach().clone(), False)
    layer.support_avx512bf16_for_cpu = False  # that kernel takes only some shapes
    return layer.to(weight.device)


def _only_once(_: logging.LogRecord) -> bool:
    """int8 warns at each call of each layer that it casts its input to fp16, inside the timing."""
    _CAST_LOGGER.setLevel(logging.ERROR)  # cheaper than dropping records once they are made
    return True


def _is_fused(state: Any) -> bool:
    return bool(getattr(state, "packing_format_for_cpu", False))


def _state(layer: Any) -> Any:
    """A 4-bit layer's scales and shape. An int8 layer has none."""
    return getattr(layer.weight, "quant_state", None)
