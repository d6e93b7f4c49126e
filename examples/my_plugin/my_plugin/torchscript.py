"""optimization=torchscript: one forward pass, traced, on the CPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.backends.base import Backend, Harness, LoadedModel, Setting, Target
from runner.backends.pytorch import Eager
from runner.errors import UnsupportedError


@dataclass(frozen=True)
class TorchScript(Backend):
    freeze: bool = True  # a field for each key of conf/optimization/torchscript.yaml

    modes = ("forward",)
    precisions = ("fp32",)

    def load(self, harness: Harness, head: str) -> LoadedModel:
        if harness.device.is_cuda:
            raise UnsupportedError("This back end runs on the CPU. Use hardware=cpu.")
        return TracedModel(harness, Eager().load(harness, head).module, self.freeze)

    def candidates(self, target: Target) -> list[Setting]:
        return [] if target.is_cuda else [Setting("fp32")]

    def tuning_axes(self, target: Target) -> dict[str, list[Any]]:
        return {"freeze": [True, False]}


class TracedModel(LoadedModel):
    def __init__(self, harness: Harness, model: Any, freeze: bool) -> None:
        import torch  # here, since the parent imports this module too

        from runner.backends.transformers_model import main_output

        class MainOutput(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *inputs: Any) -> Any:
                return main_output(self.model(**dict(zip(names, inputs, strict=True))))

        super().__init__(harness)
        names = self._names = ["input_ids", "attention_mask"]
        names += ["token_type_ids"] * harness.checkpoint.takes_token_types
        # With padding, or the trace would leave the mask out.
        ids = torch.full((2, 8), 5)
        example = (ids, torch.ones_like(ids).tril(6), torch.zeros_like(ids))[: len(names)]
        with harness.timed("export_s"), torch.no_grad():
            traced = torch.jit.trace(MainOutput().eval(), example)
            self._traced = torch.jit.freeze(traced) if freeze else traced
        self._torch, self._dtype = torch, model.dtype

    def forward(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        # Only pairs come with token types.
        inputs = {"token_type_ids": np.zeros_like(inputs["input_ids"])} | inputs
        with self._torch.no_grad():
            return self._traced(*(self._torch.from_numpy(inputs[n]) for n in self._names)).numpy()

    def observe(self) -> dict[str, Any]:
        # Freezing turns the parameters into constants.
        is_frozen = not list(self._traced.parameters())
        return {
            "engine": "frozen TorchScript" if is_frozen else "TorchScript",
            "device": "cpu",
            "dtype": str(self._dtype).removeprefix("torch."),
            "threads": self._torch.get_num_threads(),
        }
