"""Speculative decoding and the prefix cache. Both work on one row, whose cache can be cut back."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from runner.backends.decoding import Decoding
from runner.backends.interface import Backend, Target
from runner.errors import JobError, UnsupportedError
from runner.job import DTYPE_NAMES, Job, Model, Precision
from runner.schema import Rule, Text

if TYPE_CHECKING:
    from runner.backends.harness import Harness

LOOKUP = "lookup"
OWN_COPIES = ("int8", "int4")
_DraftTokens = Annotated[int, Rule("a whole number from 1 to 256", lambda n: 1 <= n <= 256)]


@dataclass(frozen=True)
class SpeculatingBackend(Backend):
    """Where `decodes_one_row`, its `load` returns a `runner.backends.speculation.row.RowModel`."""

    draft: Text | None = None
    draft_tokens: _DraftTokens | None = None
    prefix_cache: bool = False

    @property
    def row_key(self) -> str | None:
        """The key that asks for one row at a time, if one is set."""
        if self.draft:
            return "optimization.draft"
        return "optimization.prefix_cache" if self.prefix_cache else None

    def decodes_one_row(self, harness: Harness) -> bool:
        return bool(self.row_key) or harness.is_draft

    def check(self, job: Job) -> None:
        super().check(job)
        if not (key := self.row_key):
            return
        if job.workload.mode != "generate":
            raise UnsupportedError(
                f"{key} is for text generation, and workload={job.workload.name} generates "
                "nothing. Unset it."
            )
        if (rows := job.get("workload.batch_size") or 1) > 1:
            raise UnsupportedError(
                f"{key} takes one prompt at a time, and the batch has {rows}. "
                "Unset it, or use workload.batch_size=1."
            )
        if self.draft and job.get("workload.input_tokens"):
            raise UnsupportedError(
                "A draft's speed depends on the text, and random ids have no natural answer. "
                "Unset workload.input_tokens, or optimization.draft."
            )
        model = draft_model(job)
        near = difflib.get_close_matches(str(self.draft), (LOOKUP, *OWN_COPIES), n=1, cutoff=0.7)
        if model and near and not model.folder:
            raise UnsupportedError(
                f"There is no optimization.draft={self.draft}. Did you mean '{near[0]}'?"
            )
        halves_it = self.draft == "int4" and job.precision.format in ("int10", "int8", "fp8")
        if self.draft in OWN_COPIES and job.precision.quantized and not halves_it:
            raise UnsupportedError(
                f"An {self.draft} copy is no smaller than the model in {job.precision.format}. "
                "Use optimization.draft=lookup, or a smaller model."
            )
        if draft := self.draft_job(job):
            with blaming_the_draft():
                dataclasses.replace(self, draft=None).check(draft)

    def check_decoding(self, decoding: Decoding) -> None:
        super().check_decoding(decoding)
        if self.row_key and decoding.num_beams > 1:
            raise UnsupportedError(
                f"{self.row_key} has no beam search, and num_beams is {decoding.num_beams}. "
                "Unset it, or set workload.num_beams=1."
            )
        if self.draft and decoding.fixed_length:
            raise UnsupportedError(
                "A text that is held past its end repeats itself, which would flatter a draft. "
                "Set workload.fixed_length=false."
            )

    def draft_axis(self, target: Target, *drafts: str) -> dict[str, list[Any]]:
        """For `tuning_axes`. A tune leaves out those that `check` refuses."""
        reads_text = not target.task or target.task.takes[0] == "text"
        return {"draft": list(drafts)} if target.mode == "generate" and reads_text else {}

    def draft_job(self, job: Job) -> Job | None:
        """The job of the model that drafts, in the same back end. A lookup needs none."""
        if not self.draft or self.draft == LOOKUP:
            return None
        model = draft_model(job)
        job = job.updated({"optimization.draft": None, "optimization.draft_tokens": None})
        if model:
            precision = dataclasses.replace(job.precision, scheme_keys={})
            return dataclasses.replace(job, model=model, precision=precision)
        dtype = _cache_dtype(job)
        if self.is_pytorch and self.draft == "int4":  # whose kernel has no other
            dtype = "bf16"
        keys = {"rounding": "nearest"} if self.draft == "int8" else {}  # GPTQ would not pay
        precision = Precision(self.draft, self.draft, dtype, scheme_keys=keys)
        return dataclasses.replace(job, precision=precision)

    def shares_cache(self, job: Job, draft: Job) -> bool:
        """Whether the draft is a copy that computes in the type of the model's cache."""
        return self.draft in OWN_COPIES and draft.precision.compute_dtype == _cache_dtype(job)


def _cache_dtype(job: Job) -> Any:
    """As a `compute_dtype`. Null is the back end's own choice for a quantized model."""
    precision = job.precision
    if precision.quantized:
        return precision.compute_dtype
    is_cast = precision.format in DTYPE_NAMES and not precision.autocast
    return precision.format if is_cast else "fp32"


def draft_model(job: Job) -> Model | None:
    """The other model that drafts, if one does. It gets no leave to run code of its own."""
    name = None if job.get("optimization.is_served") else job.get("optimization.draft")
    return None if name in (None, LOOKUP, *OWN_COPIES) else Model(name)


@contextlib.contextmanager
def blaming_the_draft() -> Iterator[None]:
    """A message about the draft's job would otherwise read as one about the user's model."""
    try:
        yield
    except JobError as error:
        error.args = (f"For optimization.draft: {error}",)
        raise
