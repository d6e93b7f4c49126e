"""Finds the stored result that a job would only measure again."""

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
from runner.job import Job
from runner.reporting import stored
from runner.result import Measurement, Result, flatten
from runner.system import environment
from runner.system.redact import redact

_FINAL = ("ok", "unsupported", "oom")
# They change no measurement. The texts count by their content, wherever the file lies.
_FREE_KEYS = ("tracking.", "output_dir", "resume", "dry_run", "timing.timeout", "data.path")
_SAME_FACTS = ("cpu_model", "cpu_instruction_sets", "cpu_usable_cores", "gpus", "runner_version")
_PARENTS_LIBRARIES = ("hydra-core", "mlflow")
_VERSIONS = ("model_commit", "model_files", "baseline_model_commit", "baseline_model_files")


def candidates(jobs: Sequence[Job], found: stored.Stored) -> list[list[Path]]:
    """For each job, the files of the finished results with its config, the newest first."""
    by_config: dict[str, list[Path]] = {}
    for result in reversed(found.results):
        if result.status in _FINAL:
            path = found.folders[result.id].absolute() / stored.NAME
            by_config.setdefault(_key(result.config), []).append(path)
    keys = [_key(redact(job.config())) for job in jobs]
    # A job that the command lists twice is two measurements.
    places: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        places.setdefault(key, []).append(index)
    return [
        by_config.get(key, [])[places[key].index(index) :: len(places[key])] if job.resume else []
        for index, (key, job) in enumerate(zip(keys, jobs, strict=True))
    ]


def _key(config: dict[str, Any]) -> str:
    settings = {k: v for k, v in flatten(config).items() if not k.startswith(_FREE_KEYS)}
    return json.dumps(settings, sort_keys=True)


class Present:
    """What a job would run on here and now. Each fact is looked up once."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def match(self, job: Job, paths: Sequence[Path]) -> Path | None:
        try:
            return next((path for path in paths if self._is_same(job, stored.load(path))), None)
        except (JobError, RefusedError):
            return None  # the job will tell why

    @functools.cached_property
    def _machine(self) -> dict[str, Any]:
        return environment.of_machine()

    def _is_same(self, job: Job, result: Result) -> bool:
        then, now = result.environment, self._machine | self._of_worker(job)
        if "baseline" in result.observed and "baseline_model_commit" not in then:
            then = then | {"baseline_model_commit": result.observed["baseline"].get("revision")}
        # A job that could not run may have ended before it came to its model.
        versions = [key for key in _VERSIONS if result.status == "ok" or then.get(key)]
        return (
            all(then.get(key) == now.get(key) for key in (*_SAME_FACTS, "python", *versions))
            # The total moves by a few pages from boot to boot.
            and abs(then.get("memory_bytes", 0) / now["memory_bytes"] - 1) < 0.02
            and _libraries(then) == _libraries(now)
            and self._has_same_texts(job, result)
        )

    def _of_worker(self, job: Job) -> dict[str, Any]:
        key = repr((job.model, job.reference, job.hardware.python, job.optimization.interpreter))
        if key not in self._known:
            with tempfile.TemporaryDirectory() as folder:
                watch = workers.Watch(Path(folder, "worker.log"), lambda _: None)
                plain = dataclasses.replace(job, profile=False)
                workers.run({"": plain}, _tell_versions, {}, Path(folder), watch, light=True)
            self._known[key] = watch.environment
        return dict(self._known[key])

    def _has_same_texts(self, job: Job, result: Result) -> bool:
        if not job.data.path:  # built-in texts follow from the model and the version
            return not result.config["data"]["path"]
        if (key := repr(job.data)) not in self._known:
            self._known[key] = spool.digest(job.data, "")
        return bool(result.observed.get("data_sha256") == self._known[key])


def _libraries(facts: dict[str, Any]) -> dict[str, str]:
    return {k: v for k, v in facts.get("libraries", {}).items() if k not in _PARENTS_LIBRARIES}


def _tell_versions(job: Job, channel: Channel) -> Measurement:
    models = {"": job.model, "baseline_": job.reference and job.reference.model}
    for prefix, model in models.items():
        if model and model.name:
            from runner.models.files import Files

            version = Files(model, first="tokenizer_config.json").version
            channel.send(environment={prefix + key: fact for key, fact in version.items()})
    return Measurement()
