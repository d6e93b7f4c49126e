"""Checks an export against the model's own library. Each side answers in a fresh process."""

import contextlib
import dataclasses
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from runner.api.predictor import Workers
from runner.errors import JobError
from runner.export import library, worker
from runner.inputs.examples import FORMS
from runner.job import Hardware, Job, Precision
from runner.runtime import answers
from runner.system.progress import say
from runner.system.redact import scrub
from runner.tasks.neighbors import cosine
from runner.workloads import predictions

_LIBRARY_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "USE_HUB_KERNELS": "NO",
}


@dataclasses.dataclass
class Check:
    job: Job  # as the user gave it
    prepared: worker.Prepared
    scratch: Path

    def run(self, folder: Path, hidden: list[str]) -> str:
        """Returns what was shown, for the card. Raises JobError where any answer differs."""
        prepared, new_tokens = self.prepared, self.prepared.new_tokens
        say(f"Checking it on {len(prepared.inputs)} inputs, offline and with only its requirements")
        request = {
            "inputs": prepared.inputs,
            "params": {"new_tokens": new_tokens} if new_tokens else None,
            "model_config": {"do_sample": False} if self.job.get("workload.do_sample") else {},
            "hidden": hidden,
        }
        exported = answers_of(folder, prepared.python, request, self.scratch)
        if reason := prepared.source.why_no_call():
            same_as_loaded = self._check_against_load(exported)
            say(f"Warning: It was not checked against the model's own library: {reason}.")
            return f"Not checked against the model's own library: {reason}. {same_as_loaded}"
        call = library.call_name(self.job, prepared.task)
        if prepared.published:
            call += f" on the {prepared.published} weights in floats"
        by_index = self._by_library(call)
        inputs, expected = [prepared.inputs[index] for index in by_index], list(by_index.values())
        actual = [exported[index] for index in by_index]
        if self.job.precision.format == "fp32":
            compare(inputs, expected, actual, f"those of {call}")
            self._check_against_load(exported)
            return f"It gave the answers of {call} on {len(inputs)} built-in inputs."
        same_as_loaded = self._check_against_load(exported)
        shown = f"{same_as_loaded} Against {call}, {distance(expected, actual)}."
        if prepared.source.is_quantized:
            return f"{shown} The source was saved quantized, so there is no FP32 to compare."
        self._check_in_fp32(folder, inputs, expected, call)
        return f"{shown} In FP32, the same back end gave all of that library's answers."

    def _check_against_load(self, exported: list[Any]) -> str:
        job, prepared = self.job, self.prepared
        varies = any(FORMS[kind].varies_with_torch for kind in prepared.signature.takes)
        is_rounded_decoder = job.workload.mode == "generate" and job.precision.format != "fp32"
        if varies and is_rounded_decoder and not prepared.setup.needs_torch:
            # NumPy's features differ from torch's by 1e-5. In int8, that is enough to change what
            # Whisper makes of a long sound with no words.
            return "As it loaded, it replayed runner.load's answers to short built-in inputs."
        compare(prepared.inputs, predictions.loads(prepared.answers), exported, "runner.load's")
        return f"It gave runner.load's answers in this setting on {len(exported)} built-in inputs."

    def _by_library(self, call: str) -> dict[int, Any]:
        """Returns the library's answers to the inputs that it has a call for, by their index."""
        prepared = self.prepared
        request = library.request(self.job, prepared.source, prepared.inputs, prepared.new_tokens)
        found = ask_library(self.job, request, self.scratch, call, "The source model")
        by_index = {index: answer for index, answer in enumerate(found) if answer is not None}
        if not by_index:
            raise JobError(f"No built-in input fits {call}. Raise workload.max_length.")
        return by_index

    def _check_in_fp32(
        self, folder: Path, inputs: list[Any], expected: list[Any], call: str
    ) -> None:
        """Rounding would hide a wrong tokenizer, decoding or conversion. In FP32 it cannot."""
        name, measured = self.job.optimization.name, self.job.hardware
        say(f"Checking optimization={name} in FP32")
        hardware = Hardware(device="cpu", threads=measured.threads, python=measured.python)
        job = dataclasses.replace(self.job, precision=Precision(), hardware=hardware)
        job = job.updated({"model.file": None, "optimization.attention": "auto"})
        with contextlib.closing(Workers(without_sampling(with_one_worker(job)))) as workers:
            arguments = {"inputs": inputs, "new_tokens": self.prepared.new_tokens}
            (reply,) = workers.call(worker.answer_in_fp32, folder=str(folder), **arguments)
        by_index = dict(predictions.loads(reply.answers))
        actual = [by_index[index] for index in range(len(inputs))]
        compare(inputs, expected, actual, f"those of {call}", f"The FP32 answers of {name}")


def ask_library(job: Job, request: dict[str, Any], scratch: Path, call: str, who: str) -> list[Any]:
    say(f"Asking {call}")
    command = [library.interpreter(job, request["task"]), "-P", _script("library")]
    failure = f"{who} does not run in {call}, so nothing was written."
    return _run(command, request, scratch, os.environ | _LIBRARY_VARIABLES, failure)


def with_one_worker(job: Job) -> Job:
    return job.updated({"workload.workers": 1}) if job.workload.worker_count > 1 else job


def without_sampling(job: Job) -> Job:
    """Sampled texts would differ by chance."""
    return job.updated({"workload.do_sample": False}) if job.get("workload.do_sample") else job


def answers_of(folder: Path, python: str, request: dict[str, Any], scratch: Path) -> list[Any]:
    # With an empty cache, nothing but the folder can give it a file.
    variables = {k: v for k, v in os.environ.items() if not k.endswith(("HUB_CACHE", "ERS_CACHE"))}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hub")}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    command = [python, "-B", "-P", _script("check"), str(folder)]
    failure = "The export fails by itself, so nothing was written."
    return _run(command, request, scratch, variables, failure, cwd=scratch)


def _script(name: str) -> str:
    return str(Path(__file__).with_name(f"{name}_script.py"))


def _run(
    command: list[str],
    request: dict[str, Any],
    scratch: Path,
    variables: dict[str, str],
    failure: str,
    cwd: Path | None = None,
) -> list[Any]:
    asked, answered = scratch / "request.json", scratch / "answers.json"
    asked.write_text(json.dumps(request))
    done = subprocess.run(
        [*command, asked, answered],
        cwd=cwd,
        env=variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        last = scrub(done.stderr.strip().rpartition("\n")[2])[:800] or f"status {done.returncode}"
        if "ModuleNotFoundError" in last:
            failure += f" Install that module in {command[0]}, or add it to `Backend.requirements`."
        raise JobError(f"{failure} ({last})")
    return list(json.loads(answered.read_bytes()))


def compare(
    inputs: list[Any],
    expected: list[Any],
    actual: list[Any],
    whose: str,
    subject: str = "The export's answers",
) -> None:
    for given, old, new in zip(inputs, expected, actual, strict=True):
        if not answers.is_same(old, new):
            example = answers.difference(given, old, new)
            raise JobError(f"{subject} differ from {whose}, so nothing was written. {example}")


def distance(expected: list[Any], actual: list[Any]) -> str:
    """How far a reduced precision lies from the library, in words."""
    pairs = list(zip(expected, actual, strict=True))
    if answers.is_vector(expected[0]):
        lowest = min(cosine(np.array(old), np.array(new)) for old, new in pairs)
        return f"the lowest cosine of {len(pairs)} was {lowest:.4f}"
    same = [(old, new) for old, new in pairs if answers.is_same(_without_scores(old), new)]
    text = f"{len(same)} of {len(pairs)} answers were the same"
    errors = [abs(old["score"] - new["score"]) for old, new in same if isinstance(old, dict)]
    return f"{text}, with scores within {max(errors):.2g}" if errors else text


def _without_scores(answer: Any) -> Any:
    if isinstance(answer, dict):
        return {k: _without_scores(v) for k, v in answer.items() if not isinstance(v, float)}
    return list(map(_without_scores, answer)) if isinstance(answer, list) else answer
