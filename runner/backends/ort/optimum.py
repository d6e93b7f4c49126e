"""Encoders and generative models, run by Optimum's ONNX Runtime classes."""

import importlib
import importlib.util
import time
from pathlib import Path
from typing import Any

import torch

from runner.backends.checkpoint import Checkpoint
from runner.backends.ort.base import OrtBackend
from runner.channel import Channel
from runner.errors import UnsupportedError
from runner.job import Job
from runner.result import Measurement


class Optimum(OrtBackend):
    def __init__(self, job: Job, channel: Channel) -> None:
        if job.model.random_weights or job.model.config:
            raise UnsupportedError("Optimum exports a model as it was saved. Save the changed one.")
        if not (
            importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.onnxruntime")
        ):
            raise UnsupportedError(
                "Optimum is not installed, since it needs transformers 4. Run 'make optimum' to "
                "build a second environment, or install runner with its optimum extra."
            )
        super().__init__(job, channel)

    def load(self, task: str) -> None:
        loader, options = _loader(task), {}
        if task.endswith("LM") and self.job.workload.mode != "generate":
            raise UnsupportedError(
                "Optimum runs this model by generating. Use workload=generation."
            )
        if file := self.job.model.file:
            if task == "Seq2SeqLM":
                raise UnsupportedError("An encoder-decoder is several files. Unset model.file.")
            path = self.ready_made(file)
            folder, options = path.parent, {"file_name": path.name}
        elif self.job.precision.format in ("fp32", "tf32"):
            folder = self.exported(export, task=task)
        else:
            raise UnsupportedError(
                "Optimum exports FP32 here. For another precision, set a ready-made model.file, "
                "or use optimization=onnx."
            )
        if task.endswith("LM"):
            # The logits are handled by torch, between short calls.
            torch.set_num_threads(self.options.intra_op_num_threads)
        self.channel.stage("loading the model")
        with self.timed("load_s"):
            self.model = loader.from_pretrained(
                folder,
                config=self.config,
                provider=self.provider,
                provider_options=self.provider_options,
                session_options=self.options,
                **options,
            )
        parts = getattr(self.model, "parts", [self.model])
        self.sessions = [part.session for part in parts]
        self.check_precision([Path(part.path) for part in parts])
        self.check_sessions()
        self._encoder_inputs = () if task.endswith("LM") else self.model.input_names

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.complete(super().place(inputs), self._encoder_inputs)


def export(job: Job, channel: Channel, folder: str, task: str) -> Measurement:
    checkpoint, loader = Checkpoint(job.model), _loader(task)
    channel.stage(f"fetching the weights of {job.model.name}")
    checkpoint.fetch_weights()
    channel.stage("exporting to ONNX with Optimum")
    start, where = time.perf_counter(), checkpoint.where | {"revision": checkpoint.commit or "main"}
    loader.from_pretrained(checkpoint.name, export=True, **where).save_pretrained(folder)
    return Measurement(metrics={"export_s": time.perf_counter() - start})


def _loader(task: str) -> Any:
    module = importlib.import_module("optimum.onnxruntime")
    return getattr(module, f"ORTModelFor{task or 'FeatureExtraction'}")
