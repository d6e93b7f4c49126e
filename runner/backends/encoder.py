"""Turns texts into logits or embeddings with a back end's model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.backends.base import Backend
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches
from runner.inputs.tokens import Tokens

USUAL_MAX_LENGTH = 512


@dataclass
class Batch:
    indices: np.ndarray  # of its texts, in the file
    tokens: int
    inputs: dict[str, Any]


class Encoder:
    def __init__(self, backend: Backend, pooling: str | None) -> None:
        self.backend, config = backend, backend.config
        classifies = backend.checkpoint.task == "SequenceClassification"
        if config.is_encoder_decoder and not classifies:
            raise UnsupportedError("This is an encoder-decoder model. Use workload=generation.")
        self.task = "SequenceClassification" if classifies else ""
        self.labels = (
            [str(config.id2label[i]) for i in range(config.num_labels)] if classifies else []
        )
        self.kind = _kind(config) if classifies else "embedding"
        self.pad_id = config.pad_token_id
        self.pooling = None if classifies else pooling or self._saved_pooling()

    def _saved_pooling(self) -> str:
        """As sentence-transformers saved it, or else the mean."""
        path = self.backend.checkpoint.fetch_if_any("1_Pooling/config.json")
        saved = json.loads(path.read_bytes()) if path else {}
        modes = {"cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}
        chosen = (m for m, key in modes.items() if saved.get(key) or saved.get("pooling_mode") == m)
        return next(chosen, "mean")

    def max_length(self, asked: int | None) -> int:
        if asked:
            self.backend.checkpoint.need_positions(asked, f"{asked:,} tokens")
        limit = self.backend.checkpoint.positions
        if asked and asked <= self.backend.tokenizer.num_special_tokens_to_add():
            raise UnsupportedError(f"max_length={asked} leaves no room for text. Raise it.")
        return asked or min(USUAL_MAX_LENGTH, limit or USUAL_MAX_LENGTH)

    def check(self, tokens: Tokens) -> None:
        if not tokens.lengths.all():
            raise JobError(f"Text {tokens.lengths.argmin() + 1} gives no tokens. Remove it.")
        self.backend.checkpoint.check_ids(int(tokens.ids.max()))

    def batch(self, tokens: Tokens, indices: Sequence[int]) -> Batch:
        rows = [tokens.row(index) for index in indices]
        inputs = self.backend.place(batches.pad(rows, self.pad_id, left=False))
        return Batch(np.array(indices), sum(map(len, rows)), inputs)

    @torch.inference_mode()
    def encode(self, batch: Batch) -> np.ndarray:
        """A row of logits or an embedding for each text, back on the CPU."""
        with self.backend.arithmetic():
            output = self.backend.model(**batch.inputs)[0].float()
        if output.ndim == 3:
            output = self._pool(output, batch.inputs["attention_mask"].to(output.device))
        return np.asarray(output.cpu().numpy())

    def _pool(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if self.pooling == "cls":
            return states[:, 0].clone()
        if self.pooling == "lasttoken":
            return states[torch.arange(len(states)), mask.sum(1).long() - 1]
        weights = mask / mask.sum(1, keepdim=True)
        return (weights[:, None] @ states)[:, 0]


def _kind(config: Any) -> str:
    if config.problem_type == "regression":
        return "regression"
    # With one logit, the largest is always the same one: its sign is the label.
    is_multi = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "multi_label" if is_multi else "single_label"
