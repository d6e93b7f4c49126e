"""Loads a published checkpoint into transformers' model: in floats, or in layers of its own."""

import copy
from typing import Any

import torch

from runner.backends.harness import Harness
from runner.backends.pytorch import stored
from runner.errors import JobError, UnsupportedError
from runner.models import memory
from runner.models.published.weights import Weights

_IN_FLOATS = "Use precision=fp32 or bf16, which turns them into floats."


def load(harness: Harness, auto: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns what `auto.from_pretrained(name, **options)` does for a float model.

    Under a scheme, the model is on the CPU and lacks its matrices until `put_layers_in`.
    """
    weights, dtype = Weights(harness.checkpoint), options["dtype"]
    with torch.device("meta"):
        config, trusted = copy.deepcopy(options["config"]), options["trust_remote_code"]
        empty = auto.from_config(config, trust_remote_code=trusted)
    options = {key: options[key] for key in options.keys() - harness.checkpoint.where.keys()}
    options["config"], tensors = empty.config, dict(weights.floats)
    if not harness.scheme:
        tensors |= {key: weights[key].to(dtype) for key in weights if key not in tensors}
        return type(empty).from_pretrained(None, state_dict=tensors, **options)

    gates = {module._apply_gate.__name__ for module in empty.modules() if _is_fused(module)}
    if gates - {"_default_apply_gate"}:
        raise UnsupportedError(f"This model's experts cannot hold quantized weights. {_IN_FLOATS}")
    # A quantized matrix loads as one NaN that is repeated to its shape, which takes no memory.
    for key, parameter in empty.named_parameters(remove_duplicate=False):
        if weights.is_quantized(_module_of(key)):
            tensors[key] = torch.tensor(torch.nan, dtype=dtype).expand(parameter.shape)
    options.pop("device_map", None)
    return type(empty).from_pretrained(None, state_dict=tensors, **options)


def _module_of(key: str) -> str:
    """Of a parameter. For the two that hold all of a layer's experts, it is the first expert's."""
    path, _, name = key.rpartition(".")
    if name in ("gate_up_proj", "down_proj"):
        return f"{path}.0.{name.removeprefix('gate_')}"
    return path if name == "weight" else key


def put_layers_in(model: Any, harness: Harness) -> None:
    """Each of a mixture's experts must have its own modules by now."""
    weights, device = Weights(harness.checkpoint), torch.device(harness.device.name)
    dtype = memory.weights_dtype(harness.job, harness.device.compute_dtype)
    for path, module in list(model.named_modules()):
        if not weights.is_quantized(path):
            continue
        matrix = weights.matrix_of(path)
        levels = matrix.levels.T if weights.is_transposed(path) else matrix.levels
        if levels.shape != module.weight.shape:
            raise JobError(f"The weights of {path} have another shape than its config gives.")
        if type(module) is torch.nn.Linear or weights.is_transposed(path):
            model.set_submodule(path, stored.layer(matrix, module.bias, dtype, device))
        else:  # such as a mixture's router
            module.weight.data = matrix.floats().to(dtype)
    weights.note_float_embeddings(harness.measurement)
    for key, parameter in model.named_parameters():
        if parameter.ndim > 1 and 0 in parameter.stride():
            raise UnsupportedError(f"{key} cannot hold this checkpoint's weights. {_IN_FLOATS}")
    model.to(device)


def _is_fused(module: Any) -> bool:
    """Whether it holds a layer's experts, as transformers 5 has them."""
    return hasattr(module, "_apply_gate")
