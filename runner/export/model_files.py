"""Copies what a loaded model has read into an export's folder. Runs in its worker."""

import dataclasses
import json
import shutil
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from runner.api import predict_worker
from runner.backends.conversions import WARNINGS
from runner.backends.harness import Harness
from runner.channel import Channel
from runner.errors import JobError
from runner.export import library
from runner.inputs import requests
from runner.job import Job
from runner.result import Measurement
from runner.system import cache, environment, machine

_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ALWAYS = ("transformers", "numpy")
_FOR_MEDIUM = {"image": ("pillow",), "audio": ("soundfile", "soxr")}


def describe(job: Job, channel: Channel) -> Measurement:
    task, tokenizer = predict_worker.harness().task, predict_worker.harness().tokenizer
    has_template = bool(getattr(tokenizer, "chat_template", None))
    takes_chats = has_template and getattr(task, "chat", None) is not False
    takes = [kind for kind in task.takes if kind != "chat" or takes_chats]
    keys = task.observe() | {"max_length": getattr(task, "max_length", None)}
    observed = {"task": task.name, "takes": takes, "texts": task.builtin_texts, "task_keys": keys}
    if requests.has_length(job, takes):
        observed["decoding"] = _decoding(predict_worker.harness())
    return Measurement(observed=observed)


def _decoding(harness: Harness) -> dict[str, Any]:
    """What a call with no `new_tokens` gets, as the arguments of transformers' `generate`."""
    keys: Any = harness.job.workload
    arguments = harness.decoding(keys, keys.measured_tokens).describe()
    if harness.checkpoint.saved_limit(0) and not keys.new_tokens:
        saved = harness.checkpoint.generation_config
        name = "max_new_tokens" if saved.get("max_new_tokens") else "max_length"
        del arguments["max_new_tokens"]
        arguments[name] = saved[name]
    del arguments["do_sample"]  # which is off in this worker
    return arguments


def save(job: Job, channel: Channel, folder: str) -> Measurement:
    """Call it after a prediction, since some files are read only then."""
    from runner.export.harness import Facts
    from runner.models import digest

    harness: Harness = predict_worker.harness()
    checkpoint, target, device = harness.checkpoint, Path(folder), harness.device
    checkpoint.read_json("generation_config.json")
    _copy_checkpoint(harness, target)
    conversions = []
    for number, source in enumerate(harness.conversions, 1):
        name = "onnx" if any(source.glob("*.onnx")) else job.optimization.name
        conversions.append(name + f"-{number}" * (number > 1))
        own = shutil.ignore_patterns(*cache.OWN_FILES, WARNINGS)
        shutil.copytree(source, target / conversions[-1], ignore=own, dirs_exist_ok=True)
    names = harness.backend.requirements(job, device.is_cuda)
    facts = Facts(
        device=device.name,
        compute_dtype=str(device.compute_dtype).removeprefix("torch."),
        threads=device.threads,
        needs_torch="torch" in names,
        takes_token_types=harness.tokenizer is not None and checkpoint.takes_token_types,
        needs_vnni=_needs_vnni(harness),
        conversions=conversions,
    )
    observed = {
        "facts": dataclasses.asdict(facts),
        "recipe": harness.measurement.observed.get("recipe"),
        "requirements": [_pinned(name) for name in (*names, *_shared(harness, target))],
        "source": _source(harness, target),
        "interpreter": environment.of_interpreter(),
        "library": library.sources(harness),
        "pair_max_length": getattr(harness.pair_task, "max_length", None),
        # Under the names that a result's `observed` has.
        "measured_as": {
            "revision": checkpoint.revision,
            "model_digest": digest.observe(checkpoint).get("model_digest"),
            "task": harness.task.name,
            "device": device.name,
        },
    }
    return Measurement(observed=observed)


def _copy_checkpoint(harness: Harness, target: Path) -> None:
    import safetensors.numpy

    checkpoint = harness.checkpoint
    used = checkpoint.used | (checkpoint.merged.used if checkpoint.merged else {})
    # The files of the subfolder move to the top, and win over those that are there.
    subfolder = PurePosixPath(checkpoint.subfolder)
    for name, source in sorted(
        used.items(), key=lambda f: PurePosixPath(f[0]).is_relative_to(subfolder)
    ):
        path = PurePosixPath(name)
        own = path.relative_to(subfolder) if path.is_relative_to(subfolder) else path
        if ".." in own.parts:
            raise JobError(f"The model reads {name}, which lies outside its folder. Move it there.")
        (destination := target / own).parent.mkdir(parents=True, exist_ok=True)
        if own.name in _WEIGHTS and len(own.parts) > 1:  # of a module after the pooling
            weights = checkpoint.read_weights(f"/{path.parent}")
            destination.with_name(_WEIGHTS[0]).write_bytes(safetensors.numpy.save(weights))
        elif not own.name.startswith("adapter_"):
            shutil.copyfile(source, destination)
    config = checkpoint.saved_config | (harness.job.model.config or {})
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if harness.job.model.generation_config:
        changed = json.dumps(checkpoint.generation_config, indent=2)
        (target / "generation_config.json").write_text(changed + "\n")
    if harness.tokenizer is not None:
        # A new one, since a tokenizer saves the truncation that it was last called with.
        type(checkpoint)(harness.job.model).tokenizer.save_pretrained(target)
    if harness.job.model.trust_remote_code:
        for source in checkpoint.fetch("config.json").parent.glob("*.py"):
            shutil.copyfile(source, target / source.name)


def _needs_vnni(harness: Harness) -> bool:
    """Whether it multiplies by full int8 weights, and was checked only where no sum overflows."""
    job = harness.job
    if job.precision.format != "int8" or machine.int8_overflows() or harness.device.is_cuda:
        return False
    # These choose their own range of weights.
    if job.model.file or job.optimization.name == "ctranslate2":
        return True
    # Made on a CPU without VNNI, these recipes keep their weights within 7 bits.
    recipe = harness.measurement.observed.get("recipe")
    if job.workload.mode == "forward":
        return recipe not in (None, "weight_only")
    return bool(recipe == "rotated" and not job.precision.block_size)


def _shared(harness: Harness, target: Path) -> list[str]:
    names = [*_ALWAYS, *_FOR_MEDIUM.get(harness.task.medium or "", ())]
    if (target / "tokenizer.json").exists():
        names.append("tokenizers")
    elif any(path.suffix in (".model", ".spm") for path in target.iterdir()):
        names.append("sentencepiece")
    if "chat" in harness.task.takes and harness.tokenizer.chat_template:
        names.append("jinja2")
    return names


def _pinned(requirement: str) -> str:
    """Without a local version such as +cpu, which only one index has."""
    name = requirement.partition("[")[0]
    for installed in (name, f"{name}-gpu"):
        try:
            return f"{requirement}=={metadata.version(installed).partition('+')[0]}"
        except metadata.PackageNotFoundError:
            continue
    return requirement


def _source(harness: Harness, target: Path) -> dict[str, Any]:
    """Where the weights come from, and under which licence."""
    checkpoint = harness.checkpoint
    source = {"model": _origin(checkpoint, target, "")}
    if checkpoint.adapter:
        source["adapter"] = _origin(checkpoint.adapter, target, "ADAPTER-")
    return source


def _origin(files: Any, target: Path, prefix: str) -> dict[str, Any]:
    import huggingface_hub
    import yaml

    from runner.models.files import FetchError

    name = files.model.folder.resolve().name if files.model.folder else files.name
    origin = {"name": name, "commit": files.commit, "licence": None, "licence_files": []}
    try:
        card = files.find("/README.md")
        stated = (huggingface_hub.metadata_load(card) if card else None) or {}
        origin["licence"] = stated.get("license_name") or stated.get("license")
        for file in _LICENCES:
            if path := files.find(f"/{file}"):
                shutil.copyfile(path, target / f"{prefix}{file}")
                origin["licence_files"].append(f"{prefix}{file}")
    except (FetchError, ValueError, yaml.YAMLError):
        origin["is_unread"] = True
    return origin
