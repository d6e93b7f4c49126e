"""What a training step costs, of all the weights or of an adapter."""

import contextlib
import itertools
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.backends import suitability
from runner.backends.harness import Harness, open_backend
from runner.channel import Channel
from runner.errors import JobError, RefusedError
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count, Positive, Text
from runner.session import Session
from runner.workloads import inference
from runner.workloads.timed import TimedCall, TimedWorkload
from runner.workloads.training import feed, trainable

# Longer jobs cycle through the same batches.
MAX_BATCHES = 1000


@dataclass(frozen=True)
class Training(TimedWorkload):
    batch_size: Count
    input_tokens: Count
    learning_rate: Positive
    save_to: Text | None
    lora_rank: Count | None = None
    gradient_checkpointing: bool = False

    default_model = "distilbert/distilgpt2"
    mode = "train"
    columns = (
        *("ms_per_token", "input_tokens_per_s", "loss_first", "loss_last"),
        "trainable_parameters",
    )
    tuning_keys = ("batch_size", "learning_rate", "save_to", "lora_rank", "gradient_checkpointing")

    @property
    def builtin_texts(self) -> str:
        return "comments.csv"

    @property
    def writes(self) -> Path | None:
        return Path(self.save_to).expanduser().absolute() if self.save_to else None

    @property
    def max_length(self) -> int:
        """Where a classifier's task cuts its texts."""
        return self.input_tokens

    def check(self, job: Job) -> None:
        if self.input_tokens < 2:
            raise RefusedError("A loss needs two tokens. Raise workload.input_tokens.")
        if self.lora_rank and self.save_to and job.model.random_weights:
            raise RefusedError(
                "An adapter is of no use without its base model, and random weights are not "
                "saved. Unset workload.lora_rank or workload.save_to."
            )

    def check_before_imports(self, job: Job) -> None:
        trainable.check_precision(job)
        suitability.check(job)

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(*self.timed_call(job, session))

    def timed_call(self, job: Job, session: Session) -> TimedCall:
        if self.writes and any(self.writes.glob("*")):  # only a resumed command gets this far
            raise JobError(f"'{self.writes}' is not empty. Remove it, or name another folder.")
        if session.reading.needs_task:  # a classifier takes pairs
            inference.settle_inputs(job, session)
        return TimedCall(job, measure)


def measure(job: Job, channel: Channel) -> Measurement:
    import torch

    from runner.system.device import dtype_name

    workload = job.workload
    assert isinstance(workload, Training)
    harness, size, length = open_backend(job, channel), workload.batch_size, workload.input_tokens
    trainable.check(job, harness.checkpoint, harness.task)
    harness.checkpoint.need_positions(length, f"{length:,} tokens")
    steps = min(MAX_BATCHES, (job.timing.warmup or 0) + (job.timing.runs or MAX_BATCHES) + 1)
    arrays = feed.make_batches(harness, steps, size, length)
    model, losses = trainable.load(harness).train(), []
    placed = itertools.cycle([harness.place(batch) for batch in arrays])
    options = {} if feed.classifies(harness.task) else {"use_cache": False}

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=workload.learning_rate)
    is_fp16 = job.precision.format == "fp16" or model.dtype == torch.float16
    scales_loss = is_fp16 and all(weight.dtype == torch.float32 for weight in weights)
    scaler = torch.amp.GradScaler(model.device.type, enabled=scales_loss)

    def step(_: None) -> None:
        with harness.arithmetic():
            output = model(**next(placed), **options)
        loss = output.loss
        harness.measurement.observed["compute_dtype"] = dtype_name(output.logits.dtype)
        del output  # its logits would be held through the backward pass
        with contextlib.ExitStack() as stack:
            if workload.gradient_checkpointing:
                # Layers run again here, and need the same attention kernel. They restore autocast.
                stack.enter_context(harness.arithmetic())
                stack.enter_context(torch.autocast(model.device.type, enabled=False))
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.detach())

    def count(*_: None) -> dict[str, float]:
        if not math.isfinite(losses[-1].item()):
            raise JobError(
                f"The loss is not finite at step {len(losses)} in {job.precision.name}. "
                "Lower workload.learning_rate, or use fp32."
            )
        return {"items": size, "input_tokens": size * length}

    measurement = harness.measure(harness.bench(step, count), [None])
    measurement.metrics |= {"loss_first": losses[0].item(), "loss_last": losses[-1].item()}
    measurement.observed["steps"] = len(losses)
    trainable.record(model, measurement)
    if workload.writes:
        _save(harness, model, workload.writes)
    return measurement


def _save(harness: Harness, model: Any, folder: Path) -> None:
    """Of a model with an adapter, only that is saved."""
    saved = harness.channel.scratch / "saved"
    if saved.exists():  # by this job's first process
        return
    if not all(weight.isfinite().all() for weight in model.parameters() if weight.requires_grad):
        raise JobError("The last step left weights that are not finite. Lower the learning rate.")
    harness.channel.stage("saving the model")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder.parent) as partial:
        model_folder = Path(partial, "model")
        model.save_pretrained(model_folder)
        harness.tokenizer.save_pretrained(model_folder)
        model_folder.replace(folder)  # fails safely if the folder has been filled meanwhile
    saved.touch()
    harness.measurement.observed["saved_to"] = str(folder)
