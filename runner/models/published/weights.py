"""A published checkpoint's tensors, under the names that its float model has in a file."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from transformers.modeling_utils import load_state_dict

from runner.errors import JobError, UnsupportedError
from runner.models.published.layouts import EXTRAS, Layer
from runner.models.published.matrix import Matrix
from runner.result import Measurement

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_OF_THE_CACHE = ("k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point")
# A file and its model may differ in these.
_PREFIXES = re.compile(r"^((model|language_model|transformer)\.)+")
_SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Weights(Mapping[str, torch.Tensor]):
    """A quantized matrix is turned into FP32 each time that it is read."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        assert checkpoint.published
        self._has_transposed_layers = checkpoint.config.model_type == "gpt2"
        tensors: dict[str, torch.Tensor] = {}
        for path in checkpoint.fetch_weights():
            if path.suffix != ".json":
                tensors |= _mapped(path)
        self.layers: dict[str, Layer] = {}  # the quantized ones, by their modules' names
        for key, tensor in tensors.items():
            name, _, part = key.rpartition(".")
            if part in ("qweight", "weight_packed") or (part == "weight" and _is_narrow(tensor)):
                self.layers[name] = Layer(tensors, name, checkpoint.published)
        if not self.layers:
            raise JobError(
                f"The checkpoint's quant_method is {checkpoint.published.method}, and it holds no "
                "such weights. If they are floats, take the quantization_config out of its config."
            )
        self.floats = {key: tensors[key] for key in tensors if self._is_plain(key, tensors[key])}
        self._names = {_plain_name(name): name for name in self.layers}

    def _is_plain(self, key: str, tensor: torch.Tensor) -> bool:
        name, _, part = key.rpartition(".")
        is_read = name in self.layers and part in (*EXTRAS, "qweight", "weight_packed", "weight")
        if is_read or part in _OF_THE_CACHE:
            return False
        is_unknown = name in self.layers and part != "bias"
        if not (is_unknown or part in EXTRAS or _is_narrow(tensor)):
            return True
        # Such as the scales that AWQ puts behind the activation function of some models.
        raise UnsupportedError(
            f"The checkpoint's quantization has a tensor {key[:200]}, which no back end here "
            "applies. Use another copy of the model."
        )

    def is_quantized(self, module_path: str) -> bool:
        """Takes a path in transformers' model, as `matrix_of` does."""
        return _plain_name(module_path) in self._names

    def matrix_of(self, module_path: str) -> Matrix:
        return self.layers[self._names[_plain_name(module_path)]].read()

    def note_float_embeddings(self, measurement: Measurement) -> None:
        """No back end looks rows up in a quantized table."""
        if any("embed" in name.rpartition(".")[2] for name in self.layers):
            measurement.observed["dequantized"] = True
            measurement.warn("The checkpoint's quantized embeddings were turned into floats.")

    def is_transposed(self, name: str) -> bool:
        """GPT-2's float layers hold inputs x outputs."""
        return self._has_transposed_layers and name.rpartition(".")[2].startswith("c_")

    def __getitem__(self, key: str) -> torch.Tensor:
        if key in self.floats or key not in self:
            return self.floats[key]
        name = key.removesuffix(".weight")
        weight = self.layers[name].read().floats()
        return weight.T.contiguous() if self.is_transposed(name) else weight

    def __contains__(self, key: object) -> bool:
        name, _, part = str(key).rpartition(".")
        return key in self.floats or (part == "weight" and name in self.layers)

    def __iter__(self) -> Iterator[str]:
        yield from self.floats
        yield from (f"{name}.weight" for name in self.layers)

    def __len__(self) -> int:
        return len(self.floats) + len(self.layers)


def _mapped(path: Path) -> dict[str, torch.Tensor]:
    try:
        return dict(load_state_dict(str(path)))
    except SafetensorError as error:
        raise JobError(f"{path} is damaged. Download the model again.") from error


def _plain_name(name: str) -> str:
    """The same for a module in a file and in transformers' model."""
    return ".".join(_SYNONYMS.get(part, part) for part in _PREFIXES.sub("", name).split("."))


def _is_narrow(tensor: torch.Tensor) -> bool:
    """Some models save masks, in unsigned bytes or as bools."""
    return tensor.dtype.itemsize == 1 and tensor.dtype not in (torch.uint8, torch.bool)
