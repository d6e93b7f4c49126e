"""What the model's own library is asked, for the check of an export."""

import dataclasses
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.backends.harness import Harness
from runner.errors import JobError
from runner.job import Job
from runner.models.files import Files
from runner.system import machine

_EMBEDDING = ("feature-extraction", "retrieval")
# The tasks that library_script.py asks no pipeline for, besides those that generate.
_CALLS = {"question-answering": "transformers' model"}
_CALLS |= dict.fromkeys(_EMBEDDING, "sentence-transformers' encode")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt")


@dataclasses.dataclass
class Source:
    """The source model, as the library finds it."""

    no_call: str | None = None  # why the library cannot be asked
    is_quantized: bool = False
    fp32_bytes: int = 0
    request: dict[str, Any] = dataclasses.field(default_factory=dict)  # the worker's part of it

    def why_no_call(self) -> str | None:
        """Call it when the worker has ended, since it looks at the free memory."""
        if self.fp32_bytes > machine.FREE_SHARE * machine.available_bytes():
            return f"its {self.fp32_bytes / 2**30:,.1f} GiB in FP32 did not fit in memory"
        return self.no_call


def source(harness: Harness) -> Source:
    """Runs in the worker."""
    checkpoint, task, model = harness.checkpoint, harness.task, harness.job.model
    if not type(task).__module__.startswith("runner."):
        return Source(no_call=f"the task {task.name} is a plug-in's")
    try:
        # Other files than the checkpoint's, which copies all that it has found into the export.
        weights = Files(model).fetch_weights()
    except JobError:
        if not model.file:
            raise
        return Source(no_call=f"the source has {model.file}, and no PyTorch weights")
    size = sum(path.stat().st_size for path in weights)
    dtype = checkpoint.saved_config.get("dtype") or checkpoint.saved_config.get("torch_dtype")
    return Source(
        is_quantized=bool(checkpoint.saved_quantization),
        fp32_bytes=2 * size if dtype in ("float16", "bfloat16") else size,
        request={"task": task.name, "takes": task.takes} | _places(harness) | _lengths(harness),
    )


def _places(harness: Harness) -> dict[str, Any]:
    """For each part of the model, the arguments of `from_pretrained`."""
    checkpoint, model, adapter = harness.checkpoint, harness.job.model, harness.checkpoint.adapter
    base = {"name": checkpoint.name, **checkpoint.where}
    top = base | {"subfolder": ""}
    tokenizer: dict[str, Any] | None = base
    if not harness.task.has_tokenizer:
        tokenizer = None
    elif model.tokenizer:
        name = str(Path(model.tokenizer).expanduser())
        tokenizer = {"name": name, "trust_remote_code": model.trust_remote_code}
    elif adapter and adapter.find("tokenizer_config.json"):
        tokenizer = {"name": adapter.name, **adapter.where}
    elif checkpoint.subfolder and not checkpoint.first_of(*_TOKENIZER_FILES):
        tokenizer = top
    is_processor_on_top = checkpoint.subfolder and not checkpoint.first_of(*_PROCESSOR_FILES)
    # transformers itself applies an adapter that lies beside the weights.
    adapter_folder = None
    if adapter and (adapter.name, adapter.subfolder) != (checkpoint.name, checkpoint.subfolder):
        adapter_folder = str(adapter.fetch("adapter_config.json").parent)
    return {
        "model": base,
        "tokenizer": tokenizer,
        "processor": top if is_processor_on_top else base,
        "adapter": adapter_folder,
    }


def _lengths(harness: Harness) -> dict[str, Any]:
    """Where texts are cut and, for an embedder, how it pools. None leaves that to the library."""
    task, job = harness.task, harness.job
    max_length = getattr(task, "max_length", None)
    if task.name not in _EMBEDDING:
        pair_max_length = getattr(harness.pair_task, "max_length", max_length)
        return {"max_length": max_length, "pair_max_length": pair_max_length}
    if harness.checkpoint.has_modules:
        max_length, pooling = job.get("workload.max_length"), job.get("workload.pooling")
        return {"has_modules": True, "max_length": max_length, "pooling": pooling}
    # It is no model of that library's, and is pooled as docs/tasks.md says.
    pooling = task.observe()["pooling"].split(", ")
    return {"has_modules": False, "max_length": max_length, "pooling": pooling}


def request(job: Job, source: Source, inputs: list[Any], new_tokens: int | None) -> dict[str, Any]:
    """All that library_script.py gets. `job` holds the user's own settings."""
    return source.request | {
        "generates": job.workload.mode == "generate",
        "inputs": inputs,
        "keys": task_keys(job, source.request["task"], job.task),
        "config": job.model.config or {},
        "generation_config": job.model.generation_config or {},
        "num_beams": job.get("workload.num_beams"),
        "new_tokens": new_tokens or job.get("workload.new_tokens"),
        "default_new_tokens": job.get("workload.default_new_tokens"),
    }


def task_keys(job: Job, name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The keys that a user has given, over the defaults of the task of this name."""
    defaults = next((option for option in job.task_options if option["name"] == name), {})
    return defaults | {key: value for key, value in given.items() if value is not None}


def call_name(job: Job, task: str) -> str:
    if job.workload.mode == "generate":
        return "transformers' generate"
    return _CALLS.get(task, "transformers' pipeline")


def interpreter(job: Job, task: str) -> str:
    """The user's own, if the job names one. A back end's has only that back end's libraries."""
    if job.hardware.interpreter:
        return job.hardware.interpreter
    if task in _EMBEDDING and not find_spec("sentence_transformers"):
        raise JobError(
            "An embedder is checked against sentence-transformers, so nothing was written. "
            "Run pip install sentence-transformers."
        )
    return sys.executable
