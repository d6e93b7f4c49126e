"""What a tune runs in workers. A worker that is kept also keeps its last model."""

import dataclasses
import gc
from typing import Any

from runner.backends.harness import open_backend
from runner.channel import Channel
from runner.job import Job
from runner.result import Measurement
from runner.workloads import inference

_LAYER_COUNTS = ("num_decoder_layers", "decoder_layers", "num_hidden_layers", "n_layer")
_kept: dict[str, Any] = {}


def probe(job: Job, channel: Channel) -> Measurement:
    """Reads what the back ends' candidates depend on."""
    from runner.models.files import Files
    from runner.system.device import DTYPES, open_device

    device = open_device(job.hardware)
    files = Files(job.model)
    channel.send(environment=device.environment() | files.version)
    baseline = Files(job.as_baseline().model).version
    channel.send(environment={f"baseline_{key}": fact for key, fact in baseline.items()})
    emulated = [name for name, dtype in DTYPES.items() if device.emulates(dtype)]
    layers = next(filter(None, map(files.saved_config.get, _LAYER_COUNTS)), 0)
    return Measurement(observed={"is_cuda": device.is_cuda, "emulated": emulated, "layers": layers})


def run(job: Job, channel: Channel, side: str | None) -> Measurement:
    import torch

    workers = job.workload.worker_count
    key = repr((job.model, job.precision, job.optimization, job.hardware, workers))
    if harness := _kept.pop(key, None):
        metrics = harness.measurement.metrics
        sizes = {k: metrics[k] for k in ("weights_bytes", "quantized_share") if k in metrics}
        harness.measurement = dataclasses.replace(harness.measurement, metrics=sizes)
        harness.job = harness.loaded.job = job
        if harness.device.limit:  # a kept worker starts each call with none
            harness.device.limit_memory(harness.device.limit)
    else:
        _kept.clear()
        torch.compiler.reset()
        gc.collect()
        harness = open_backend(job, channel)
    measurement = inference.running(harness).trial(harness, side)
    _kept[key] = harness
    return measurement
