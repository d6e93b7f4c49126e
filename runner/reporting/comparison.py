"""`compare`: like jobs of two folders, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.metric import ABSENT, figure
from runner.reporting import naming, tables
from runner.reporting.difference import Difference, Verdict, log_costs, setting_of
from runner.reporting.tables import Table
from runner.reporting.view import View
from runner.result import Result, flatten

# They change from job to job on one machine.
_PASSING = ("load_average_1m", "cpu_busy_share", "waited_s", "gpu_free_bytes", "slurm_job_id")


@dataclass
class Pair:
    old: list[Result]
    new: list[Result]

    @property
    def difference(self) -> Difference | None:
        old, new = log_costs(self.old), log_costs(self.new)
        return Difference(old, new) if old and new else None

    @property
    def broke(self) -> bool:
        return self.old[-1].status == "ok" and self.new[-1].status != "ok"

    def is_slower_than(self, percent: float) -> bool:
        """Whether the whole interval lies beyond that much more time."""
        high = self.difference.metrics.get("speedup_high") if self.difference else None
        return high is not None and 1 / high > 1 + percent / 100


@dataclass
class Comparison:
    pairs: list[Pair]
    alone: dict[str, list[Result]]  # by side
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, old: Sequence[Result], new: Sequence[Result]) -> "Comparison":
        """Each side has its oldest result first. One that both sides hold counts as old."""
        seen, notes = {result.id for result in old}, []
        if (own := [result for result in new if result.id not in seen]) and len(own) < len(new):
            notes.append(f"{len(new) - len(own)} results are in both folders, and count as old.")
            new = own
        elif not own and len(new) < len(old):
            notes.append("NEW lies within OLD, so its results count as new.")
            old = [result for result in old if result.id not in {one.id for one in new}]
        first, second = _by_setting(old, new), _by_setting(new, old)
        pairs = [Pair(_latest(first[key]), _latest(second[key])) for key in first if key in second]
        alone = {
            "OLD": [some[-1] for key, some in first.items() if key not in second],
            "NEW": [some[-1] for key, some in second.items() if key not in first],
        }
        used = sum(len(pair.old) + len(pair.new) for pair in pairs)
        if unused := sum(len(first[k]) + len(second[k]) for k in first if k in second) - used:
            notes.append(
                f"{unused} earlier results, of another environment or status, are left out."
            )
        return cls(pairs, alone, notes)

    def as_text(self) -> str:
        parts = [self._speeds(), self._environments()] if self.pairs else []
        if any(self.alone.values()):
            sides = [side for side, some in self.alone.items() for _ in some]
            lone = [result for some in self.alone.values() for result in some]
            # Beside the paired jobs, a label shows the setting that keeps a job apart.
            labels = _labels([*lone, *(pair.new[-1] for pair in self.pairs)])
            rows = [list(row) for row in zip(labels, sides, strict=False)]
            parts.append(Table(["job with no partner", "only in"], rows))
        return "\n".join([*(part.as_text() for part in parts), *self.notes]).rstrip()

    def _speeds(self) -> Table:
        rows = []
        for pair, label in zip(self.pairs, _labels([p.new[-1] for p in self.pairs]), strict=True):
            sides = [_headline(side[-1]) for side in (pair.old, pair.new)]
            if not (found := pair.difference):
                rows.append([label, *sides, ABSENT, ABSENT, "no longer runs" * pair.broke])
                continue
            verdict: str = Verdict.of(found.metrics)
            if verdict is Verdict.UNCLEAR:
                verdict = f"{verdict}: {found.what_would_settle_it()}"
            counts = f"{len(found.first)}, {len(found.second)}"
            rows.append([label, *sides, figure(found.metrics, "speedup"), counts, verdict])
        note = f"Speedup is the old time over the new, by median runs. {tables.INTERVAL_NOTE}"
        return Table(["job", "old", "new", "speedup", "processes", "verdict"], rows, [note])

    def _environments(self) -> Table:
        changes: dict[tuple[str, str, str], None] = {}
        for pair in self.pairs:
            old, new = _facts(pair.old[-1]), _facts(pair.new[-1])
            for key in sorted(old.keys() | new.keys()):
                if old.get(key) != new.get(key):
                    changes[key, str(old.get(key, ABSENT)), str(new.get(key, ABSENT))] = None
        rows = [_shortened(*change) for change in changes]
        return Table(["environment", "old", "new"], rows or [["nothing differs", "", ""]])

    def faults(self, percent: float) -> list[str]:
        """Why `--max-slowdown` fails. A gate that could not have failed does not pass."""
        pairs = list(zip(self.pairs, _labels([p.new[-1] for p in self.pairs]), strict=True))
        faults = [
            f"{label} takes more than {percent:g}% longer."
            for pair, label in pairs
            if pair.is_slower_than(percent)
        ]
        faults += [f"{label} no longer runs." for pair, label in pairs if pair.broke]
        if not any(pair.difference and pair.difference.has_interval for pair in self.pairs):
            faults.append("No pair of jobs has an interval. Run both with timing.processes=5.")
        return faults


def _by_setting(results: Sequence[Result], others: Sequence[Result]) -> dict[str, list[Result]]:
    """A job that did not run may not have read its texts, so its config alone finds its partner."""
    ran = (one for one in (*results, *others) if one.status == "ok")
    settings = {setting_of(one, with_texts=False): setting_of(one) for one in ran}
    known = {setting_of(one) for one in others if one.status == "ok"}
    found: dict[str, list[Result]] = {}
    for result in results:
        key = setting_of(result)
        if result.status != "ok" and key not in known:
            key = settings.get(setting_of(result, with_texts=False), key)
        found.setdefault(key, []).append(result)
    return found


def _latest(results: list[Result]) -> list[Result]:
    """The newest result, with the earlier ones that only repeat it."""
    last, facts = results[-1], _facts(results[-1])
    return [one for one in results if one.status == last.status and _facts(one) == facts]


def _facts(result: Result) -> dict[str, object]:
    ran = {f"observed.{k}": result.observed.get(k) for k in ("device", "threads", "attention")}
    facts = flatten(result.environment) | ran
    return {key: fact for key, fact in facts.items() if key not in _PASSING and fact is not None}


def _shortened(key: str, old: str, new: str) -> list[str]:
    if key != "cpu_instruction_sets":
        return [key, old, new]
    first, second = set(old.split()), set(new.split())
    return [f"{key}, only here", *(" ".join(sorted(s)) for s in (first - second, second - first))]


def _labels(results: Sequence[Result]) -> list[str]:
    return naming.labels_of(results) if results else []


def _headline(result: Result) -> str:
    view = View(result)
    if view.rate.name not in view.metrics:
        return result.status
    return f"{view.rate.show(view.metrics, interval=False)} {view.rate.label}"
