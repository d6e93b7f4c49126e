"""Chooses what trains: all the weights, a new LoRA, or the model's own adapter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runner.backends.harness import Harness
from runner.errors import UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.tasks.task import Task
from runner.workloads.training import feed

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

# PEFT's task type for each head that trains.
_TASK_TYPES = {
    "CausalLM": "CAUSAL_LM",
    "ImageTextToText": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
}


def check_precision(job: Job) -> None:
    if job.precision.quantized and job.precision.format not in ("nf4", "fp4"):
        raise UnsupportedError(
            f"{job.precision.name} weights cannot be trained, nor an adapter over them. Use bf16, "
            "or nf4 with workload.lora_rank."
        )


def check(job: Job, checkpoint: Checkpoint, task: Task) -> None:
    """Refuses what cannot train, before any weights load."""
    check_precision(job)
    adapter, rank = checkpoint.adapter, job.get("workload.lora_rank")
    if not (checkpoint.is_causal or checkpoint.head == "Seq2SeqLM" or feed.classifies(task)):
        raise UnsupportedError(
            f"Training takes a model for text-generation or text-classification, and this one's "
            f"task is {task.name}. Set task, or name another model."
        )
    if job.precision.quantized and not (adapter or rank):
        raise UnsupportedError(
            f"{job.precision.name} weights cannot be trained, but an adapter over them can. Set "
            "workload.lora_rank or model.adapter."
        )
    if adapter and rank:
        raise UnsupportedError(
            f"The adapter '{adapter.name}' trains with its own rank. Unset workload.lora_rank."
        )
    if adapter and (adapter.name, adapter.subfolder) == (checkpoint.name, checkpoint.subfolder):
        raise UnsupportedError(
            f"'{adapter.name}' holds both a model and an adapter, which transformers would load "
            "frozen. Move the adapter to a folder of its own, and name that with model.adapter."
        )


def load(harness: Harness) -> Any:
    """Returns the model to train, inside a PeftModel where an adapter trains."""
    import torch

    job, checkpoint, rank = harness.job, harness.checkpoint, harness.job.get("workload.lora_rank")
    # The saved weights lack the rows of the tokens that an adapter adds.
    vocabulary = checkpoint.vocabulary
    if checkpoint.added_tokens:
        harness.config.get_text_config().vocab_size -= checkpoint.added_tokens
    harness.load()
    model = harness.model
    torch.manual_seed(job.seed)
    if checkpoint.added_tokens:
        model.resize_token_embeddings(vocabulary)
    if job.get("workload.gradient_checkpointing"):
        _enable_checkpointing(model)
    if checkpoint.adapter:
        from runner.models import adapter

        model = adapter.attach(checkpoint, model, is_trainable=True)
    elif rank:
        model = _with_new_lora(model, checkpoint.head, rank)
    else:
        return model
    # So that the saved adapter finds its base model from any folder, and at any later time.
    config, folder = model.active_peft_config, checkpoint.model.folder
    base = (folder / checkpoint.subfolder).absolute() if folder else checkpoint.name
    config.base_model_name_or_path, config.revision = str(base), checkpoint.commit
    return model


def adapter_parameters(job: Job, checkpoint: Checkpoint) -> int:
    """How many values the job's adapter trains, or 0 where it has none. It reads no weights."""
    rank = job.get("workload.lora_rank")
    if not (rank or checkpoint.adapter):
        return 0
    import peft
    import torch

    from runner.models.files import ADAPTER_CONFIG

    with torch.device("meta"):
        model = checkpoint.random_model(checkpoint.head)
        if checkpoint.adapter:
            folder = checkpoint.adapter.fetch(ADAPTER_CONFIG).parent
            config = peft.PeftConfig.from_pretrained(str(folder))
            config.inference_mode = False
            model = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
        else:
            model = _with_new_lora(model, checkpoint.head, rank)
    return int(model.get_nb_trainable_parameters()[0])


def record(model: Any, measurement: Measurement) -> None:
    """Reads back from the model what has trained, and how."""
    trained = {name: w.numel() for name, w in model.named_parameters() if w.requires_grad}
    measurement.metrics["trainable_parameters"] = sum(trained.values())
    observed = measurement.observed
    layers = (layer for layer in model.modules() if layer.training)
    flags = (getattr(layer, "gradient_checkpointing", False) for layer in layers)
    observed["gradient_checkpointing"] = any(flags)
    if adapter := observed.pop("adapter", None):  # that key names one that was merged
        observed["trained_adapter"] = adapter
    if not (config := getattr(model, "active_peft_config", None)):
        total = sum(weight.numel() for weight in model.parameters())
        observed["trained"] = "all the weights"
    else:
        total = model.get_nb_trainable_parameters()[1]  # which unpacks 4-bit weights
        targets = {name.rpartition(".")[2] for name in model.targeted_module_names}
        rank = f" of rank {config.r}" if hasattr(config, "r") else ""
        observed["trained"] = f"{config.peft_type.value}{rank} on {', '.join(sorted(targets))}"
        whole = {n.split(".modules_to_save.")[0] for n in trained if ".modules_to_save." in n}
        if names := sorted({name.rpartition(".")[2] for name in whole}):
            observed["trained"] += f", and all of {', '.join(names)}"
    observed["frozen_parameters"] = total - sum(trained.values())


def _with_new_lora(model: Any, head: str, rank: int) -> Any:
    """With PEFT's defaults. Where it has none for the architecture's layers, it adapts them all."""
    import peft

    defaults = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    targets = None if model.config.model_type in defaults else "all-linear"
    config = peft.LoraConfig(r=rank, target_modules=targets, task_type=_TASK_TYPES[head])
    return peft.get_peft_model(model, config)


def _enable_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise UnsupportedError(
            f"transformers has no gradient checkpointing for a {model.config.model_type} model. "
            "Set workload.gradient_checkpointing=false."
        )
    # Later releases of transformers 5 warn of the older name.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})
