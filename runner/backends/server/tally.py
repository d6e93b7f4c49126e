"""What a server's replies show beyond their times: whether it did the work that was asked."""

from dataclasses import dataclass
from typing import Any

from runner.backends.decoding import Decoding
from runner.backends.served import Reply
from runner.errors import UnsupportedError
from runner.result import Measurement


@dataclass
class Tally:
    replies: int = 0
    counted_here: int = 0  # by the tokenizer, for want of `usage`
    off_length: int = 0
    told_tokens: int = 0  # of the prompts for which the server told what it had cached
    cached_tokens: int = 0

    def add(self, reply: Reply, decoding: Decoding, tokenizer: Any) -> None:
        """Also completes the reply's counts. `tokenizer` is None where the job names no model."""
        has_usage = bool(reply.output_tokens)
        _count_tokens(reply, tokenizer)
        self.replies += 1
        self.counted_here += not has_usage
        # A text may tokenize to a few more or fewer tokens than made it.
        slack = 0 if has_usage else 1 + decoding.new_tokens // 10
        gap = (reply.output_tokens or 0) - decoding.new_tokens
        self.off_length += gap > slack or (decoding.fixed_length and gap < -slack)
        if reply.cached_tokens is not None and reply.input_tokens:
            self.told_tokens += reply.input_tokens
            self.cached_tokens += reply.cached_tokens

    def record(self, report: Measurement, allows_cache: bool, may_be_cached: bool) -> None:
        if not self.replies:
            return
        report.observed["token_counts"] = "tokenizer" if self.counted_here else "usage"
        if self.off_length:
            report.warn(
                f"The server ignored the requested length in {self.off_length:,} of "
                f"{self.replies:,} answers. The figures count the tokens that really came."
            )
        if self.told_tokens:
            share = report.metrics["cached_share"] = self.cached_tokens / self.told_tokens
            if share and not allows_cache:
                report.warn(
                    f"The server took {share:.0%} of the prompts' tokens from its prefix cache, "
                    "which shortens the time to the first token. Switch that cache off there."
                )
        elif may_be_cached:
            report.warn(
                "The server does not tell whether it took prompts from a prefix cache, which "
                "would shorten the time to the first token. To be sure, run a load test with "
                "workload.input_tokens, whose prompts never repeat."
            )


def _count_tokens(reply: Reply, tokenizer: Any) -> None:
    """Counts the text where the server has not, or has counted more than its events hold."""
    shown = (reply.output_tokens or 0) - reply.hidden_tokens
    if reply.output_tokens and (shown <= reply.token_events + 1 or tokenizer is None):
        return
    if tokenizer is None:
        raise UnsupportedError(
            "The server does not count its tokens. Name its tokenizer with model.name."
        )
    counted = len(tokenizer.encode(reply.text, add_special_tokens=False))
    if reply.output_tokens:  # one more may be the end token
        reply.hidden_tokens += max(0, shown - max(counted + 1, reply.token_events))
    else:
        reply.output_tokens = counted


def context_error(reply: Reply, decoding: Decoding, context: int | None) -> str | None:
    """llama-server ends an answer that fills its context as it ends one at the limit."""
    written = reply.output_tokens or 0
    if context and written < decoding.new_tokens and (reply.input_tokens or 0) + written >= context:
        return f"the server's context of {context:,} tokens has cut the answer short"
    return None
