"""Decides whether a stored result's figures are those of what is exported."""

from pathlib import Path
from typing import Any

from runner.api.job_file import result_beside
from runner.export import library
from runner.export.worker import Prepared
from runner.job import Job
from runner.reporting import stored
from runner.result import Result
from runner.system.progress import say
from runner.workloads.tune.keys import SEARCHED
from runner.workloads.tune.space import describe

# Labels, and places that may have moved. The weights are compared by `of_weights`.
_IGNORED = {
    "model": ("name", "revision", "adapter", "preset"),
    "workload": ("_target_", "name"),
    "hardware": ("name", "device", "python"),
}


def of_setting(config: Path, job: Job) -> Result | None:
    """The result beside the file, unless the file was changed to another setting since."""
    result = result_beside(config)
    if not result or result.status != "ok":
        _warn(f"No finished {stored.NAME} lies beside '{config}'")
    elif result.facts.winner and not result.facts.device:
        _warn("The tune had no time to measure its winner")
    elif key := _changed_key(result, job):
        _warn(f"The {stored.NAME} beside '{config}' measured another {key}")
    else:
        return result
    return None


def of_weights(result: Result, prepared: Prepared) -> Result | None:
    """The result, unless it measured other weights than those that were loaded now."""
    if problem := _other_model(result, prepared):
        _warn(f"The {stored.NAME} {problem}")
        return None
    if result.metrics.get("gate_passed") == 0:
        say("Warning: This setting missed its gate when it was measured. The model card says why.")
    return result


def _other_model(result: Result, prepared: Prepared) -> str | None:
    facts = result.facts
    if prepared.model_digest and not facts.model_digest:
        # An older result has only the sizes and times of a folder's files.
        if not prepared.version.items() <= result.environment.items():
            return "does not record which weights it measured, and their files have changed"
    elif (facts.revision, facts.model_digest) != (prepared.revision, prepared.model_digest):
        return "measured another model"
    if facts.task != prepared.task:
        return "measured another task"
    if facts.device != prepared.setup.device:
        return "measured another device"
    # Of a saved generation config, releases that wrote version 1 applied only this entry.
    ignored = [name for name in prepared.generation_settings if name != "forced_bos_token_id"]
    if result.schema == 1 and ignored:
        return f"was measured without the generation config's {' and '.join(ignored)}"
    return None


def _warn(problem: str) -> None:
    say(f"Warning: {problem}, so the model card will give no speed and no agreement.")


def _changed_key(result: Result, job: Job) -> str | None:
    groups = ["model", "workload"]
    is_tune = bool(result.facts.winner)
    if not is_tune:
        groups += ["precision", "optimization", "hardware"]
    elif result.facts.winner != describe(job):  # which says what a tune has chosen of those
        return "setting"
    config = job.config()
    for group in groups:
        then, now = result.config[group], config[group]
        # A tune or an agreement has more keys than the workload that predicts.
        names = then.keys() & now.keys() if group == "workload" else then.keys() | now.keys()
        for name in sorted(names.difference(_IGNORED.get(group, ()))):
            key = f"{group}.{name}"
            if not (is_tune and key in SEARCHED) and _differs(key, then.get(name), now.get(name)):
                return key
    return _changed_task_key(result, job)


def _differs(key: str, then: Any, now: Any) -> bool:
    if key == "model.tokenizer":  # a best.yaml makes its path absolute
        return Path(str(then)).name != Path(str(now)).name
    if key == "workload.batch_size" and then is None:  # a generating agreement takes 1
        return now not in (None, 1)
    return bool(then != now)


def _changed_task_key(result: Result, job: Job) -> str | None:
    name = str(result.facts.task)
    then, now = (library.task_keys(job, name, given) for given in (result.config["task"], job.task))
    for key in sorted((then.keys() | now.keys()) - {"_target_", "name"}):
        if then.get(key) != now.get(key):
            return f"task.{key}"
    return None
