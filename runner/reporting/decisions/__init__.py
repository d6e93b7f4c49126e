"""Sweeps that answer one question together: which quantization, or which model."""

import json
from collections.abc import Sequence
from pathlib import PurePath

from runner.metric import ABSENT
from runner.reporting import naming
from runner.reporting.decisions import model, quantization
from runner.reporting.decisions.decision import Decision, Entry
from runner.reporting.groups import grouped, is_in_decision
from runner.result import Result

_DECIDERS = {"which_quantization": quantization.decide, "which_model": model.decide}
# The settings that tell the entries of one decision apart, where they differ.
_NAMING = ("model.", "hardware", "optimization", "precision", "attention", "draft")


def of(results: Sequence[Result]) -> list[Decision]:
    """One for each question that these results were run for."""
    decisions = []
    for jobs in grouped(filter(is_in_decision, results), _question).values():
        decision = _DECIDERS[jobs[0].config["workload"]["name"]](_entries(jobs))
        if len({job.facts.data_sha256 for job in jobs if job.status == "ok"}) > 1:
            decision.table.notes.append("These jobs did not all read the same inputs.")
        decisions.append(decision)
    return decisions


def _question(result: Result) -> str:
    """The same for jobs that differ only in what runs the inputs, and for how long."""
    asked = {key: result.config.get(key) for key in ("baseline", "data", "task", "seed")}
    keys = result.config["workload"]
    asked["workload"] = {key: keys[key] for key in keys if key not in ("budget_s", "hold")}
    return json.dumps(asked, sort_keys=True)


def _entries(results: Sequence[Result]) -> list[Entry]:
    """Of a job that ran several times, the latest counts."""
    models = [result.config["model"] for result in results]
    names = [str(own.get("file") or naming.model_label(own)) for own in models]
    if len({PurePath(name).name for name in names}) == len(set(names)):
        names = [PurePath(name).name for name in names]
    entries = []
    for name, jobs in grouped(zip(names, results, strict=True), lambda pair: pair[0]).items():
        same_model = [result for _, result in jobs]
        settings = naming.settings([result.config for result in same_model])
        varied = {key: values for key, values in settings.items() if key.startswith(_NAMING)}
        varied["machine"] = list(map(naming.machine_of, same_model))
        latest = {}
        for index, result in enumerate(same_model):
            words = [
                f"{key}={values[index]}"
                for key, values in varied.items()
                if len(set(values)) > 1 and values[index] != ABSENT
            ]
            latest[" ".join([name, *words])] = result
        entries += [Entry(label, result) for label, result in latest.items()]
    return entries
