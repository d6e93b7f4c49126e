"""Checkpoints that were published quantized: GPTQ, AWQ, compressed-tensors and FP8.

Only `weights`, `layouts` and `matrix` import torch.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

from runner.errors import UnsupportedError
from runner.models.files import FetchError, Files
from runner.models.published.config import GPTQ, READERS, Quantization, Section

METHODS = tuple(READERS)
# Where AutoGPTQ and AutoAWQ used to keep the config. ONNX repositories have other files so named.
_OWN_FILES = ("quantize_config.json", "quant_config.json")
_THEIR_KEYS = {"bits", "w_bit", "group_size", "q_group_size", "desc_act"}


def saved_config(files: Files) -> tuple[str, dict[str, Any]]:
    """Returns what messages call the quantization config, and its values: none for floats."""
    config = files.saved_config | (files.model.config or {})
    places = {key: config.get(key) for key in ("quantization_config", "compression_config")}
    if isinstance(text := config.get("text_config"), dict):
        places["text_config.quantization_config"] = text.get("quantization_config")
    for key, values in places.items():
        if values and not isinstance(values, dict):
            raise UnsupportedError(f"The checkpoint's {key} is no mapping. Download it again.")
        if values:
            return f"{key}.", _with_method(values)
    return _in_its_own_file(files) if files.generates and not files.model.file else ("", {})


@functools.lru_cache(maxsize=2)  # since each look may wait for a Hub that is out of reach
def _in_its_own_file(files: Files) -> tuple[str, dict[str, Any]]:
    for name in _OWN_FILES:
        with contextlib.suppress(FetchError):  # offline, it would be in the cache
            if (values := files.read_json(name)).keys() & _THEIR_KEYS:
                return f"{name}'s ", _with_method(values)
    return "", {}


def is_published(files: Files) -> bool:
    """It does not judge the config, since a server may well run what we cannot."""
    return saved_config(files)[1].get("quant_method") in METHODS


def of(files: Files) -> Quantization | None:
    """None for floats, and for a library that transformers runs. Raises UnsupportedError."""
    if files.model.random_weights or not is_published(files):
        return None
    place, values = saved_config(files)
    method = values["quant_method"]
    return READERS[method](Section(method, place, values))


def gptq_weights(files: Files) -> Path | None:
    """The file of weights under the name that AutoGPTQ gives it."""
    _, config = saved_config(files)
    if config.get("quant_method") != GPTQ:
        return None
    usual = f"gptq_model-{config.get('bits')}bit-{config.get('group_size')}g"
    name = Path(str(config.get("model_file_base_name") or usual)).name
    return files.first_of(f"{name}.safetensors", f"{name}.bin")


def _with_method(values: dict[str, Any]) -> dict[str, Any]:
    """The oldest configs name no method."""
    if method := values.get("quant_method") or values.get("method"):
        return values | {"quant_method": str(method).lower()}
    if "zero_point" in values:
        return values | {"quant_method": "awq"}
    return values | {"quant_method": "gptq"} if values.keys() & _THEIR_KEYS else values
