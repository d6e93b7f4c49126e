"""One row in PyTorch, for a draft or a prefix cache.

transformers' assisted generation looks for a stop string only at the end of each pass, counts no
accepted tokens, and keeps its length from call to call. So only its rules are used here.
"""

import inspect
from typing import Any

import numpy as np
import torch
import transformers

from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.pytorch.model import EagerModel
from runner.backends.speculation.length import Costs
from runner.backends.speculation.row import RowModel
from runner.backends.speculation.search import Search
from runner.errors import UnsupportedError
from runner.models import check_inputs

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class TorchSearch(Search):
    def __init__(self, model: EagerModel, prompt: list[int], decoding: Decoding) -> None:
        super().__init__(model.harness, prompt, decoding)
        self._device = model.device.name
        settings, criteria = model.generation_arguments(decoding)
        ids = self._tensor(prompt)
        # `generate` makes them, and hands them to what it takes for a decode loop.
        self._processors, self._criteria = type(model.model).generate(
            model.model,
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=settings,
            stopping_criteria=transformers.StoppingCriteriaList(criteria),
            custom_generate=_rules_of,
        )

    def apply_rules(self, logits: np.ndarray, ids: list[int]) -> np.ndarray:
        if not self._processors:
            return logits
        scores = torch.from_numpy(logits)[None].to(self._device)
        return np.asarray(self._processors(self._tensor(ids), scores)[0].cpu().numpy())

    def ends(self, ids: list[int]) -> bool:
        return bool(self._criteria(self._tensor(ids), None))

    def _tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.from_numpy(np.array([ids])).to(self._device)


def _rules_of(model: Any, ids: Any, logits_processor: Any, stopping_criteria: Any, **_: Any) -> Any:
    return logits_processor, stopping_criteria


class EagerRow(RowModel, EagerModel):
    def __init__(self, harness: Harness, head: str) -> None:
        super().__init__(harness, head)
        text = self.config.get_text_config(decoder=True)
        layers = set(getattr(text, "layer_types", None) or ())
        if not (self.model._can_compile_fullgraph and layers <= _PLAIN_LAYERS):
            raise self._has_no_plain_cache()
        self.limit = check_inputs.limit(self.config, self.checkpoint.positions)
        self.costs = Costs(checking=0.1, token=0.01) if self.device.is_cuda else Costs(0.3, 0.06)
        self._parameters = inspect.signature(self.model.forward).parameters
        self.cache = transformers.DynamicCache()

    def reserve(self, slots: int, kept: int) -> None:
        if not kept:
            self.cache = transformers.DynamicCache()

    @torch.inference_mode()
    def extend(self, tokens: list[int], start: int, count: int) -> np.ndarray:
        logits = self.run(self.owner.cache_up_to(start), tokens, count)
        return self.to_numpy(logits.float())

    def cache_up_to(self, length: int) -> Any:
        """With no config, transformers' cache keeps every token, even past a sliding window."""
        if surplus := self.cache.get_seq_length() - length:
            self.cache.crop(-surplus)
        return self.cache

    def run(self, cache: Any, tokens: list[int], count: int) -> torch.Tensor:
        start, device = cache.get_seq_length(), self.device.name
        end = start + len(tokens)
        inputs = {
            "input_ids": torch.tensor([tokens], device=device),
            "attention_mask": torch.ones(1, end, dtype=torch.long, device=device),
            # transformers renamed it in the course of version 5.
            "cache" if "cache" in self._parameters else "past_key_values": cache,
        }
        if "position_ids" in self._parameters:
            inputs["position_ids"] = torch.arange(start, end, device=device)[None]
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = count
        logits = self.eager_forward(**inputs, use_cache=True)[0]
        if cache.get_seq_length() != end:
            raise self._has_no_plain_cache()
        return logits[0, -count:]

    @property
    def eager_forward(self) -> Any:
        return self.model

    def search(self, prompt: list[int], decoding: Decoding) -> Search:
        return TorchSearch(self, prompt, decoding)

    def _has_no_plain_cache(self) -> UnsupportedError:
        return UnsupportedError(
            f"A {self.config.model_type} model has no plain cache of keys and values that can be "
            "cut back. Unset optimization.draft and optimization.prefix_cache."
        )
