"""Copies what a loaded model has read into an export's folder."""

from __future__ import annotations

import json
import shutil
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import huggingface_hub
import safetensors.numpy
import yaml

from runner.backends.conversions import WARNINGS
from runner.backends.harness import Harness
from runner.backends.speculation import draft_model
from runner.errors import JobError
from runner.models.files import FetchError, Files
from runner.system import cache

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def copy(harness: Harness, target: Path) -> list[str]:
    """Returns the names of the folders that hold the back end's conversions."""
    target.mkdir(parents=True, exist_ok=True)
    _copy_used_files(harness.checkpoint, target)
    copy_settings(harness, target)
    return copy_conversions(harness, target)


def copy_settings(harness: Harness, target: Path) -> None:
    """Writes the configs with the job's changes, the tokenizer, and the model's own code."""
    checkpoint, model = harness.checkpoint, harness.job.model
    config = checkpoint.saved_config | (model.config or {})
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if model.generation_config:
        changed = json.dumps(checkpoint.generation_config, indent=2)
        (target / "generation_config.json").write_text(changed + "\n")
    elif saved := checkpoint.find("generation_config.json"):
        shutil.copyfile(saved, target / saved.name)
    if harness.task.has_tokenizer:
        # A new one, since a tokenizer saves the truncation that it was last called with.
        tokenizer = type(checkpoint)(model).tokenizer
        tokenizer.chat_template = harness.tokenizer.chat_template  # which may be a processor's
        tokenizer.save_pretrained(target)
    if model.trust_remote_code:
        for source in checkpoint.fetch("config.json").parent.glob("*.py"):
            shutil.copyfile(source, target / source.name)


def copy_conversions(harness: Harness, target: Path) -> list[str]:
    names = []
    for number, source in enumerate(harness.conversions, 1):
        name = "onnx" if any(source.glob("*.onnx")) else harness.job.optimization.name
        names.append(name if number == 1 else f"{name}-{number}")
        of_the_cache = shutil.ignore_patterns(*cache.OWN_FILES, WARNINGS)
        shutil.copytree(source, target / names[-1], ignore=of_the_cache, dirs_exist_ok=True)
    return names


def _copy_used_files(checkpoint: Checkpoint, target: Path) -> None:
    used = checkpoint.used | (checkpoint.merged.used if checkpoint.merged else {})
    # The files of the subfolder move to the top, and win over those that are there.
    subfolder = PurePosixPath(checkpoint.subfolder)
    for name in sorted(used, key=lambda name: PurePosixPath(name).is_relative_to(subfolder)):
        path = PurePosixPath(name)
        moved = path.relative_to(subfolder) if path.is_relative_to(subfolder) else path
        if ".." in moved.parts:
            raise JobError(f"The model reads {name}, which lies outside its folder. Move it there.")
        destination = target / moved
        destination.parent.mkdir(parents=True, exist_ok=True)
        if moved.name in _WEIGHTS and len(moved.parts) > 1:  # of a module after the pooling
            weights = checkpoint.read_weights(f"/{path.parent}")
            destination.with_name(_WEIGHTS[0]).write_bytes(safetensors.numpy.save(weights))
        elif not moved.name.startswith("adapter_"):
            shutil.copyfile(used[name], destination)


def origin(harness: Harness, target: Path, shown_as: str = "model/") -> dict[str, str]:
    """Says for the card where the weights come from, and copies their licence files."""
    sources = {"model": harness.checkpoint, "adapter": harness.checkpoint.adapter}
    if draft := other_draft(harness):
        sources["draft"] = draft.checkpoint
    rows = {}
    for role, files in sources.items():
        if files:
            commit = f"commit {files.commit}" if files.commit else "a folder, with no commit"
            rows[f"source {role}"] = f"{name_of(files)}, {commit}"
            prefix = "" if role == "model" else f"{role.upper()}-"
            rows[f"the {role}'s licence"] = _licence(files, target, prefix, shown_as)
    return rows


def other_draft(harness: Harness) -> Harness | None:
    """The draft, where it is another model and no copy of this one."""
    return harness.draft if draft_model(harness.job) else None


def name_of(files: Files) -> str:
    return files.model.folder.resolve().name if files.model.folder else files.name


def _licence(files: Files, target: Path, prefix: str, shown_as: str) -> str:
    try:
        card = files.find("/README.md")
        stated = (huggingface_hub.metadata_load(card) if card else None) or {}
        text = str(stated.get("license_name") or stated.get("license") or "not stated")
        for name in _LICENCES:
            if path := files.find(f"/{name}"):
                shutil.copyfile(path, target / f"{prefix}{name}")
                text += f"; see {shown_as}{prefix}{name}"
    except (FetchError, ValueError, yaml.YAMLError):
        return "its model card could not be read"
    return text
