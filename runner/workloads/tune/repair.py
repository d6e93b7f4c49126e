"""Makes a quantized decoder that would miss the gate just faithful enough to pass it.

GPTQ comes first, since it costs no speed. Then the layers that do most harm for their bytes get
wider types.
"""

import dataclasses
from typing import Any, Protocol, runtime_checkable

from runner.backends import layer_types
from runner.backends.harness import open_backend
from runner.channel import Channel
from runner.job import Job
from runner.result import Measurement
from runner.runtime.generation import Generating
from runner.search.problem import Candidate, TrialError
from runner.workloads import calibration
from runner.workloads.tune.keys import verdict_of
from runner.workloads.tune.workspace import Workspace

ROUNDING, LAYERS = "precision.rounding", "precision.layers"
_AIM = 0.9  # of the misses that the gate allows
_GPTQ_KL = 0.65  # as a share of the KL of the nearest levels, by benchmarks/rounding.py
_MOST_KL = 0.8  # a repair that keeps more than this share is lost in the noise of a trial
_LEAST_KL = 0.03  # and one that may keep less than this would widen nearly every layer


@runtime_checkable
class MeasuresHarm(Protocol):
    def layer_harms(self) -> dict[str, Any]:
        """For each matrix, a `layer_types.Step` for its type and for each wider one."""


def changes(
    workspace: Workspace, candidate: Candidate[Job], lead: float, limit_s: float
) -> dict[str, Any]:
    """See `Objective.repair`."""
    tune, found = workspace.inputs.tune, {}
    scheme, share = calibration.scheme_of(candidate.setting), _share_of_kl(candidate)
    if not scheme or share < _LEAST_KL or tune.min_exact_match:
        return {}
    if scheme.rounding == "nearest" and ROUNDING not in tune.hold:
        found, share = {ROUNDING: "gptq"}, share / _GPTQ_KL
    if share >= 1:
        return found
    if LAYERS in tune.hold:
        return {}

    def measure() -> dict[str, Any]:
        with workspace.trial(limit_s):
            return workspace.session.call(candidate.setting, _measure, "each layer's harm").observed

    recipe = dataclasses.replace(scheme, rounding="gptq", layers=None)  # alike in all its repairs
    try:
        stored: dict[str, Any] = workspace.kept(f"harm of {recipe}", dict, measure)
    except TrialError as error:
        workspace.warnings.append(f"No layers of {candidate.name} were widened: {error}")
        raise
    steps = {name: [layer_types.Step(*step) for step in own] for name, own in stored.items()}
    # Part of a step's time does not grow with its bytes.
    layers = layer_types.widened(steps, scheme.layers or {}, share, most_growth=lead**2)
    return {**found, LAYERS: layers} if layers else {}


def _share_of_kl(candidate: Candidate[Job]) -> float:
    """How much of its KL it may keep, or 0 where that is unknown. Misses go by the KL's root."""
    notes = candidate.family.first.notes if candidate.family.first else {}
    if "allowed_misses" not in notes:
        return 0
    misses = notes["expected_misses"]
    if verdict_of(candidate.figures):  # a validation has counted them
        misses = 1 - candidate.figures.metrics["top1_agreement"]
    return min(_MOST_KL, (_AIM * notes["allowed_misses"] / misses) ** 2) if misses else 0


def _measure(job: Job, channel: Channel) -> Measurement:
    harness = open_backend(job, channel)
    assert isinstance(job.workload, Generating)
    job.workload.load_task(harness)
    harness.load()
    assert isinstance(harness.loaded, MeasuresHarm)
    return Measurement(observed=harness.loaded.layer_harms())
