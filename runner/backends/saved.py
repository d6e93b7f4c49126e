"""What a job may do with a checkpoint that was saved quantized, and what its result says of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from runner.backends import scheme_choice
from runner.backends.candidates import PUBLISHED
from runner.backends.interface import backend_of
from runner.errors import UnsupportedError
from runner.job import Job, Precision
from runner.models import published

if TYPE_CHECKING:
    from runner.backends.harness import Harness
    from runner.models.files import Files


def precision_of(job: Job, files: Files) -> Precision | None:
    """That of the checkpoint's weights, or None for floats. Raises UnsupportedError."""
    if quantization := published.of(files):
        return Precision(quantization.formats[0], quantization.formats[0], recipe=PUBLISHED)
    place, config = published.saved_config(files)
    if not config or published.is_published(files):  # which has random weights
        return None
    for scheme in scheme_choice.installed(job.updated({"precision.recipe": None})):
        if name := scheme.saved_format(config):
            return Precision(name, name)
    raise UnsupportedError(
        f"The checkpoint's {place}quant_method is {str(config.get('quant_method'))[:80]}, which "
        f"cannot run here. Use a copy in floats, {', '.join(published.METHODS)} or bitsandbytes."
    )


def check(job: Job, files: Files) -> None:
    """Refuses any precision but the checkpoint's own, and floats for one that we can read."""
    backend, asked = backend_of(job), job.precision
    if backend.is_served or job.model.file or not (own := precision_of(job, files)):
        return
    holds = f"The checkpoint holds {own.format} weights"
    if own.recipe != PUBLISHED:
        if not backend.is_pytorch:
            raise UnsupportedError(f"{holds} that only PyTorch reads. Use optimization=eager.")
        if asked.format != own.format:
            raise UnsupportedError(
                f"{holds}, so it cannot run as {asked.format}. Use precision={own.format}, and "
                "name an unquantized baseline with baseline.model.name."
            )
    elif asked.quantized:
        fix = f"Use precision={own.format}, or fp32, which turns them into floats."
        if asked.format != own.format:
            raise UnsupportedError(f"{holds}, so it cannot run as {asked.format}. {fix}")
        if asked.recipe not in (None, PUBLISHED):
            raise UnsupportedError(
                f"{holds}, and the recipe {asked.recipe} rounds floats. Unset precision.recipe."
            )
        if not any(map(backend.engine, backend.modes)):
            raise UnsupportedError(
                f"{holds}, which optimization={backend.name} has no kernel for. Use "
                "optimization=eager, or precision=fp32, which turns them into floats."
            )


def record(harness: Harness) -> None:
    """Adds to what the back end has read back."""
    if harness.backend.is_served or not (quantization := harness.checkpoint.published):
        return
    job, observed, method = harness.job, harness.measurement.observed, quantization.method
    observed["quantization"] = method
    left_out = list(quantization.left_out)
    if not job.precision.quantized:
        observed["dequantized"] = True
        if harness.channel.name != "baseline":
            harness.warn(
                f"The checkpoint's {method} weights were turned into floats. The memory and the "
                f"speed are those of {job.precision.name}, and not the quantized model's."
            )
        else:
            harness.warn(
                f"It is a {method} checkpoint in floats, so the agreement does not show what "
                "that quantization lost. For that, name its original with baseline.model.name."
            )
    if quantization.rounds_activations and not (harness.scheme and harness.backend.is_pytorch):
        left_out.append("the activations as its input_activations say")
    if left_out:
        harness.warn(f"Unlike the checkpoint, this job does not round {', or '.join(left_out)}.")
