"""task=fill-mask: the likeliest tokens for a text's first mask, or else for one at its end."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from runner.metric import Metric
from runner.schema import Count
from runner.tasks.base import Comparison, EncoderTask, Side

OVERLAP = Metric("top_k_overlap", "top-k overlap", "share", better="higher", section="fidelity")


@dataclass
class FillMask(EncoderTask):
    top_k: Count = 3  # a field for each key of conf/task/fill-mask.yaml

    head = "MaskedLM"  # task=auto takes it for a checkpoint saved as ...ForMaskedLM

    def tokenize(self, texts: list[str], max_length: int) -> list[list[int]]:
        mask, mask_id = self.tokenizer.mask_token, self.tokenizer.mask_token_id
        rows = super().tokenize([t if mask in t else f"{t} {mask}" for t in texts], max_length)
        # Where the cut has taken the mask, the last token gives way to one.
        return [row if mask_id in row else [*row[:-1], mask_id] for row in rows]

    def pool(self, output: Any, inputs: dict[str, Any], xp: Any) -> Any:
        is_mask = inputs["input_ids"] == self.tokenizer.mask_token_id
        return output[is_mask & (xp.cumsum(is_mask, 1) == 1)]

    def decode(self, text: str, output: np.ndarray) -> list[dict[str, Any]]:
        scores = np.exp(output - np.logaddexp.reduce(output))
        return [
            {"token_str": self.tokenizer.decode([index]), "score": float(scores[index])}
            for index in np.argsort(-scores)[: self.top_k].tolist()
        ]

    def describe(self, prediction: list[dict[str, Any]]) -> str:
        return ", ".join(_tokens(prediction))

    def compare(self, baseline: Side, candidate: Side) -> Comparison:
        old, new = (list(map(_tokens, side.predictions)) for side in (baseline, candidate))
        pairs = list(zip(old, new, strict=True))
        same = [first[0] == second[0] for first, second in pairs]
        comparison = Comparison.of_texts(same, "texts with the same token at the mask")
        shares = [len({*first} & {*second}) / len({*first}) for first, second in pairs]
        comparison.record(OVERLAP, fmean(shares))
        return comparison


def _tokens(prediction: list[dict[str, Any]]) -> list[str]:
    return [guess["token_str"] for guess in prediction]
