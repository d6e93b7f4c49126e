"""A causal model that generates in ONNX Runtime."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from runner.backends.harness import Harness
from runner.backends.ort.decoder import export, parts
from runner.backends.ort.decoder.engine import Engine, Rotary
from runner.backends.ort.model import OrtModel
from runner.backends.stepping import SteppedModel
from runner.errors import UnsupportedError
from runner.inputs.texts import Texts
from runner.job import Data

_BITS = {"int8": 8, "int4": 4}
_BLOCK_SIZE = 32
# Not the built-in prompts, on which an agreement is measured.
_CALIBRATION_TEXTS, _CALIBRATION_COUNT = "comments.csv", 16


class OnnxDecoder(SteppedModel, OrtModel):
    spin_us = 1000  # longer than choosing a token takes

    def __init__(self, harness: Harness) -> None:
        super().__init__(harness)
        if self.job.model.file:
            raise UnsupportedError(
                "optimization=onnx builds a decoder's graph itself. Unset model.file, or use "
                "optimization=optimum."
            )
        parts.check(harness.config)
        sources = sorted(Path(__file__).parent.glob("*.py"))
        folder = harness.export(export.export, *sources, **self._settings())
        self.check_precision([folder / export.FILE])
        notes = json.loads((folder / export.NOTES).read_bytes())
        self.channel.stage("loading the model")
        with harness.timed("load_s"):
            providers = [(self.provider, self.provider_options)]
            session = onnxruntime.InferenceSession(folder / export.FILE, self.options, providers)
        self.sessions, self._step_bytes = [session], notes["step_bytes"]
        self.check_sessions()
        rotary = notes["rotary"] and Rotary(*notes["rotary"])
        self._engine = Engine(session, self.device.name, rotary)

    def _settings(self) -> dict[str, Any]:
        precision, is_cuda = self.job.precision, self.device.is_cuda
        dtype: str = precision.format
        recipe = None
        if bits := _BITS.get(precision.format):
            dtype = precision.compute_dtype or ("fp16" if is_cuda else "fp32")
            recipes = ["weight_only"] if is_cuda else ["smooth", "dynamic", "weight_only"]
            if (recipe := precision.recipe or recipes[0]) not in recipes:
                raise UnsupportedError(
                    f"ONNX Runtime cannot generate with {recipe} here. "
                    f"Set precision.recipe to {' or '.join(recipes)}."
                )
            self.harness.measurement.observed["recipe"] = recipe
        half = dtype in ("fp16", "float16")
        if not half and (is_cuda or dtype not in ("fp32", "float32")):
            fix = "Unset precision.compute_dtype" if bits else "Use fp16, int8 or int4"
            raise UnsupportedError(
                f"ONNX Runtime cannot generate in {dtype} on {self.device.name}. {fix}."
            )
        return {
            "half": half,
            "bits": bits,
            "block_size": precision.block_size or _BLOCK_SIZE,
            "int8_activations": recipe in ("smooth", "dynamic"),
            "calibration": self._calibration() if recipe == "smooth" else [],
        }

    def _calibration(self) -> list[list[int]]:
        task: Any = self.harness.task
        records = itertools.islice(Texts(Data(), _CALIBRATION_TEXTS), _CALIBRATION_COUNT)
        return list(task.tokenize([task.built_in(record.text) for record in records], 1))

    def prefill(self, prompts: list[list[int]], new_tokens: int) -> np.ndarray:
        return self._engine.prefill(prompts, new_tokens)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        return self._engine.step(tokens)

    def observe(self) -> dict[str, Any]:
        size = self.contents.block_size
        return super().observe() | ({"block_size": size} if size else {})

    def decoder_bytes(self) -> tuple[int, int]:
        return self._step_bytes, np.dtype(self.contents.dtype).itemsize
