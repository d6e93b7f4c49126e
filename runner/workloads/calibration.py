"""Keeps the prompts that calibrate a model out of those on which its answers are compared."""

from runner.backends import scheme_choice
from runner.backends.interface import backend_of
from runner.backends.scheme import DecoderScheme
from runner.errors import UnsupportedError
from runner.inputs import calibration, spool
from runner.job import Job
from runner.session import Session


def scheme_of(job: Job) -> DecoderScheme | None:
    """The scheme that rounds the job's decoder, if it has one that can be calibrated."""
    return scheme_choice.of_decoder(job, backend_of(job).engine(job.workload.mode))


def leave_out(job: Job, session: Session) -> None:
    """Takes them out of the inputs that the session has read for both sides of a comparison."""
    prompts = []
    for side in (job, job.as_baseline()):
        given, scheme = calibration.given(side), scheme_of(side)
        if scheme and scheme.needs_calibration:
            prompts += calibration.built_in(given, scheme.rounding)
        prompts += given
    if not (prompts and job.workload.mode == "generate" and job.workload.builtin_texts):
        return
    is_unseen, reading = calibration.is_none_of(prompts), session.reading
    count = sum(map(is_unseen, spool.read(session.scratch)))
    if count == reading.count:
        return
    if not count:
        raise UnsupportedError(
            "Every input also calibrates the model, so an agreement would flatter it. Give "
            f"data.path and {calibration.KEY} different prompts."
        )
    spool.write_records(list(filter(is_unseen, spool.read(session.scratch))), session.scratch)
    reading.warnings.append(
        f"{reading.count - count} of the {reading.count:,} inputs calibrate the model, so they "
        "were not compared."
    )
    reading.count = count
