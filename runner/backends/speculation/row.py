"""Decodes one row: the speculation loop, and the prefill that reuses a prefix."""

import functools
import sys
from abc import abstractmethod
from typing import Any

import numpy as np

from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.loaded import LoadedModel
from runner.backends.speculation import (
    LOOKUP,
    SpeculatingBackend,
    blaming_the_draft,
    drafts,
)
from runner.backends.speculation.length import Costs, Length
from runner.backends.speculation.search import Search
from runner.errors import UnsupportedError
from runner.inputs.batches import common_prefix
from runner.models.protocols import Generated, OnStep, Tally

_BLOCK_TOKENS = 64
_FORCED_TOKENS = 8  # in a pass of teacher forcing, where drafts are checked in such passes too
_SUMMED_METRICS = ("weights_bytes", "load_s", "export_s")


class RowModel(LoadedModel):
    """Goes before a back end's own model among the bases, and takes over its generation."""

    costs: Costs
    limit: tuple[int, str] | None  # the most tokens that `extend` is right for, and why

    def __init__(self, harness: Harness, *arguments: Any) -> None:
        assert isinstance(harness.backend, SpeculatingBackend)
        self.keys = harness.backend
        if harness.checkpoint.head != "CausalLM":
            raise UnsupportedError(
                f"{self.keys.row_key} takes a causal model of text alone, and "
                f"'{harness.job.model.name}' has an encoder. Unset it."
            )
        draft = self._open_draft(harness)
        super().__init__(harness, *arguments)
        self.owner: Any = self  # the model whose cache it works in
        self._prefix: list[int] = []  # the latest prompt, which the cache starts with
        self._draft = self._load_draft(draft) if draft else None

    @abstractmethod
    def reserve(self, slots: int, kept: int) -> None:
        """Makes room in the owner's cache for so many tokens, and keeps the first `kept`."""

    @abstractmethod
    def extend(self, tokens: list[int], start: int, count: int) -> np.ndarray:
        """Writes `tokens` over the cache from `start` on, and returns the last `count` logits.

        They are count x vocabulary, and the next call may overwrite them.
        """

    @abstractmethod
    def search(self, prompt: list[int], decoding: Decoding) -> Search:
        """The generation settings, as this back end applies them without a draft."""

    def place_prompts(self, rows: list[list[int]]) -> Any:
        return rows

    def generate(
        self, prompts: Any, decoding: Decoding, on_step: OnStep, keep_logits: bool
    ) -> Generated:
        """Every token is the target's own choice. A draft only lets one pass choose several."""
        (prompt,) = prompts
        search, ids = self.search(prompt, decoding), list(prompt)
        draft, tally = self._new_draft(search), Tally(cached_tokens=self._reusable(prompt))
        proposed: list[int] = []
        kept = []
        with self.arithmetic():
            table = self.start(prompt, search.length)
            while True:
                before = len(ids)
                for logits, guess in zip(table, [*proposed, None], strict=True):
                    if keep_logits:
                        kept.append(logits.copy())
                    ids.append(search.choose(logits, ids))
                    tally.accepted_tokens += ids[-1] == guess
                    is_done = search.ends(ids)
                    if is_done or ids[-1] != guess:
                        break
                on_step(len(ids) - before)
                tally.steps += 1
                tally.drafted_tokens += len(proposed)
                if is_done:
                    break
                if draft:
                    draft.learn(len(proposed), ids[before:])
                    room = min(draft.length.most, search.length - len(ids) - 1)
                    proposed = draft.propose(ids, room)
                table = self.extend([ids[-1], *proposed], len(ids) - 1, len(proposed) + 1)
        return Generated([ids[len(prompt) :]], [np.stack(kept)] if kept else None, tally=tally)

    def teacher_force(self, prompts: Any, targets: list[list[int]]) -> list[np.ndarray]:
        (prompt,), (target,) = prompts, targets
        fed, size = target[:-1], _FORCED_TOKENS if self.keys.draft else 1
        with self.arithmetic():
            tables = [self.start(prompt, len(prompt) + len(target)).copy()]
            for offset in range(0, len(fed), size):
                tokens = fed[offset : offset + size]
                tables.append(self.extend(tokens, len(prompt) + offset, len(tokens)).copy())
        return [np.concatenate(tables)]

    def start(self, prompt: list[int], slots: int) -> np.ndarray:
        """Runs the prefill, with room for a text of `slots` tokens. Returns 1 x vocabulary."""
        if self.limit and slots > self.limit[0]:
            raise UnsupportedError(
                f"{self.keys.row_key} takes up to {self.limit[0]:,} tokens with this model, which "
                f"has {self.limit[1]}. The prompt and its answer may have {slots:,}. Use fewer "
                "tokens, or optimization=eager without it."
            )
        reused, self._prefix = self._reusable(prompt), []  # in case that this call fails
        self.reserve(slots, reused)
        starts = self._block_starts(len(prompt))
        for start, end in zip(starts, [*starts[1:], len(prompt)], strict=True):
            if start >= reused:
                logits = self.extend(prompt[start:end], start, count=1)
        self._prefix = list(prompt)
        return logits

    def forget_prefix(self, kept: int) -> None:
        del self._prefix[kept:]
        if self._draft:
            self._draft.forget_prefix(kept)

    @property
    def most_tokens(self) -> int:
        return self.limit[0] if self.limit else self.checkpoint.positions or sys.maxsize

    def observe(self) -> dict[str, Any]:
        observed: dict[str, Any] = super().observe()  # type: ignore[safe-super]
        if self.keys.prefix_cache:
            observed["prefix_cache"] = True
        if self.keys.draft:
            observed["draft"] = self.keys.draft
        if self._draft:
            observed["draft_ran_as"] = {
                key: value
                for key, value in self._draft.observe().items()
                if key in ("device", "dtype", "quantization", "quantized_layers")
            }
        return observed

    def _block_starts(self, length: int) -> list[int]:
        """Where each pass of a prefill starts. Blocks grow, so that a long prompt takes few.

        A hit and a miss take the same passes, and so round alike: no earlier prompt can change an
        answer, even at a near-tie.
        """
        starts = [0]
        while self.keys.prefix_cache:
            following = starts[-1] + max(_BLOCK_TOKENS, starts[-1] // 8)
            if following >= length:
                break
            starts.append(following)
        return starts

    def _reusable(self, prompt: list[int]) -> int:
        """The tokens of the whole blocks that the latest prompt had too."""
        shared = common_prefix(self._prefix, prompt)
        return max(start for start in self._block_starts(len(prompt)) if start <= shared)

    def _open_draft(self, harness: Harness) -> Harness | None:
        """Refuses another vocabulary, before any weights load."""
        if not (job := self.keys.draft_job(harness.job)):
            return None
        with blaming_the_draft():
            draft = harness.open_draft(job)
        if draft.checkpoint.head != "CausalLM":
            raise UnsupportedError(
                f"The draft '{self.keys.draft}' is no causal model of text. Name one that is."
            )
        if draft.tokenizer.get_vocab() != harness.tokenizer.get_vocab():
            raise UnsupportedError(
                f"The draft '{self.keys.draft}' has another vocabulary than the model. Name one "
                "with the same tokenizer, or use optimization.draft=lookup."
            )
        return draft

    def _load_draft(self, draft: Harness) -> "RowModel":
        with blaming_the_draft():
            draft.load()
        model, metrics = draft.loaded, self.harness.measurement.metrics
        assert isinstance(model, RowModel)
        if self.keys.shares_cache(self.job, draft.job):
            model.owner = self
        self.harness.warn(*(f"The draft: {text}" for text in draft.measurement.warnings))
        for name in draft.measurement.metrics.keys() & _SUMMED_METRICS:
            metrics[name] = metrics.get(name, 0) + draft.measurement.metrics[name]
        return model

    def _new_draft(self, search: Search) -> drafts.Draft | None:
        if self.keys.draft == LOOKUP:
            return drafts.Lookup(Length(self.costs, 0, self.keys.draft_tokens))
        if not self._draft:
            return None
        length = Length(self.costs, self._drafting_cost, self.keys.draft_tokens)
        trust = drafts.TRUST.get(str(self.keys.draft), drafts.TRUST_IN_ANOTHER_MODEL)
        return drafts.ModelDraft(length, self._draft, trust, search, self.checkpoint.vocabulary)

    @functools.cached_property
    def _drafting_cost(self) -> float:
        """A step of one row takes as long as reading its weights does."""
        assert self._draft
        of_draft, own = self._draft.decoder_bytes(), self.decoder_bytes()
        assert of_draft and own
        return of_draft[0] / own[0]
