"""Which perplexities may stand side by side. One is per token, so it depends on the tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.metric import ABSENT, figure
from runner.reporting.view import View
from runner.result import Result

NOTE = "Perplexities of different tokenizers cannot be compared. Each is in results.csv."


def columns(results: Sequence[Result]) -> tuple[dict[str, list[str]], list[str]]:
    """A sweep's columns and notes: a column for each tokenizer that several jobs share."""
    cells = [figure(View(result).metrics, "perplexity") for result in results]
    scored = [index for index, cell in enumerate(cells) if cell != ABSENT]
    sides = [(results[index].observed, results[index].config["model"]) for index in scored]
    by_tokenizer: dict[str, list[int]] = {}
    for index, tokenizer in zip(scored, _tokenizers(sides), strict=True):
        by_tokenizer.setdefault(tokenizer, []).append(index)
    if len(by_tokenizer) < 2:
        return {"perplexity": cells}, []
    shared = [jobs for jobs in by_tokenizer.values() if len(jobs) > 1]
    found = {
        f"perplexity, tokenizer {number}": [
            cell if index in jobs else ABSENT for index, cell in enumerate(cells)
        ]
        for number, jobs in enumerate(shared, 1)
    }
    return found, [NOTE]


def sides_differ(result: Result) -> bool:
    """Whether an agreement has two perplexities, by two tokenizers."""
    if not {"baseline.perplexity", "candidate.perplexity"} <= result.metrics.keys():
        return False
    model, other = result.config["model"], result.config["baseline"]["model"]
    if not (other.get("name") or other.get("tokenizer")):
        other = model
    old, new = _tokenizers([(result.observed["baseline"], other), (result.observed, model)])
    return old != new


def _tokenizers(sides: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]) -> list[str]:
    """Takes each side's `observed` and model. An older result tells only the tokenizer's name."""
    if all("vocabulary" in observed for observed, _ in sides):
        return [observed["vocabulary"] for observed, _ in sides]
    return [str(model.get("tokenizer") or model.get("name")) for _, model in sides]
