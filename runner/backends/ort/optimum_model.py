"""Exports and loads a model with Optimum's `ORTModelFor...` classes."""

import copy
from pathlib import Path
from typing import Any

import optimum.onnxruntime
import torch

from runner.backends import converting
from runner.backends.harness import Harness
from runner.backends.ort.model import OrtModel
from runner.backends.transformers_model import TransformersModel, decoder_bytes
from runner.errors import UnsupportedError


class OptimumModel(OrtModel, TransformersModel):
    def __init__(self, harness: Harness, head: str, folder: Path | None = None) -> None:
        """`folder` holds an export that is yet to be checked."""
        super().__init__(harness)
        loader, options, generates = _loader(head), {}, head in ("CausalLM", "Seq2SeqLM")
        if generates and self.job.workload.mode != "generate":
            raise UnsupportedError(
                "Optimum runs this model by generating. Use workload=generation."
            )
        if file := self.job.model.file:
            if head == "Seq2SeqLM":
                raise UnsupportedError("An encoder-decoder is several files. Unset model.file.")
            path = self.ready_made(file)
            folder, options = path.parent, {"file_name": path.name}
        elif folder is None:
            folder = harness.exported or _exported(harness, head, generates)
        if generates:
            # The logits are handled by torch, between short calls.
            torch.set_num_threads(self.device.threads)
        self.channel.stage("loading the model")
        with harness.timed("load_s"):
            self.model = loader.from_pretrained(
                folder,
                config=harness.config,
                provider=self.provider,
                provider_options=self.provider_options,
                session_options=self.options,
                **options,
            )
        parts = getattr(self.model, "parts", [self.model])
        self.sessions = [part.session for part in parts]
        self.check_precision([Path(part.path) for part in parts])
        self.check_sessions()
        self.input_names = () if generates else self.model.input_names

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return super().place(converting.completed(inputs, self.input_names))

    def decoder_bytes(self) -> tuple[int, int]:
        """The FP32 export holds the weights that a PyTorch model would."""
        with torch.device("meta"):
            model = self.checkpoint.auto_class(self.checkpoint.head).from_config(
                copy.deepcopy(self.checkpoint.config),
                dtype=torch.float32,
                attn_implementation="eager",  # Optimum has put its own name there
                trust_remote_code=self.job.model.trust_remote_code,
            )
        return decoder_bytes(model)


def _exported(harness: Harness, head: str, generates: bool) -> Path:
    from runner.backends import tracing

    encoder = None if generates else tracing.settings(harness, head)
    return harness.export(export, head=head, encoder=encoder)


def export(source: Harness, folder: Path, head: str, encoder: dict[str, Any] | None) -> None:
    """`encoder` holds the settings of an encoder's check."""
    from runner.backends.conversions import unsupported_on_error
    from runner.backends.ort import optimum_check

    checkpoint = source.checkpoint.merged or source.checkpoint
    source.channel.stage("exporting to ONNX with Optimum")
    where = checkpoint.where | {"revision": checkpoint.commit or "main"}
    with unsupported_on_error("Optimum cannot run this model. Use optimization=eager."):
        _loader(head).from_pretrained(checkpoint.name, export=True, **where).save_pretrained(folder)
        source.load(head)  # first, since Optimum changes the config
        source.channel.stage("checking the conversion")
        exported = OptimumModel(source, head, folder)
        if encoder:
            optimum_check.check_encoder(source, exported, exported.input_names, encoder)
        else:
            optimum_check.check_generator(source, exported)


def _loader(head: str) -> Any:
    name = f"ORTModelFor{head or 'FeatureExtraction'}"
    if not hasattr(optimum.onnxruntime, name):
        raise UnsupportedError(f"Optimum has no {name}. Use optimization=onnx.")
    return getattr(optimum.onnxruntime, name)
