"""One decode step as a function of tensors alone, over a cache that never moves or grows."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache, DynamicLayer


@dataclass
class State:
    """What a step reads and writes. An encoder-decoder's `source` is empty in a causal model."""

    token: torch.Tensor  # rows x 1
    slot: torch.Tensor  # where in the cache the token goes
    mask: torch.Tensor  # rows x slots: 0 at the prompt's padding
    own: list[torch.Tensor]  # alternating keys and values, each rows x heads x slots x head size
    source: list[torch.Tensor]  # the encoder's mask and output, then alternating keys and values

    def tensors(self) -> list[torch.Tensor]:
        return [self.token, self.slot, self.mask, *self.own, *self.source]

    def free_sizes(self, free: Any) -> list[dict[int, Any]]:
        """For each tensor, the sizes that may change from call to call. One row is a case apart."""
        rows = {0: free} if len(self.token) > 1 else {}
        lengths = [1, *[2] * len(self.own), 1, 1, *[2] * len(self.source)]
        return [rows, {}, *(rows | {at: free} for at in lengths)][: len(self.tensors())]

    @classmethod
    def after_prefill(cls, cache: Any, mask: Any, encoded: Any, length: int) -> "State":
        """Copies the cache of the prefill into one for `length` tokens."""
        own = _tensors(getattr(cache, "self_attention_cache", cache))
        token = own[0].new_zeros((len(own[0]), 1), dtype=torch.long)
        slots = _rounded(length, token.is_cuda)
        state = cls(token, token.new_zeros(()), token.new_ones(len(token), slots), [], [])
        state.own = [_padded(tensor, 2, slots) for tensor in own]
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
    """On a GPU, each size is a graph of its own, so there are few."""
    return max(128, 1 << (length - 1).bit_length()) if is_cuda else -(-length // 16) * 16


def _padded(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    whole = tensor.new_zeros((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))
    whole.narrow(axis, 0, tensor.shape[axis]).copy_(tensor)
    return whole


class _Layer(DynamicLayer):
    """A layer of the cache, as a model sees it. With no slot, it is full and only read."""

    is_compileable = True

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, slot: Any = None) -> None:
        super().__init__()
        self.keys, self.values, self.slot, self.is_initialized = keys, values, slot, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        at = self.slot.view(1)
        self.keys.index_copy_(2, at, keys.to(self.keys.dtype))
        self.values.index_copy_(2, at, values.to(self.values.dtype))
        return self.keys, self.values

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.keys.shape[2] if self.slot is None else self.slot


def _cache(tensors: list[torch.Tensor], slot: Any = None) -> Any:
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return Cache(layers=[_Layer(keys, values, slot) for keys, values in pairs])


def cache_argument(model: Any) -> str:
    """transformers renamed it in the course of version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Step(torch.nn.Module):
    """Gives the next token's logits, and writes the token's keys and values to its slot."""

    def __init__(self, model: Any, layers: int) -> None:
        super().__init__()
        self.model, self._own = model, 2 * layers
        self._cache_argument = cache_argument(model)
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        token, slot, mask, *rest = tensors
        cache, source = _cache(rest[: self._own], slot), rest[self._own :]
        inputs: dict[str, Any] = {"input_ids": token, "attention_mask": mask}
        if source:
            cache = transformers.EncoderDecoderCache(cache, _cache(source[2:]))
            inputs = {"decoder_input_ids": token, "attention_mask": source[0]}
            inputs["encoder_outputs"] = (source[1],)
        elif self._takes_positions:
            inputs["position_ids"] = slot - (1 - mask).sum(1, keepdim=True)
        output = self.model(**inputs, **{self._cache_argument: cache}, use_cache=True)
        return output[0][:, -1].float()
