"""What the decisions share: their entries, and the table and the plot that they come to."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.reporting import naming
from runner.reporting.charts import Chart
from runner.reporting.tables import Table
from runner.result import Result


@dataclass(eq=False)
class Entry:
    """One copy or one model, and its job."""

    label: str
    result: Result

    @property
    def has_run(self) -> bool:
        return self.result.status == "ok"


@dataclass
class Decision:
    title: str
    table: Table
    chart: Chart | None
    conclusion: str
    passed: bool  # whether the command has the answer that it was asked for
    winners: list[Result] = field(default_factory=list)  # several that cannot be told apart

    def as_table(self) -> Table:
        """For the terminal and Markdown, where the conclusion comes last."""
        return Table(self.table.header, self.table.rows, [*self.table.notes, self.conclusion])


def common_notes(entries: Sequence[Entry]) -> list[str]:
    """Says where they ran, if that differs, and why any did not."""
    notes = []
    ran = [entry for entry in entries if entry.has_run]
    by_machine = {naming.machine_of(entry.result) for entry in ran}
    if len(by_machine) > 1:
        places = (f"{entry.label} on {naming.machine_of(entry.result)}" for entry in ran)
        notes.append(f"They ran on different machines: {'; '.join(places)}.")
    for entry in entries:
        if not entry.has_run:
            notes.append(f"{entry.label} did not run: {entry.result.error}")
    return notes


def listed(entries: Sequence[Entry]) -> str:
    *others, last = (entry.label for entry in entries)
    return f"{', '.join(others)} and {last}" if others else last
