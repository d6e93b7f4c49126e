"""Whether two encoders give the same labels or embeddings."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner import stats
from runner.errors import UnsupportedError
from runner.inputs import spool
from runner.job import Job
from runner.result import Measurement
from runner.workloads import labels
from runner.workloads.encoder import Shard

if TYPE_CHECKING:
    from runner.channel import Channel

SAME_COSINE = 0.99
MAX_LISTED = 10_000
_ROWS_AT_ONCE = 10_000


def answer(job: Job, channel: Channel, side: str) -> Measurement:
    """Leaves one side's logits or embeddings for every text in the scratch folder."""
    shard = Shard(job, channel)
    if shard.model.kind == "regression":
        raise UnsupportedError("A regression head has no labels to agree on. Use workload=encoder.")
    table = None
    for number, batch in enumerate(shard.batches, 1):
        channel.progress(f"comparing outputs, batch {number} of {len(shard.batches)}")
        rows = shard.checked(shard.model.encode(batch))
        table = shard.table(side, rows.shape[1]) if table is None else table
        table[batch.indices] = rows
    channel.gather()
    assert table is not None
    found = shard.backend.finish({})
    found.metrics |= shard.accuracy(table)
    found.observed["labels"] = shard.model.labels
    return found


def compare(scratch: Path, baseline: dict[str, Any], candidate: dict[str, Any]) -> Measurement:
    """From the two sides' files and `observed`. The outputs are the texts that changed."""
    old, new = (
        np.load(scratch / f"{side}.npy", mmap_mode="r") for side in ("baseline", "candidate")
    )
    kind, names = baseline["head"], baseline["labels"]
    if kind != candidate["head"] or old.shape != new.shape:
        raise UnsupportedError(
            f"The baseline gives {old.shape[1]} values ({kind}), and the candidate {new.shape[1]} "
            f"({candidate['head']}). Compare models with the same head."
        )
    if baseline.get("pooling") != candidate.get("pooling"):
        raise UnsupportedError(
            f"The baseline pools by {baseline['pooling']}, and the candidate by "
            f"{candidate['pooling']}. Set workload.pooling for both."
        )
    # Two checkpoints may list the same labels in another order.
    theirs = [name.casefold() for name in candidate["labels"]]
    ours = [name.casefold() for name in names]
    by_name = names and sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours)
    order = [theirs.index(name) for name in ours] if by_name else list(range(old.shape[1]))
    parts = [
        _distances(
            old[start : start + _ROWS_AT_ONCE], new[start : start + _ROWS_AT_ONCE][:, order], kind
        )
        for start in range(0, len(old), _ROWS_AT_ONCE)
    ]
    same, values = (np.concatenate(column) for column in zip(*parts, strict=True))

    found, name = Measurement(), "kl_mean" if names else "cosine_mean"
    found.metrics = {
        "compared_items": len(same),
        "changed_items": int((~same).sum()),
        **stats.rate("top1_agreement", int(same.sum()), len(same)),
        **stats.mean_of_groups(
            name, values.tolist(), [1] * len(same), (0, np.inf) if names else (-1, 1)
        ),
    }
    listed = set(np.flatnonzero(~same)[:MAX_LISTED].tolist())
    for index, record in enumerate(spool.read(scratch)):
        if index in listed:
            flags = labels.chosen(np.stack([old[index], new[index][order]]), kind)
            said = [labels.named(row, names) for row in flags] if names else []
            pair = dict(zip(("baseline", "candidate"), said, strict=False))
            label = {} if record.label is None else {"label": record.label}
            found.outputs.append(
                {"prompt": record.text, **pair, name: float(values[index]), **label}
            )
    if found.metrics["changed_items"] > MAX_LISTED:
        found.warnings.append(f"Only the first {MAX_LISTED:,} texts that changed are listed.")
    if names and not by_name:
        found.warnings.append("The two models name their labels differently; ids were compared.")
    return found


def _distances(old: np.ndarray, new: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """For each text: whether its answer is the same, and its cosine or KL."""
    if kind == "embedding":
        old, new = old.astype(np.float64), new.astype(np.float64)
        sizes = np.sqrt((old * old).sum(1) * (new * new).sum(1))
        cosines = np.clip((old * new).sum(1) / np.maximum(sizes, 1e-30), -1, 1)
        return cosines >= SAME_COSINE, cosines
    same = (labels.chosen(old, kind) == labels.chosen(new, kind)).all(1)
    p, q = labels.log_probabilities(old, kind), labels.log_probabilities(new, kind)
    return same, np.maximum(0, (np.exp(p) * (p - q)).sum(1))
