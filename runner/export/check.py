"""Checks an export against the model's own library. Each side answers in a fresh process."""

import dataclasses
import json
import math
import os
import subprocess
from pathlib import Path
from typing import Any

from runner.api.predictor import Predictor
from runner.errors import JobError
from runner.export import answers, library
from runner.export.replay import without_sampling
from runner.job import Hardware, Job, Precision
from runner.system.progress import say
from runner.system.redact import scrub

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DISABLE_SAFETENSORS_CONVERSION": "1"}


@dataclasses.dataclass
class Check:
    """Built-in inputs, with the answers of `runner.load` in the setting that is exported."""

    job: Job
    saved: dict[str, Any]  # what its worker has told
    inputs: list[Any]
    new_tokens: int | None
    loaded: list[Any]
    scratch: Path

    def run(self, folder: Path, hidden: list[str]) -> str:
        """Returns what was shown, for the card. Raises JobError where any answer differs."""
        say(f"Checking it on {len(self.inputs)} inputs, offline and with only its requirements")
        request = {
            "inputs": self.inputs,
            "params": {"new_tokens": self.new_tokens} if self.new_tokens else None,
            "model_config": {"do_sample": False} if self.job.get("workload.do_sample") else {},
            "hidden": hidden,
        }
        python = self.saved["interpreter"]["python_executable"]
        exported = answers_of(folder, python, request, self.scratch)
        if reason := library.why_no_call(self.saved):
            same_as_loaded = self._check_against_load(exported)
            say(f"Warning: It was not checked against the model's own library: {reason}.")
            return f"Not checked against the model's own library: {reason}. {same_as_loaded}"
        call = library.CALLS[self.saved["task"]]
        known, expected = self._by_library(call)
        inputs, actual = ([values[i] for i in known] for values in (self.inputs, exported))
        is_exact = self.job.precision.format == "fp32"
        if is_exact:
            compare(inputs, expected, actual, f"those of {call}")
        same_as_loaded = self._check_against_load(exported)
        if is_exact:
            return f"It gave the answers of {call} on {len(inputs)} built-in inputs."
        shown = f"{same_as_loaded} Against {call}, {distance(expected, actual)}."
        if self.saved["library"]["is_quantized"]:
            return f"{shown} The source was saved quantized, so there is no FP32 to compare."
        self._check_in_fp32(inputs, expected, call)
        return f"{shown} In FP32, the same back end gave all of that library's answers."

    def _check_against_load(self, exported: list[Any]) -> str:
        is_rounded_speech = "audio" in self.saved["takes"] and self.job.precision.format != "fp32"
        if is_rounded_speech and not self.saved["facts"]["needs_torch"]:
            # Without torch, transformers computes the features in NumPy. They differ by 1e-5, which
            # in int8 is enough to change what Whisper makes of a long sound with no words.
            return "As it loaded, it replayed runner.load's answers to short built-in sounds."
        compare(self.inputs, self.loaded, exported, "runner.load's")
        return f"It gave runner.load's answers in this setting on {len(exported)} built-in inputs."

    def _by_library(self, call: str) -> tuple[list[int], list[Any]]:
        """Returns the indices of the inputs that the library has a call for, and its answers."""
        say(f"Asking {call}")
        python = library.interpreter(self.job, self.saved["task"])
        request = library.request(self.job, self.saved, self.inputs, self.new_tokens)
        variables = os.environ | _QUIET | {"USE_HUB_KERNELS": "NO"}
        failure = f"The source model does not run in {call}, so nothing was written."
        found = _run([python, "-P", _script("library")], request, self.scratch, variables, failure)
        known = [index for index, answer in enumerate(found) if answer is not None]
        if not known:
            raise JobError(f"No built-in input fits {call}. Raise workload.max_length.")
        return known, [found[index] for index in known]

    def _check_in_fp32(self, inputs: list[Any], expected: list[Any], call: str) -> None:
        """Rounding would hide a wrong tokenizer, decoding or conversion. In FP32 it cannot."""
        name = self.job.optimization.name
        say(f"Checking optimization={name} in FP32")
        own = self.job.hardware
        hardware = Hardware(device="cpu", threads=own.threads, python=own.python)
        job = dataclasses.replace(self.job, precision=Precision(), hardware=hardware)
        job = job.updated({"model.file": None, "optimization.attention": "auto"})
        with Predictor(without_sampling(job)) as predictor:
            actual = predictor(inputs, self.new_tokens)
        compare(inputs, expected, actual, f"those of {call}", f"The FP32 answers of {name}")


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
        return f"the lowest cosine of {len(pairs)} was {min(_cosine(*pair) for pair in pairs):.4f}"
    same = [(old, new) for old, new in pairs if answers.is_same(_without_scores(old), new)]
    text = f"{len(same)} of {len(pairs)} answers were the same"
    errors = [abs(old["score"] - new["score"]) for old, new in same if isinstance(old, dict)]
    return f"{text}, with scores within {max(errors):.2g}" if errors else text


def _cosine(old: list[float], new: list[float]) -> float:
    product = sum(a * b for a, b in zip(old, new, strict=True))
    return product / max(math.hypot(*old) * math.hypot(*new), 1e-30)


def _without_scores(answer: Any) -> Any:
    if isinstance(answer, dict):
        return {k: _without_scores(v) for k, v in answer.items() if not isinstance(v, float)}
    return list(map(_without_scores, answer)) if isinstance(answer, list) else answer
