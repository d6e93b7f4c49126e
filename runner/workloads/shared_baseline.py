"""Lets a sweep's agreements share one pass of their baseline over the inputs."""

import copy
import dataclasses
import hashlib
import shutil
from collections.abc import Callable

from runner.inputs import spool
from runner.job import Job, Timing, Tracking
from runner.result import Measurement
from runner.session import Session

_MEMO = "baseline's answers"


def answers(session: Session, baseline: Job, answer: Callable[[], Measurement]) -> Measurement:
    """Calls `answer`, unless the job before had this baseline and these inputs.

    The session's scratch folder becomes the one that holds those answers and their logits. Only
    the latest baseline's are kept, since they may take gigabytes.
    """
    if not session.shared_scratch:
        return answer()
    own_scratch, session.scratch = session.scratch, session.shared_scratch / "baseline"
    identity = hashlib.sha256(
        repr(dataclasses.replace(baseline, timing=Timing(), tracking=Tracking())).encode()
    )
    for record in spool.read(own_scratch):
        identity.update(repr(record).encode())
    kept: dict[str, Measurement] = session.memo.setdefault(_MEMO, {})
    if identity.hexdigest() not in kept:
        kept.clear()
        shutil.rmtree(session.scratch, ignore_errors=True)
        shutil.copytree(own_scratch, session.scratch)
        kept[identity.hexdigest()] = answer()
    return copy.deepcopy(kept[identity.hexdigest()])
