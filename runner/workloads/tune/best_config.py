"""best.yaml: an experiment that holds all of the winner's settings, and needs no other file."""

from pathlib import Path
from typing import Any

from runner import migrations
from runner.backends.served import UNKNOWN
from runner.facts import Facts
from runner.inputs import calibration, paths
from runner.job import Job, Model
from runner.result import write_whole
from runner.tasks.task import Task

NAME = "best.yaml"
_HEADER = """\
# How fast is the setting that won a tune?
# To measure it again: python -m runner +experiment=<the path of this file>
# To use it: predict = runner.load("<the path of this file>")
"""
_WITH_PROMPTS = "# precision.calibration holds {} of your prompts, packed. An export holds none.\n"


def write(job: Job, task: Task, observed: dict[str, Any], folder: Path) -> None:
    """`observed` is what the job recorded when it ran, and empty if it never has."""
    from runner.config.options import to_yaml  # imports Hydra, which a worker must not

    config, facts = job.config(), Facts.of(observed)
    device: str = job.hardware.device
    if facts.device and facts.device != UNKNOWN:
        device = facts.device.partition(":")[0]
    config["task"] = {key: value for key, value in vars(task).items() if key != "_target_"}
    options = {
        "task": task.name,
        "precision": job.precision.format,
        "optimization": job.optimization.name,
        "hardware": device,
        "workload": job.workload.name,
    }
    values = {"defaults": [{f"override /{group}": name} for group, name in options.items()]}
    values |= {group: config[group] for group in ("model", *options, "data", "seed")}
    for group, key in (("model", "preset"), ("hardware", "device"), ("workload", "_target_")):
        del config[group][key]
    for group in options:
        del config[group]["name"]
    config["model"]["revision"] = facts.revision or facts.tokenizer_revision or job.model.revision
    config["model"]["file"] = str(job.model.local_file or "") or job.model.file
    # So that it works from any folder. Links stay: they make an interpreter a venv's.
    for group, key in (
        ("model", "name"),
        ("model", "tokenizer"),
        ("model", "adapter"),
        ("data", "path"),
        ("hardware", "python"),
    ):
        path = paths.expanded(config[group][key] or "")
        if config[group][key] and (path.exists() or paths.is_pattern(path)):
            config[group][key] = str(path.absolute())
    draft = job.get("optimization.draft")
    if draft not in (None, "lookup", "int8", "int4") and (draft_folder := Model(draft).folder):
        config["optimization"]["draft"] = str(draft_folder.absolute())
    header = _HEADER
    if prompts := calibration.given(job):
        config["precision"]["calibration"] = calibration.packed(prompts)
        header += _WITH_PROMPTS.format(len(prompts))
    write_whole(folder / NAME, header + to_yaml(migrations.stamped("config", values)))
