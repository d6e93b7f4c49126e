"""Whether a candidate gives its baseline's answers, and what it saves."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.errors import UnsupportedError
from runner.job import Job
from runner.result import Measurement
from runner.schema import Count, Share
from runner.workloads import encoder, encoder_fidelity, generation, generation_fidelity, pairing
from runner.workloads.encoder import Encoder
from runner.workloads.generation import Generation

if TYPE_CHECKING:
    from runner.channel import Channel
    from runner.session import Session

TIMED_PROMPTS, TIMED_TEXTS = 4, 512


@dataclass(frozen=True)
class Agreement(Generation, Encoder):
    """It has the keys of both. The model decides which of them apply."""

    batch_size: Count | None  # type: ignore[assignment]
    min_agreement: Share | None
    timed_items: Count | None
    timed_tokens: Count | None

    usual_model = "google/flan-t5-small"
    uses_baseline = True

    @property
    def builtin_texts(self) -> Any:
        # Only the comments have labels, so only they pass the check of every data key.
        return None if self.input_tokens else "comments.csv"

    def plan(self, job: Job, session: Session) -> Measurement:
        plain = self.plain(job, generates(job, session), session)
        session.read_texts(plain)
        for side in pairing.sides_of(plain).values():
            side.workload.plan(side, session)
        return Measurement()

    def plain(self, job: Job, is_generator: bool, session: Session) -> Job:
        """The job of the kind that the model calls for."""
        if is_generator:
            if self.workers > 1 or job.data.label_column is not None:
                raise UnsupportedError("Workers and labels are for encoders. Unset them.")
            return job.narrowed(Generation, batch_size=self.batch_size or 1)
        if self.input_tokens or self.resident:
            raise UnsupportedError("input_tokens and resident are for generation. Unset them.")
        self.check_workers(session)
        return job.narrowed(Encoder)

    def run(self, job: Job, session: Session) -> Measurement:
        if generates(job, session):
            found = self._of_generators(job, session)
        else:
            found = self._of_encoders(job, session)
        if self.min_agreement is not None:
            found.metrics["gate_passed"] = int(
                found.metrics["top1_agreement"] >= self.min_agreement
            )
        return found

    def _of_generators(self, job: Job, session: Session) -> Measurement:
        size, free = self.batch_size or 1, self.plain(job, True, session)
        alone = _answers(free, session, generation_fidelity.answer)
        fidelity = generation_fidelity.compare(alone["candidate"].outputs)
        if self.min_agreement is not None and "top1_agreement" not in fidelity.metrics:
            raise UnsupportedError(
                "The two vocabularies differ, so top-1 agreement has no meaning. "
                "Unset workload.min_agreement."
            )
        if self.do_sample:
            fidelity.warnings.append(
                "Sampled texts part by chance; judge by top-1 agreement and KL."
            )
        # Whole batches at one fixed length, since one side may talk longer than the other.
        items = math.ceil((self.timed_items or TIMED_PROMPTS) / size) * size
        tokens = min(self.timed_tokens or self.new_tokens, self.new_tokens)
        timed = free.narrowed(Generation, new_tokens=tokens, fixed_length=True)
        found = pairing.compare_speed(timed, session, generation.measure, alone, most=items)
        found.observed["timed_tokens"] = tokens
        return joined(found, fidelity, alone)

    def _of_encoders(self, job: Job, session: Session) -> Measurement:
        job = self.plain(job, False, session)
        alone = _answers(job, session, encoder_fidelity.answer)
        fidelity = encoder_fidelity.compare(session.scratch, *(m.observed for m in alone.values()))
        items = self.timed_items or TIMED_TEXTS
        found = pairing.compare_speed(job, session, encoder.measure, alone, most=items)
        return joined(found, fidelity, alone)


def generates(job: Job, session: Session) -> bool:
    """Reads the model's config in a worker, where a time-out or an interrupt can end the wait."""
    return bool(session.call(job, _read_kind, light=True).observed["generates"])


def _read_kind(job: Job, _: Channel) -> Measurement:
    from runner.backends.files import Files

    return Measurement(observed={"generates": Files(job.model).generates})


def _answers(
    job: Job, session: Session, function: Callable[..., Measurement]
) -> dict[str, Measurement]:
    session.read_texts(job)
    return {
        side: session.call_sides({side: one}, function, "fidelity", side=side)[side]
        for side, one in pairing.sides_of(job).items()
    }


def joined(found: Measurement, fidelity: Measurement, alone: dict[str, Measurement]) -> Measurement:
    found.metrics |= fidelity.metrics
    found.outputs, found.warnings = fidelity.outputs, found.warnings + fidelity.warnings
    found.observed["timed_items"] = found.metrics["candidate.items"]
    # These come from the pass over all the texts, which is also the one that exports.
    whole = ("accuracy", "labelled_items", "truncated_items", "export_s")
    for side, part in alone.items():
        found.metrics |= {f"{side}.{k}": v for k, v in part.metrics.items() if k.startswith(whole)}
    return found
