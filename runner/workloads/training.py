"""What a training step of a causal model costs."""

import itertools
import math
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.backends import suitability
from runner.backends.harness import Harness, open_backend
from runner.channel import Channel
from runner.errors import JobError, RefusedError, UnsupportedError
from runner.inputs import batches, spool
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count, Positive, Text
from runner.session import Session
from runner.workloads.timed import TimedCall, TimedWorkload

# Longer jobs cycle through the same batches.
MAX_BATCHES = 1000


@dataclass(frozen=True)
class Training(TimedWorkload):
    batch_size: Count
    input_tokens: Count
    learning_rate: Positive
    save_to: Text | None

    default_model = "distilbert/distilgpt2"
    mode = "train"
    columns = ("ms_per_token", "input_tokens_per_s", "loss_first", "loss_last")
    tuning_keys = ("batch_size", "learning_rate", "save_to")

    @property
    def builtin_texts(self) -> str:
        return "comments.csv"

    @property
    def writes(self) -> Path | None:
        return Path(self.save_to).expanduser().absolute() if self.save_to else None

    def check(self, job: Job) -> None:
        if self.input_tokens < 2:
            raise RefusedError("A loss needs two tokens. Raise workload.input_tokens.")

    def check_before_imports(self, job: Job) -> None:
        suitability.check(job)

    def plan(self, job: Job, session: Session) -> Measurement:
        return session.rehearse(*self.timed_call(job, session))

    def timed_call(self, job: Job, session: Session) -> TimedCall:
        if job.precision.quantized:
            raise UnsupportedError(f"{job.precision.name} weights cannot be trained. Use bf16.")
        if self.writes and any(self.writes.glob("*")):  # only a resumed command gets this far
            raise JobError(f"'{self.writes}' is not empty. Remove it, or name another folder.")
        return TimedCall(job, measure)


def measure(job: Job, channel: Channel) -> Measurement:
    import torch

    from runner.system.device import dtype_name

    workload = job.workload
    assert isinstance(workload, Training)
    harness, size, length = open_backend(job, channel), workload.batch_size, workload.input_tokens
    if not harness.checkpoint.is_causal:
        raise UnsupportedError("Training takes a causal model, such as model=gpt_nano.")
    if adapter := harness.checkpoint.adapter:
        raise UnsupportedError(
            f"workload=training trains all the weights, and cannot train the adapter "
            f"'{adapter.name}' alone. Name a model with no adapter, or merge it with peft first."
        )
    harness.checkpoint.need_positions(length, f"{length:,} tokens")
    steps = min(MAX_BATCHES, (job.timing.warmup or 0) + (job.timing.runs or MAX_BATCHES) + 1)
    rows = pack(harness.tokenizer, spool.plain_texts(channel.scratch), steps * size, length)
    harness.checkpoint.check_ids(max(map(max, rows)))
    harness.load()
    feed = itertools.cycle([harness.place({"input_ids": b}) for b in batches.chunks(rows, size)])

    torch.manual_seed(job.seed)
    model, losses = harness.model.train(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=workload.learning_rate)
    scales_loss = job.precision.format == "fp16" and model.dtype == torch.float32
    scaler = torch.amp.GradScaler(model.device.type, enabled=scales_loss)

    def step(_: None) -> None:
        ids = next(feed)["input_ids"]
        with harness.arithmetic():
            output = model(input_ids=ids, labels=ids, use_cache=False)
        loss = output.loss
        harness.measurement.observed["compute_dtype"] = dtype_name(output.logits.dtype)
        del output  # its logits would be held through the backward pass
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
    if workload.writes:
        _save(harness, workload.writes)
    return measurement


def pack(tokenizer: Any, texts: Iterable[str], rows: int, length: int) -> list[list[int]]:
    """Packs the texts into full rows, with an end token after each, repeating them as needed."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    stream = (i for text in texts for i in tokenizer.encode(text, add_special_tokens=False) + end)
    return batches.chunks(list(itertools.islice(itertools.cycle(stream), rows * length)), length)


def _save(harness: Harness, folder: Path) -> None:
    saved = harness.channel.scratch / "saved"
    if saved.exists():  # by this job's first process
        return
    if not all(weight.isfinite().all() for weight in harness.model.parameters()):
        raise JobError("The last step left weights that are not finite. Lower the learning rate.")
    harness.channel.stage("saving the model")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder.parent) as partial:
        model_folder = Path(partial, "model")
        harness.model.save_pretrained(model_folder)
        harness.tokenizer.save_pretrained(model_folder)
        model_folder.replace(folder)  # fails safely if the folder has been filled meanwhile
    saved.touch()
    harness.measurement.observed["saved_to"] = str(folder)
