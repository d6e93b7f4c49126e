"""Compares an export of Optimum's with the model. It runs in the exporting process."""

from collections.abc import Callable
from typing import Any

import numpy as np

from runner.backends import check_inputs, logit_check
from runner.backends.harness import Harness
from runner.backends.interface import LoadedModel
from runner.backends.tracing import Feed, Tracing
from runner.models import padding

_USUAL_LENGTH, _STEPS = 24, 4
Check = Callable[[LoadedModel], None]


def of_encoder(source: Harness, **settings: Any) -> Check:
    """Records the model's answers, and returns what raises UnsupportedError for others."""
    if getattr(source.config, "type_vocab_size", 0) < 2:  # Optimum's graph may then take none
        settings["token_types"] = False
    tracing = Tracing(source, **settings)

    def check(exported: LoadedModel) -> None:
        def run(feed: Feed) -> np.ndarray:
            return exported.to_numpy(exported.forward(exported.place(feed)))

        tracing.check(run, "Optimum's export", "onnx")

    return check


def of_generator(source: Harness) -> Check:
    """As `of_encoder`. The calls pass each window, and each change of rotary scaling."""
    source.load()
    checkpoint, config = source.checkpoint, source.model.config
    start_id = None if checkpoint.is_causal else checkpoint.special_tokens.decoder_start_id
    reference = logit_check.Reference(source.model, start_id)
    boundaries = check_inputs.boundaries(config, checkpoint.positions)
    calls = []
    for length in (_USUAL_LENGTH, *(boundary + check_inputs.MARGIN for boundary in boundaries)):
        for call in reference.calls(min(length, checkpoint.positions or length), _STEPS, short=3):
            if len(padding.prompt_groups(config, list(map(len, call.prompts)), _STEPS)) == 1:
                calls.append(call)

    def check(exported: LoadedModel) -> None:
        def force(call: logit_check.Call) -> list[np.ndarray]:
            return exported.teacher_force(exported.place_prompts(call.prompts), call.targets)

        if not logit_check.agrees(force, calls):
            raise logit_check.differs("Optimum")

    return check
