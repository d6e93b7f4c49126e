"""Says before a conversion, and before its download, that it cannot fit, and what would.

Each size is a lower bound from the config, so nothing is refused that could have run.
"""

from runner.backends import scheme
from runner.backends.interface import backend_of
from runner.job import Job
from runner.models import memory
from runner.models.checkpoint import Checkpoint
from runner.system import cache, machine, room
from runner.system.sizes import readable

_SMALLER = "Use a smaller model."
_BYTES_PER_WEIGHT = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "int10": 1.25, "int8": 1, "fp8": 1}
_FEWEST_BYTES_PER_WEIGHT = 0.5


def check(job: Job, checkpoint: Checkpoint, disk_copies: int, runs_in_memory: bool) -> None:
    """The weights are written `disk_copies` times, and then loaded on the CPU if they run there."""
    engine = backend_of(job).engine(job.workload.mode)
    try:
        in_layers, in_tables = memory.parameter_counts(checkpoint)
    except ValueError:  # transformers has no such model, as the conversion will say
        return
    if engine not in scheme.DECODERS or job.model.random_weights:
        fix = _SMALLER
        if checkpoint.head == "CausalLM":
            fix = "optimization=native, onnx and openvino convert saved weights layer by layer."
        room.need_memory(4 * (in_layers + in_tables), "Converting this model in FP32", fix)
    needed = in_layers * _bytes_per_weight(job, checkpoint, engine)
    most = room.free_disk_bytes(cache.root()) / max(1, disk_copies)
    if runs_in_memory:
        most = min(most, machine.available_bytes())
    fix = _SMALLER
    for name in ("int4", "int8") if engine in scheme.DECODERS else ():
        size = in_layers * scheme.bytes_of_format(name)
        if size <= most and not checkpoint.saved_quantization:
            fix = f"With precision={name}, its layers take about {readable(size)}."
    what = f"This model in {job.precision.format}"
    if runs_in_memory:
        room.need_memory(needed, what, fix)
    room.need_disk(cache.root(), disk_copies * needed, what, f"{room.CACHE_FIX} {fix}")


def _bytes_per_weight(job: Job, checkpoint: Checkpoint, engine: str | None) -> float:
    size = _BYTES_PER_WEIGHT.get(job.precision.format, _FEWEST_BYTES_PER_WEIGHT)
    saved = checkpoint.saved_config.get("dtype") or checkpoint.saved_config.get("torch_dtype")
    if engine == scheme.NATIVE_DECODER and saved == "bfloat16":  # which it keeps them in
        return min(size, 2)
    return size
