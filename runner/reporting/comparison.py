"""`compare`: pairs the matching jobs of two folders, and shows them side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.metric import ABSENT, figure
from runner.reporting import confirmation, naming, tables
from runner.reporting.confirmation import Key
from runner.reporting.difference import Difference, Verdict, log_costs, setting_of
from runner.reporting.groups import grouped, is_timed
from runner.reporting.tables import Table
from runner.reporting.view import View
from runner.result import Result, flatten

# These change from job to job on one machine, so they do not count as a new environment.
_VOLATILE = ("load_average_1m", "cpu_busy_share", "waited_s", "gpu_free_bytes", "slurm_job_id")
_OBSERVED = ("device", "threads", "attention")  # these count as part of it


@dataclass
class Pair:
    old: list[Result]
    new: list[Result]
    confirmation: Result | None = None  # the newest that measured the two again

    @property
    def is_timed(self) -> bool:
        return all(side[-1].status == "ok" and is_timed(side[-1]) for side in (self.old, self.new))

    @property
    def metrics(self) -> dict[str, float]:
        """The speedup of the new side: from interleaved rounds, where there are any."""
        if not self.confirmation:
            return self.difference.metrics if self.difference else {}
        _, slower = confirmation.stored_standings(self.confirmation)
        if slower.key.result_id == self.old[-1].id:
            return slower.metrics
        mirrored = {"speedup_low": "speedup_high", "speedup_high": "speedup_low"}
        return {mirrored.get(name, name): 1 / value for name, value in slower.metrics.items()}

    @property
    def verdict(self) -> Verdict:
        return (Verdict.confirmed if self.confirmation else Verdict.of)(self.metrics)

    @property
    def is_settled(self) -> bool:
        return bool(self.confirmation) and self.verdict is not Verdict.UNCLEAR

    @property
    def difference(self) -> Difference | None:
        old, new = log_costs(self.old), log_costs(self.new)
        return Difference(old, new) if old and new else None

    @property
    def broke(self) -> bool:
        return self.old[-1].status == "ok" and self.new[-1].status != "ok"

    def is_slower_than(self, percent: float) -> bool:
        """Whether the whole interval shows a slowdown of more than `percent`."""
        high = self.metrics.get("speedup_high")
        return high is not None and 1 / high > 1 + percent / 100


@dataclass
class Comparison:
    pairs: list[Pair]
    unpaired: dict[str, list[Result]]  # by side
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, old: Sequence[Result], new: Sequence[Result]) -> "Comparison":
        """Each side lists its oldest result first. A result that is in both counts as old."""
        confirmations = confirmation.finished(sorted([*old, *new], key=lambda r: r.started_at))
        old, new = confirmation.jobs_of(old), confirmation.jobs_of(new)
        seen, notes = {result.id for result in old}, []
        fresh = [result for result in new if result.id not in seen]
        if 0 < len(fresh) < len(new):
            notes.append(f"{len(new) - len(fresh)} results are in both folders, and count as old.")
            new = fresh
        elif not fresh and len(new) < len(old):
            notes.append("NEW lies within OLD, so its results count as new.")
            old = [result for result in old if result.id not in {r.id for r in new}]
        first, second = _by_setting(old, new), _by_setting(new, old)
        pairs = [Pair(_latest(first[key]), _latest(second[key])) for key in first if key in second]
        for pair in pairs:
            keys = {Key(pair.old[-1].id), Key(pair.new[-1].id)}
            pair.confirmation = confirmation.newest_of(keys, confirmations)
        unpaired = {
            "OLD": [runs[-1] for key, runs in first.items() if key not in second],
            "NEW": [runs[-1] for key, runs in second.items() if key not in first],
        }
        paired = sum(len(first[key]) + len(second[key]) for key in first if key in second)
        if unused := paired - sum(len(pair.old) + len(pair.new) for pair in pairs):
            notes.append(
                f"{unused} earlier results, of another environment or status, are left out."
            )
        return cls(pairs, unpaired, notes)

    def as_text(self) -> str:
        parts = [self._speeds(), self._environments()] if self.pairs else []
        if prices := self._costs():
            parts.insert(1, prices)
        if any(self.unpaired.values()):
            sides = [side for side, jobs in self.unpaired.items() for _ in jobs]
            results = [result for jobs in self.unpaired.values() for result in jobs]
            # Labelled along with the paired jobs, so that a label shows the setting that differs.
            labels = naming.labels_of([*results, *(pair.new[-1] for pair in self.pairs)])
            rows = [list(row) for row in zip(labels, sides, strict=False)]
            parts.append(Table(["job with no partner", "only in"], rows))
        return "\n".join([*(part.as_text() for part in parts), *self.notes]).rstrip()

    @property
    def labels(self) -> list[str]:
        return naming.labels_of([pair.new[-1] for pair in self.pairs])

    def _speeds(self) -> Table:
        rows = []
        for pair, label in zip(self.pairs, self.labels, strict=True):
            sides = [_headline(side[-1]) for side in (pair.old, pair.new)]
            if not (difference := pair.difference):
                rows.append([label, *sides, ABSENT, ABSENT, "no longer runs" if pair.broke else ""])
                continue
            verdict = str(pair.verdict)
            counts = f"{len(difference.first)}, {len(difference.second)}"
            if pair.confirmation:
                counts = f"{figure(pair.confirmation.metrics, 'rounds')} each, interleaved"
            if pair.verdict is Verdict.UNCLEAR:
                verdict += f": {'confirm again' if pair.confirmation else difference.hint()}"
            rows.append([label, *sides, figure(pair.metrics, "speedup"), counts, verdict])
        note = f"Speedup is the old time over the new, by median runs. {tables.INTERVAL_NOTE}"
        notes = [note, *tables.rough_note(rows)]
        if any(pair.confirmation for pair in self.pairs):
            notes.append("An interleaved speedup is from new runs. The rates are the stored jobs'.")
        return Table(["job", "old", "new", "speedup", "processes", "verdict"], rows, notes)

    def _costs(self) -> Table | None:
        """Also of the jobs with no partner, such as one on a CPU and one on a GPU."""
        jobs = [(pair.old[-1], pair.new[-1]) for pair in self.pairs]
        results = [new for _, new in jobs]
        cells = [[View(side).cost_in_words for side in job] for job in jobs]
        for side, alone in self.unpaired.items():
            for result in alone:
                cost = View(result).cost_in_words
                results.append(result)
                cells.append([cost, ABSENT] if side == "OLD" else [ABSENT, cost])
        labelled = zip(naming.labels_of(results), cells, strict=True)
        rows = [[label, *own] for label, own in labelled if set(own) != {ABSENT}]
        note = "Each cost is at its own job's hardware.price_per_hour."
        return Table(["job", "old cost", "new cost"], rows, [note]) if rows else None

    def _environments(self) -> Table:
        changes: dict[tuple[str, str, str], None] = {}
        for pair in self.pairs:
            old, new = _environment(pair.old[-1]), _environment(pair.new[-1])
            for key in sorted(old.keys() | new.keys()):
                if old.get(key) != new.get(key):
                    changes[key, str(old.get(key, ABSENT)), str(new.get(key, ABSENT))] = None
        rows = [_shortened(*change) for change in changes]
        return Table(["environment", "old", "new"], rows or [["nothing differs", "", ""]])

    def gate_failures(self, percent: float) -> list[str]:
        """Lists why `--max-slowdown` fails. It also fails if no pair has an interval to test."""
        pairs = list(zip(self.pairs, self.labels, strict=True))
        failures = [
            f"{label} takes more than {percent:g}% longer."
            for pair, label in pairs
            if pair.is_slower_than(percent)
        ]
        failures += [f"{label} no longer runs." for pair, label in pairs if pair.broke]
        if not any("speedup_high" in pair.metrics for pair in self.pairs):
            failures.append(
                "No pair of jobs has an interval. Add --confirm, or run both with "
                "timing.processes=5."
            )
        return failures

    def gate_doubts(self, percent: float) -> list[str]:
        """Names the pairs that pass `--max-slowdown` only because their interval is wide."""
        return [
            f"{label} passes the gate, but the data cannot rule out {percent:g}% more time."
            for pair, label in zip(self.pairs, self.labels, strict=True)
            if pair.metrics and not pair.is_slower_than(percent)
            if pair.metrics.get("speedup_low", 0) * (1 + percent / 100) < 1
        ]


def _by_setting(results: Sequence[Result], others: Sequence[Result]) -> dict[str, list[Result]]:
    """Groups by setting. A failed job may lack a data digest, so it pairs by config alone."""
    ran = (r for r in (*results, *others) if r.status == "ok")
    settings = {setting_of(r, with_texts=False): setting_of(r) for r in ran}
    known = {setting_of(r) for r in others if r.status == "ok"}

    def pairing_key(result: Result) -> str:
        key = setting_of(result)
        if result.status == "ok" or key in known:
            return key
        return settings.get(setting_of(result, with_texts=False), key)

    return grouped(results, pairing_key)


def _latest(results: list[Result]) -> list[Result]:
    """Returns the newest result, and the earlier ones with the same status and environment."""
    last, environment = results[-1], _environment(results[-1])
    return [r for r in results if r.status == last.status and _environment(r) == environment]


def _environment(result: Result) -> dict[str, object]:
    observed = {f"observed.{k}": getattr(result.facts, k) for k in _OBSERVED}
    values = flatten(result.environment) | observed
    return {k: v for k, v in values.items() if k not in _VOLATILE and v is not None}


def _shortened(key: str, old: str, new: str) -> list[str]:
    if key != "cpu_instruction_sets":
        return [key, old, new]
    first, second = set(old.split()), set(new.split())
    return [f"{key}, only here", *(" ".join(sorted(s)) for s in (first - second, second - first))]


def _headline(result: Result) -> str:
    view = View(result)
    if view.rate.name not in view.metrics:
        return result.status
    return f"{view.rate.show(view.metrics, interval=False)} {view.rate.label}"
