"""The classifiers of BART and T5, which read the decoder's state at a text's last end token."""

import functools
from typing import Any

import torch
from transformers.modeling_outputs import SequenceClassifierOutput


def install(model: Any) -> None:
    """transformers wants as many end tokens in each row, by a check that no tracer can follow."""
    if not (model.config.is_encoder_decoder and hasattr(model, "classification_head")):
        return

    @functools.wraps(model.forward)
    def forward(input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}
        if hasattr(model, "_shift_right"):  # BART's base model does that itself
            inputs["decoder_input_ids"] = model._shift_right(input_ids)
        states = model.base_model(**inputs)[0]
        is_end = (input_ids == model.config.eos_token_id) * attention_mask
        # A text with no end token is read at its last one.
        rank = attention_mask.cumsum(1) * (attention_mask + is_end * attention_mask.sum(1, True))
        last = rank.argmax(1).to(states.device)
        chosen = states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
        return SequenceClassifierOutput(logits=model.classification_head(chosen))

    model.forward = forward
