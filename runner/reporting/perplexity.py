"""Which perplexities may stand side by side. One is per token, so it depends on the tokenizer."""

from collections.abc import Sequence

from runner.metric import ABSENT, figure
from runner.reporting.view import View
from runner.result import Result

NOTE = "Perplexities of different tokenizers cannot be compared. Each is in results.csv."


def columns(results: Sequence[Result]) -> tuple[dict[str, list[str]], list[str]]:
    """A sweep's columns and notes: a column for each tokenizer that several jobs share."""
    cells = [figure(View(result).metrics, "perplexity") for result in results]
    by_tokenizer: dict[str, list[int]] = {}
    for index, result in enumerate(results):
        if cells[index] != ABSENT:
            by_tokenizer.setdefault(result.facts.vocabulary or result.id, []).append(index)
    if len(by_tokenizer) < 2:
        return {"perplexity": cells}, []
    found = {}
    shared = [jobs for jobs in by_tokenizer.values() if len(jobs) > 1]
    for number, jobs in enumerate(shared, 1):
        column = [cell if index in jobs else ABSENT for index, cell in enumerate(cells)]
        found[f"perplexity, tokenizer {number}"] = column
    return found, [NOTE]


def sides_differ(result: Result) -> bool:
    """Whether an agreement has two perplexities, by two tokenizers."""
    has_both = {"baseline.perplexity", "candidate.perplexity"} <= result.metrics.keys()
    return has_both and result.side("baseline").facts.vocabulary != result.facts.vocabulary
