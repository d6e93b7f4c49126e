"""What the model's own library is asked, for the check of an export."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.backends.harness import Harness
from runner.errors import JobError
from runner.job import Job
from runner.system import machine

# The tasks that library_script.py has a call for, each with its name on a card.
CALLS = {
    "text-classification": "transformers' pipeline",
    "text-ranking": "transformers' pipeline",
    "zero-shot-classification": "transformers' pipeline",
    "token-classification": "transformers' pipeline",
    "image-classification": "transformers' pipeline",
    "question-answering": "transformers' model",
    "feature-extraction": "sentence-transformers' encode",
    "text-generation": "transformers' generate",
    "automatic-speech-recognition": "transformers' generate",
}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt")
_BYTES = {"float16": 2, "bfloat16": 2}


def sources(harness: Harness) -> dict[str, Any]:
    """Says where the library finds the source model, or why it has no call. Runs in a worker."""
    from runner.models.files import Files

    checkpoint, task, model = harness.checkpoint, harness.task, harness.job.model
    if task.name not in CALLS or not type(task).__module__.startswith("runner."):
        return {"no_call": f"the task {task.name} is a plug-in's"}
    try:
        # Other files than the checkpoint's, which copies all that it has found into the export.
        weights = Files(model).fetch_weights()
    except JobError:
        if not model.file:
            raise
        return {"no_call": f"the source has {model.file}, and no PyTorch weights"}
    dtype = checkpoint.saved_config.get("dtype") or checkpoint.saved_config.get("torch_dtype")
    base = tokenizer = processor = {"name": checkpoint.name, **checkpoint.where}
    top, adapter = base | {"subfolder": ""}, checkpoint.adapter
    if checkpoint.subfolder and task.medium and not checkpoint.first_of(*_PROCESSOR_FILES):
        processor = top
    if model.tokenizer:
        name = str(Path(model.tokenizer).expanduser())
        tokenizer = {"name": name, "trust_remote_code": model.trust_remote_code}
    elif adapter and adapter.find("tokenizer_config.json"):
        tokenizer = {"name": adapter.name, **adapter.where}
    elif checkpoint.subfolder and not checkpoint.first_of(*_TOKENIZER_FILES):
        tokenizer = top
    # transformers itself applies an adapter that lies beside the weights.
    adapter_folder = None
    if adapter and (adapter.name, adapter.subfolder) != (checkpoint.name, checkpoint.subfolder):
        adapter_folder = str(adapter.fetch("adapter_config.json").parent)
    return {
        "model": base,
        "tokenizer": tokenizer,
        "processor": processor,
        "adapter": adapter_folder,
        "has_modules": task.name == "feature-extraction" and checkpoint.has_modules,
        "is_quantized": bool(checkpoint.saved_quantization),
        "fp32_bytes": sum(path.stat().st_size for path in weights) * 4 // _BYTES.get(str(dtype), 4),
    }


def why_no_call(saved: dict[str, Any]) -> str | None:
    """`saved` is what the worker has told."""
    library = saved["library"]
    if "no_call" in library:
        return str(library["no_call"])
    if library["fp32_bytes"] > machine.FREE_SHARE * machine.available_bytes():
        return f"its {library['fp32_bytes'] / 2**30:,.1f} GiB in FP32 did not fit in memory"
    return None


def interpreter(job: Job, task: str) -> str:
    """The user's own, if the job names one. A back end's has only that back end's libraries."""
    if job.hardware.interpreter:
        return job.hardware.interpreter
    if task == "feature-extraction" and not find_spec("sentence_transformers"):
        raise JobError(
            "An embedder is checked against sentence-transformers, so nothing was written. "
            "Run pip install sentence-transformers."
        )
    return sys.executable


def request(
    job: Job, saved: dict[str, Any], inputs: list[Any], new_tokens: int | None
) -> dict[str, Any]:
    keys, library = saved["task_keys"], saved["library"]
    max_length, pooling = keys["max_length"], job.get("workload.pooling")
    if saved["task"] == "feature-extraction":
        if library["has_modules"]:
            max_length = job.get("workload.max_length")  # or else the library reads its own
        else:  # it is no model of that library's, and is pooled as docs/tasks.md says
            pooling = keys["pooling"].split(", ")
    generate = {"num_beams": job.get("workload.num_beams")}
    if saved["task"] == "text-generation":
        generate["max_new_tokens"] = new_tokens or job.get("workload.new_tokens")
    return library | {
        "task": saved["task"],
        "inputs": inputs,
        "keys": task_keys(job, saved["task"]),
        "config": job.model.config or {},
        "generation_config": job.model.generation_config or {},
        "generate": {key: value for key, value in generate.items() if value},
        "default_new_tokens": job.get("workload.default_new_tokens"),
        "max_length": max_length,
        "pair_max_length": saved["pair_max_length"] or max_length,
        "pooling": pooling,
    }


def task_keys(job: Job, name: str) -> dict[str, Any]:
    """The user's, over the defaults of the task that was chosen."""
    defaults = next((option for option in job.task_options if option["name"] == name), {})
    return defaults | {key: value for key, value in job.task.items() if value is not None}
