"""The examples that an export answers again each time it loads."""

import math
from typing import Any

import numpy as np

from runner.errors import UnsupportedError
from runner.inputs import requests
from runner.runtime import answers
from runner.runtime.engine import Engine
from runner.system import forks

NEW_TOKENS = 8
_KEPT_OUTPUTS = 32  # the largest of each example
# In a reduced precision, one value that another CPU rounds the other way moves all that follow it.
_MAX_OUTPUT_ERROR = 0.1


def record(engine: Engine, values: list[Any]) -> dict[str, Any]:
    """Returns what `check` takes. `values` name no file."""
    given, outputs = _run(engine, values)
    indices = [np.argsort(-output)[:_KEPT_OUTPUTS] for output in outputs]
    kept = [output[own] for output, own in zip(outputs, indices, strict=True)]
    return {"inputs": values, "answers": given, "indices": indices, "outputs": kept}


def check(engine: Engine, examples: dict[str, Any]) -> None:
    """Raises UnsupportedError unless the model answers as it did."""
    values, expected = examples["inputs"], examples["answers"]
    actual, outputs = _run(engine, values)
    # A near-tie may fall the other way here, but the numbers behind it must stay close.
    is_rounded = bool(outputs)
    if is_rounded:
        error = output_error(examples, outputs)
        if not error <= _MAX_OUTPUT_ERROR:  # or is NaN
            raise _differs(f"the model's outputs by {error:.0%}")
    is_same = answers.is_roughly_same if is_rounded else answers.is_same
    changed = [i for i in range(len(values)) if not is_same(expected[i], actual[i])]
    if len(changed) > (len(values) // 2 if is_rounded else 0):
        first = changed[0]
        example = answers.difference(values[first], expected[first], actual[first])
        raise _differs(f"on {len(changed)} of its {len(values)} examples", example)


def output_error(examples: dict[str, Any], outputs: list[np.ndarray]) -> float:
    """The distance from the recorded outputs of all the examples, over their length."""
    old = np.concatenate(examples["outputs"])
    kept = zip(outputs, examples["indices"], strict=True)
    new = np.concatenate([output.take(indices, mode="clip") for output, indices in kept])
    return math.dist(old, new) / max(math.hypot(*old), 1e-30)


def _differs(how: str, example: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"This export's answers differ here from those that it was made with: {how}. Copy the "
        "folder again and install its requirements.txt, or export on a machine of this kind. "
        f"{example}".strip()
    )


def _run(engine: Engine, values: list[Any]) -> tuple[list[Any], list[np.ndarray]]:
    """Returns the answers and, in a reduced precision, the numbers that they were read from."""
    harness, workload = engine.harness, engine.workload
    new_tokens = NEW_TOKENS if engine.signature.takes_new_tokens else None
    with forks.TemporaryFolder() as scratch, workload.repeatable(harness):
        (inputs,) = requests.to_inputs(values, engine.signature.takes, scratch)
        by_index = workload.predict(harness, inputs, new_tokens)
        is_exact = harness.job.precision.format == "fp32"
        raw = [] if is_exact else workload.raw_outputs(harness, inputs)
    outputs = [np.ravel(output).astype(float) for output in raw]
    if (
        workload.mode == "generate"
    ):  # as log-probabilities, since a shift of all logits is no change
        outputs = [logits - np.logaddexp.reduce(logits) for logits in outputs]
    return [by_index[index] for index in range(len(inputs))], outputs
