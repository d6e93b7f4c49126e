"""What every export of a forward pass needs: a module to trace, its examples, and a check."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from runner.backends.conversions import unsupported_on_error
from runner.backends.harness import Harness
from runner.backends.scheme import restored
from runner.backends.transformers_model import main_output
from runner.errors import UnsupportedError
from runner.tasks import examples
from runner.tasks.examples import Case
from runner.tasks.forward import Arrays

# As shares of the largest output. Between the two, a model must itself amplify rounding so much.
_TOLERANCE, _MOST_ROUNDING = 5e-4, 2e-2
_LAYER_ERROR = 5e-6  # relative, and several times that of a sum in FP32


def settings(harness: Harness, head: str) -> dict[str, Any]:
    """What `Tracing` takes in the exporting process. They are part of the cache's key."""
    task, scheme = harness.task, harness.scheme
    calibrates = bool(scheme and scheme.calibrates)
    identity = examples.examples_of(task, harness.checkpoint, harness.job).identity(calibrates)
    return {
        "head": head,
        "scheme": scheme.identity if scheme else None,
        "loads_task": task.is_loaded,
        "identity": [task.output_name, identity],
    }


class Tracing:
    """`module` is traced on `inputs`, whose `axes` vary. `samples` calibrate its `scheme`."""

    def __init__(
        self,
        source: Harness,
        head: str,
        scheme: dict[str, Any] | None,
        loads_task: bool,
        identity: Any,
        left_out: Collection[str] = (),
    ) -> None:
        """`left_out` names arrays that the graph does not take, and so the model does not get."""
        self._source, task = source, source.task
        if loads_task:
            task.load(source.checkpoint, source.job.workload)
        source.load(head)
        made_up = examples.examples_of(task, source.checkpoint, source.job)
        traced, self.axes = made_up.to_trace()
        self.inputs = {name: torch.tensor(x) for name, x in traced.items() if name not in left_out}
        self.module = _MainOutput(source.model, list(self.inputs), task.output_name).eval()
        self.scheme = restored(scheme)
        self.samples = made_up.to_calibrate() if self.scheme and self.scheme.calibrates else []
        self._expected: list[tuple[Case, list[np.ndarray]]] = []
        for case in made_up.to_check():
            try:
                self._expected.append((case, self._outputs_alone(case)))
            except RuntimeError:
                if not case.may_be_too_short:
                    raise
        self.output_rank = self._expected[0][1][0].ndim + 1

    def check(self, run: Callable[[Arrays], np.ndarray], graph: str, other_backend: str) -> None:
        """A trace can freeze a shape or a branch, so compares the graph with the model."""
        self._source.channel.stage("checking the conversion")
        largest = max(np.abs(row).max() for _, rows in self._expected for row in rows)
        if not np.isfinite(largest):
            raise self._source.not_finite()
        fix = f"Try optimization={other_backend}, or use optimization=eager."
        for case, expected in self._expected:
            with unsupported_on_error(f"{graph} fails for {case.name}. {fix}"):
                actual = run({name: case.batch[name] for name in self.inputs})
            difference = _difference(list(actual), expected)
            if difference <= _TOLERANCE * largest:
                continue
            if difference > _MOST_ROUNDING * largest or difference > self._rounding(case, expected):
                raise UnsupportedError(f"{graph} gives other answers for {case.name}. {fix}")

    def _rounding(self, case: Case, expected: list[np.ndarray]) -> float:
        """How far the model's own outputs move where each layer rounds otherwise."""
        generator = torch.Generator().manual_seed(0)

        def perturb(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            return output * (1 + _LAYER_ERROR * torch.randn(output.shape, generator=generator))

        with contextlib.ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                    hooks.enter_context(layer.register_forward_hook(perturb))
            return _difference(self._outputs_alone(case), expected)

    @torch.no_grad()
    def _outputs_alone(self, case: Case) -> list[np.ndarray]:
        calls = ([torch.tensor(row[name]) for name in self.inputs] for row in case.rows)
        return [self.module(*arguments)[0].numpy() for arguments in calls]


class _MainOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str], output_name: str | None) -> None:
        super().__init__()
        self.model, self.names, self.output_name = model, names, output_name

    def forward(self, *inputs: torch.Tensor) -> Any:
        output = self.model(**dict(zip(self.names, inputs, strict=True)))
        return main_output(output, self.output_name)


def _difference(actual: Sequence[np.ndarray], expected: list[np.ndarray]) -> float:
    """The padding's values may be any but NaN or infinity, which a pooling would spread."""
    if len(actual) != len(expected):
        return np.inf
    largest = 0.0
    for padded, alone in zip(actual, expected, strict=True):
        row = padded[: len(alone)] if alone.ndim == 2 else padded
        if row.shape != alone.shape or not np.isfinite(padded).all():
            return np.inf
        largest = max(largest, float(np.abs(row - alone).max()))
    return largest
