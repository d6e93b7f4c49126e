"""Compares the texts that two sides have generated, and their steps under teacher forcing."""

import difflib
from typing import Any

from runner import stats
from runner.tasks.task import Comparison


def compare_answers(pairs: list[dict[str, Any]], inputs: str, hint: str = "") -> Comparison:
    """`inputs` names what was answered, and `hint` tells how to get answers that hold text."""
    pairs = [p | {"similarity": similarity(p["baseline"], p["candidate"])} for p in pairs]
    unforced = {pair.pop("unforced", None) for pair in pairs} - {None}
    differences = [pair.pop("difference") for pair in pairs if "difference" in pair]
    comparison = Comparison(counts="steps with the same next token", outputs=pairs)
    # Two empty answers are equal whatever the candidate is like.
    pairs = [pair for pair in pairs if (pair["baseline"] + pair["candidate"]).strip()]
    if empty := len(comparison.outputs) - len(pairs):
        comparison.warn(
            f"Both sides answer {empty} of {len(comparison.outputs)} {inputs} with no text. "
            f"Those count for no agreement.{hint}"
        )
    if not pairs:
        comparison.is_vacuous = True
        return comparison
    matches = sum(pair["baseline"] == pair["candidate"] for pair in pairs)
    comparison.metrics = {
        "compared_items": len(pairs),
        **stats.rate("exact_match_rate", matches, len(pairs)),
        **stats.mean_of_shares("text_similarity", [pair["similarity"] for pair in pairs]),
    }
    if "tokens" not in pairs[0]:
        reason = min(unforced, default="The vocabularies differ")
        comparison.warnings.insert(0, f"{reason}, so there is no top-1 agreement or KL.")
        return comparison
    tokens, hits = ([pair[name] for pair in pairs] for name in ("tokens", "top1_matches"))
    kl = "kl_mean" if "kl_mean" in pairs[0] else "kl_top20_mean"
    kl_sums = [pair[kl] * pair["tokens"] for pair in pairs]
    comparison.metrics |= {
        "compared_tokens": sum(tokens),
        **stats.share_of_groups("top1_agreement", hits, tokens),
        **stats.skewed_mean(kl, kl_sums, tokens),
    }
    if len(differences) == len(comparison.outputs):
        comparison.metrics["output_difference_max"] = max(differences)
    if "expected_misses" in pairs[0]:
        comparison.expected_agreement = 1 - sum(p["expected_misses"] for p in pairs) / sum(tokens)
    return comparison


def similarity(first: str, second: str) -> float:
    # With autojunk, the ratio collapses on texts of 200 characters or more.
    return difflib.SequenceMatcher(None, first, second, autojunk=False).ratio()
