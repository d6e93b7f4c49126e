"""Decides whether a stored result's figures are those of what is exported."""

from pathlib import Path
from typing import Any

from runner.api.job_file import result_beside
from runner.config import options
from runner.job import Job
from runner.reporting import stored
from runner.result import Result
from runner.system.progress import say
from runner.workloads.tune import SEARCHED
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
    elif key := _changed_key(result, job):
        _warn(f"The {stored.NAME} beside '{config}' measured another {key}")
    else:
        return result
    return None


def of_weights(result: Result | None, saved: dict[str, Any]) -> Result | None:
    """`saved` is what a worker has told of the model that it has loaded now."""
    if not result:
        return None
    for key, now in saved["measured_as"].items():
        if result.observed.get(key) == now:
            continue
        if key == "model_digest" and key not in result.observed:
            _warn(f"The {stored.NAME} does not record which weights it measured")
        else:
            what = key if key in ("task", "device") else "model"
            _warn(f"The {stored.NAME} measured another {what}")
        return None
    if result.metrics.get("gate_passed") == 0:
        say("Warning: This setting missed its gate when it was measured. The model card says why.")
    return result


def _warn(problem: str) -> None:
    say(f"Warning: {problem}, so the model card will give no speed and no agreement.")


def _changed_key(result: Result, job: Job) -> str | None:
    is_tune = "winner" in result.observed
    if is_tune and result.observed["winner"] != describe(job):
        return "setting"
    if result.config["workload"]["name"] == "tune" and not is_tune:
        return "setting"
    now, task = job.config(), str(result.observed.get("task"))
    groups = ["model", "workload"]
    if not is_tune:  # a tune's `winner` holds what it has chosen of these
        groups += ["precision", "optimization", "hardware"]
    for group in groups:
        for name, value in now[group].items():
            key = f"{group}.{name}"
            if name in _IGNORED.get(group, ()) or (is_tune and key in SEARCHED):
                continue
            if _differs(key, result.config[group], name, value):
                return key
    defaults = _task_defaults(task)
    for name in sorted((result.config["task"].keys() | now["task"].keys()) - {"_target_", "name"}):
        old, new = (own["task"].get(name) for own in (result.config, now))
        usual = defaults.get(name)
        if (usual if old is None else old) != (usual if new is None else new):
            return f"task.{name}"
    return None


def _differs(key: str, then: dict[str, Any], name: str, value: Any) -> bool:
    if name not in then:  # the key is newer than the result
        return key.startswith("model.") and bool(value)
    if key == "model.tokenizer":  # a best.yaml makes its path absolute
        return Path(str(then[name])).name != Path(str(value)).name
    if key == "workload.batch_size" and then[name] is None:  # a generating agreement takes 1
        return value not in (None, 1)
    return bool(then[name] != value)


def _task_defaults(name: str) -> dict[str, Any]:
    return next((task for task in options.installed("task") if task["name"] == name), {})
