"""The examples that an export answers again each time it loads."""

import contextlib
import math
from collections.abc import Iterator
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
# Float weights that differ by 2e-7 move DistilBERT's logits by 3% in `smooth` int8, and by 30% in
# `dynamic`. So the allowance goes by the export's own distance from FP32, where that is known.
_LEAST_ALLOWANCE, _ALLOWANCE_WITHOUT_FP32 = 0.1, 0.5


def record(engine: Engine, values: list[Any]) -> dict[str, Any]:
    """Returns what `check` takes. `values` name no file."""
    examples: dict[str, Any] = {"inputs": values, "answers": _answers(engine, values)}
    if engine.harness.job.precision.format != "fp32":
        outputs = _outputs(engine, values)
        indices = [np.argsort(-output)[:_KEPT_OUTPUTS] for output in outputs]
        kept = [output[own] for output, own in zip(outputs, indices, strict=True)]
        examples |= {"indices": indices, "outputs": kept, "allowance": _ALLOWANCE_WITHOUT_FP32}
    return examples


def allowance(fp32: Engine, examples: dict[str, Any]) -> float:
    """Two roundings that each lie so far from FP32 lie at most twice as far apart."""
    return max(_LEAST_ALLOWANCE, 2 * _output_error(fp32, examples))


def check(engine: Engine, examples: dict[str, Any]) -> None:
    """Raises UnsupportedError unless the model answers as it did."""
    # In a reduced precision a near-tie may fall the other way, but its numbers must stay close.
    is_rounded = "outputs" in examples
    if is_rounded:
        error = _output_error(engine, examples)
        if not error <= examples["allowance"]:  # or is NaN
            raise _differs(f"the model's outputs by {error:.0%}")
    values, expected = examples["inputs"], examples["answers"]
    actual = _answers(engine, values)
    is_same = answers.is_roughly_same if is_rounded else answers.is_same
    changed = [i for i in range(len(values)) if not is_same(expected[i], actual[i])]
    if len(changed) > (len(values) // 2 if is_rounded else 0):
        first = changed[0]
        example = answers.difference(values[first], expected[first], actual[first])
        raise _differs(f"on {len(changed)} of its {len(values)} examples", example)


def _differs(how: str, example: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"This export's answers differ here from those that it was made with: {how}. Copy the "
        "folder again and install its requirements.txt, or export on a machine of this kind. "
        f"{example}".strip()
    )


def _output_error(engine: Engine, examples: dict[str, Any]) -> float:
    """The distance from the recorded outputs of all the examples, over their length."""
    kept = zip(_outputs(engine, examples["inputs"]), examples["indices"], strict=True)
    new = np.concatenate([output.take(indices, mode="clip") for output, indices in kept])
    old = np.concatenate(examples["outputs"])
    return math.dist(old, new) / max(math.hypot(*old), 1e-30)


@contextlib.contextmanager
def _repeatable_inputs(engine: Engine, values: list[Any]) -> Iterator[list[Any]]:
    """Within this block, the task gives the same answers on any day."""
    with forks.TemporaryFolder() as scratch:
        (inputs,) = requests.to_inputs(values, engine.signature.takes, scratch)
        with engine.harness.task.repeatable():
            yield inputs


def _answers(engine: Engine, values: list[Any]) -> list[Any]:
    new_tokens = NEW_TOKENS if engine.signature.takes_new_tokens else None
    with _repeatable_inputs(engine, values) as inputs:
        by_index = engine.workload.predict(engine.harness, inputs, new_tokens)
    return [by_index[index] for index in range(len(inputs))]


def _outputs(engine: Engine, values: list[Any]) -> list[np.ndarray]:
    """The numbers that the answers are read from. A decoder's are log-probabilities."""
    with _repeatable_inputs(engine, values) as inputs:
        raw = engine.workload.raw_outputs(engine.harness, inputs)
    outputs = [np.ravel(output).astype(float) for output in raw]
    if engine.workload.mode == "generate":  # a shift of all its logits is no change
        return [logits - np.logaddexp.reduce(logits) for logits in outputs]
    return outputs
