"""Finds the stored result that a job would only repeat."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.channel import Channel
from runner.errors import JobError, RefusedError
from runner.execution import workers
from runner.inputs import spool
from runner.inputs.records import MEDIA
from runner.job import Job
from runner.reporting import ranking, stored
from runner.result import Measurement, Result, flatten
from runner.system import environment
from runner.system.redact import redact

_FINAL = ("ok", "unsupported", "oom")
# These do not affect a measurement. The texts are compared by digest, not by path.
_IGNORED_KEYS = ("tracking.", "output_dir", "resume", "dry_run", "timing.timeout", "data.path")
_MACHINE_KEYS = ("cpu_model", "cpu_instruction_sets", "cpu_usable_cores", "gpus", "runner_version")
_WORKER_KEYS = ("python", "use_hub_kernels")
_PARENT_ONLY_LIBRARIES = ("hydra-core", "mlflow")
_VERSIONS = [
    f"{side}model_{k}" for side in ("", "baseline_") for k in ("commit", "files", "adapter", "gguf")
]


def candidates(jobs: Sequence[Job], earlier: stored.Stored) -> list[list[Path]]:
    """Returns, for each job, the paths of finished results with its config, newest first."""
    by_config: dict[str, list[Path]] = {}
    for result in reversed(earlier.results):
        if result.status in _FINAL:
            path = earlier.folders[result.id].absolute() / stored.NAME
            by_config.setdefault(_key(result.config), []).append(path)
    keys = [_key(redact(job.config())) for job in jobs]
    # A job that the command lists twice is two measurements.
    copies = ranking.grouped(range(len(keys)), lambda index: keys[index])
    return [
        by_config.get(key, [])[copies[key].index(index) :: len(copies[key])] if job.resume else []
        for index, (key, job) in enumerate(zip(keys, jobs, strict=True))
    ]


def _key(config: dict[str, Any]) -> str:
    settings = {k: v for k, v in flatten(config).items() if not k.startswith(_IGNORED_KEYS)}
    if isinstance(held := settings.get("workload.hold"), list):  # its order means nothing
        settings["workload.hold"] = sorted(map(str, held))
    return json.dumps(settings, sort_keys=True)


class Matcher:
    """Matches stored results against the current environment, which it looks up only once."""

    def __init__(self) -> None:
        self._cache: dict[str, Any] = {}

    def match(self, job: Job, paths: Sequence[Path]) -> Path | None:
        try:
            return next((path for path in paths if not self.changes(job, stored.load(path))), None)
        except (JobError, RefusedError):
            return None  # running the job reports the error

    @functools.cached_property
    def _machine(self) -> dict[str, Any]:
        return environment.of_machine()

    def changes(self, job: Job, result: Result) -> dict[str, str]:
        """What would differ if the job ran here now, by key, with a phrase for each."""
        then, now = result.environment, self._machine | self._worker_environment(job)
        # A job that could not run may have ended before it resolved its model.
        versions = [key for key in _VERSIONS if result.status == "ok" or then.get(key)]
        keys = [*_MACHINE_KEYS, *_WORKER_KEYS, *versions]
        # The total moves by a few pages from boot to boot.
        if abs(then.get("memory_bytes", 0) / now["memory_bytes"] - 1) >= 0.02:
            keys.append("memory_bytes")
        if job.hardware.device != "cpu" and not _has_same_gpu(then, now):
            keys += ["gpu", "gpu_driver"]
        old, new = ({key: env.get(key) for key in keys} | _libraries(env) for env in (then, now))
        changes = {
            key: f"{key} was {str(old.get(key))[:50]}, and is {str(new.get(key))[:50]}"
            for key in old | new
            if old.get(key) != new.get(key)
        }
        if changes.keys() <= {"runner_version"} and not self._has_same_texts(job, result):
            changes["data"] = f"the inputs in {job.data.path} have changed"
        return changes

    def _worker_environment(self, job: Job) -> dict[str, Any]:
        key = repr((job.model, job.reference, job.hardware.python, job.optimization.interpreter))
        if key not in self._cache:
            with tempfile.TemporaryDirectory() as folder:
                watch = workers.Watch(Path(folder, "worker.log"), lambda _: None)
                probe = dataclasses.replace(job, profile=False)
                workers.run({"": probe}, _report_versions, {}, Path(folder), watch, light=True)
            self._cache[key] = watch.environment
        return dict(self._cache[key])

    def _has_same_texts(self, job: Job, result: Result) -> bool:
        if not job.data.path:  # built-in texts follow from the model and the version
            return not result.config["data"]["path"]
        kind = result.observed.get("data_kind")
        if (key := repr((job.data, kind))) not in self._cache:
            try:
                medium = kind if kind in MEDIA else None
                self._cache[key] = spool.digest(job.data, "", kind == "pair", medium)
            except (JobError, RefusedError):  # the job itself will name the file
                return False
        return bool(result.observed.get("data_sha256") == self._cache[key])


def _has_same_gpu(then: dict[str, Any], now: dict[str, Any]) -> bool:
    """A new driver may make a GPU usable. And up to 0.3, `gpus` could name the wrong card."""
    if not now.get("gpus"):
        return True
    ran_on = set(then["gpu"].split(", ")) if then.get("gpu") else set()
    is_same_driver = then.get("gpu_driver") in (None, now.get("gpu_driver"))
    return is_same_driver and ran_on <= set(now["gpus"].split(", "))


def _libraries(env: dict[str, Any]) -> dict[str, str]:
    return {k: v for k, v in env.get("libraries", {}).items() if k not in _PARENT_ONLY_LIBRARIES}


def _report_versions(job: Job, channel: Channel) -> Measurement:
    models = {"": job.model, "baseline_": job.reference and job.reference.model}
    for prefix, model in models.items():
        if model and model.name:
            from runner.models.files import Files

            version = Files(model, first="tokenizer_config.json").version
            channel.send(environment={prefix + key: value for key, value in version.items()})
        if model and model.local_file:
            channel.send(environment={f"{prefix}model_gguf": model.gguf_version})
    return Measurement()
