"""Compares an export of Optimum's with the model. It runs in the exporting process."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from runner.backends import logit_check
from runner.backends.harness import Harness
from runner.backends.tracing import Tracing
from runner.backends.transformers_model import TransformersModel
from runner.models import check_inputs, padding
from runner.tasks.forward import Arrays

_USUAL_LENGTH, _STEPS = 24, 4


def check_encoder(
    source: Harness, exported: TransformersModel, names: Iterable[str], settings: dict[str, Any]
) -> None:
    """`names` are those of the graph's inputs."""

    def run(feed: Arrays) -> np.ndarray:
        return exported.to_numpy(exported.forward(exported.place(feed)))

    # A graph without them refuses pairs.
    left_out = {"token_type_ids"} - set(names)
    Tracing(source, **settings, left_out=left_out).check(run, "Optimum's export", "onnx")


def check_generator(source: Harness, exported: TransformersModel) -> None:
    """The calls pass each window, and each change of rotary scaling."""

    def force(call: logit_check.Call) -> list[np.ndarray]:
        return exported.teacher_force(exported.place_prompts(call.prompts), call.targets)

    checkpoint, config = source.checkpoint, source.model.config
    start_id = None if checkpoint.is_causal else checkpoint.special_tokens.decoder_start_id
    reference = logit_check.Reference(source.model, start_id)
    boundaries = check_inputs.boundaries(config, checkpoint.positions)
    for length in (_USUAL_LENGTH, *(boundary + check_inputs.MARGIN for boundary in boundaries)):
        for call in reference.calls(min(length, checkpoint.positions or length), _STEPS, short=3):
            groups = padding.prompt_groups(config, list(map(len, call.prompts)), _STEPS)
            if len(groups) == 1 and not logit_check.agrees(force, [call]):
                raise logit_check.differs("Optimum")
