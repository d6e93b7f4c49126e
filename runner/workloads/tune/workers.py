"""What a tune runs in workers. A worker that is kept also keeps its last model."""

import dataclasses
import gc
from typing import TYPE_CHECKING, Any

from runner.channel import Channel
from runner.job import Job
from runner.result import Measurement
from runner.workloads import encoder, generation, generation_fidelity

if TYPE_CHECKING:
    from runner.backends.base import Backend

_held: dict[Any, "Backend"] = {}


def probe(job: Job, channel: Channel) -> Measurement:
    """What the space of settings depends on."""
    import torch

    from runner.backends.files import Files
    from runner.device import open_device

    device, files = open_device(job.hardware), Files(job.model)
    channel.send(environment=device.environment() | files.version)
    theirs = Files(job.as_baseline().model).version
    channel.send(environment={f"baseline_{key}": fact for key, fact in theirs.items()})
    halves = {"bf16": torch.bfloat16, "fp16": torch.float16}
    facts = {
        "generates": files.generates,
        "is_cuda": device.is_cuda,
        "emulated": [name for name, dtype in halves.items() if device.emulates(dtype)],
    }
    return Measurement(observed=facts)


def _backend(job: Job, channel: Channel) -> "Backend":
    import torch

    from runner.backends.base import open_backend

    key = repr(
        (job.model, job.precision, job.optimization, job.hardware, job.workload.worker_count)
    )
    if backend := _held.pop(key, None):
        sizes = {k: v for k, v in backend.found.metrics.items() if k == "weights_bytes"}
        backend.job, backend.found = job, dataclasses.replace(backend.found, metrics=sizes)
        if backend.device.limit:  # a kept worker starts each task with none
            backend.device.limit_memory(backend.device.limit)
    else:
        _held.clear()
        torch.compiler.reset()
        gc.collect()
        backend = open_backend(job, channel)
    _held[key] = backend
    return backend


def try_encoder(job: Job, channel: Channel, side: str | None) -> Measurement:
    """An encoder job that also leaves its answers, as one side of an agreement does."""
    shard = encoder.Shard(job, channel, backend=_backend(job, channel))
    found = encoder.timed(shard, keep=side)
    found.observed["labels"] = shard.model.labels
    return dataclasses.replace(found, outputs=[])


def try_generator(job: Job, channel: Channel, side: str | None) -> Measurement:
    """Times one batch at a fixed length. With a side, it then answers all the prompts."""
    from runner.backends.generator import Generator

    workload = job.workload
    assert isinstance(workload, generation.Generation)
    generator = Generator(_backend(job, channel))
    prompts = generation.prompts_for(generator, workload)
    generation.load_model(generator, workload)
    fixed = dataclasses.replace(workload, fixed_length=True)
    found = generation.timed(generator, prompts, fixed, most=workload.batch_size)
    pairs = generation_fidelity.pairs(generator, prompts, workload, side) if side else []
    return dataclasses.replace(found, outputs=pairs)
