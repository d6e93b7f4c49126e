"""One decode step as a function of tensors alone, over a cache that never moves or grows."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache, DynamicLayer

from runner.backends.transformers_model import cache_argument


@dataclass
class State:
    """The tensors that a step reads and writes. `source` is empty for a causal model."""

    token: torch.Tensor  # rows x 1
    slot: torch.Tensor  # where in the cache the token goes
    mask: torch.Tensor  # rows x slots: 0 at the prompt's padding
    kv: list[torch.Tensor]  # alternating keys and values, each rows x heads x slots x head size
    source: list[torch.Tensor]  # the encoder's mask and output, then alternating keys and values

    def tensors(self) -> list[torch.Tensor]:
        return [self.token, self.slot, self.mask, *self.kv, *self.source]

    def dynamic_shapes(self, dynamic: Any) -> list[dict[int, Any]]:
        """Returns each tensor's dynamic axes. A single row is compiled separately."""
        rows = {0: dynamic} if len(self.token) > 1 else {}
        length_axes = [1, *[2] * len(self.kv), 1, 1, *[2] * len(self.source)]
        return [rows, {}, *(rows | {axis: dynamic} for axis in length_axes)][: len(self.tensors())]

    @classmethod
    def after_prefill(cls, cache: Any, mask: Any, encoded: Any, length: int) -> "State":
        """Copies the prefill's cache into a static one for `length` tokens."""
        kv = _tensors(getattr(cache, "self_attention_cache", cache))
        token = kv[0].new_zeros((len(kv[0]), 1), dtype=torch.long)
        slots = _rounded(length, token.is_cuda)
        state = cls(token, token.new_zeros(()), token.new_ones(len(token), slots), [], [])
        state.kv = [_padded(tensor, 2, slots) for tensor in kv]
        if encoded is not None:
            states = encoded[0]
            mask = token.new_ones(states.shape[:2]) if mask is None else mask.long()
            width = _rounded(states.shape[1], token.is_cuda)
            state.source = [_padded(mask, 1, width), _padded(states, 1, width)]
            state.source += [_padded(t, 2, width) for t in _tensors(cache.cross_attention_cache)]
        elif mask is not None:
            state.mask[:, : mask.shape[1]] = mask
        return state


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _rounded(length: int, is_cuda: bool) -> int:
    """Rounds up to a bucket size. A GPU gets few buckets, since each needs its own graph."""
    return max(128, 1 << (length - 1).bit_length()) if is_cuda else -(-length // 16) * 16


def _padded(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    padded = tensor.new_zeros((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))
    padded.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
    return padded


class _Layer(DynamicLayer):
    """A layer of the cache, as a model sees it. With no slot, it is full and only read."""

    is_compileable = True

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, slot: Any = None) -> None:
        super().__init__()
        self.keys, self.values, self.slot, self.is_initialized = keys, values, slot, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        index = self.slot.view(1)
        self.keys.index_copy_(2, index, keys.to(self.keys.dtype))
        self.values.index_copy_(2, index, values.to(self.values.dtype))
        return self.keys, self.values

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.keys.shape[2] if self.slot is None else self.slot


def _cache(tensors: list[torch.Tensor], slot: Any = None) -> Any:
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return Cache(layers=[_Layer(keys, values, slot) for keys, values in pairs])


class Step(torch.nn.Module):
    """Returns the next token's logits, and writes the token's keys and values to its slot."""

    def __init__(self, model: Any, layers: int) -> None:
        super().__init__()
        self.model, self._kv_count = model, 2 * layers
        self._cache_argument = cache_argument(model)
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        token, slot, mask, *rest = tensors
        cache, source = _cache(rest[: self._kv_count], slot), rest[self._kv_count :]
        # Unless told, Inductor checks the mask's bounds, in C++ that fails to build in torch 2.11.
        torch._check(mask.shape[1] == rest[0].shape[2])
        inputs: dict[str, Any] = {"input_ids": token, "attention_mask": mask}
        if source:
            cache = transformers.EncoderDecoderCache(cache, _cache(source[2:]))
            inputs = {"decoder_input_ids": token, "attention_mask": source[0]}
            inputs["encoder_outputs"] = (source[1],)
        elif self._takes_positions:
            inputs["position_ids"] = slot - (1 - mask).sum(1, keepdim=True)
        output = self.model(**inputs, **{self._cache_argument: cache}, use_cache=True)
        return output[0][:, -1].float()
