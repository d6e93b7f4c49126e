"""Generates text with a back end's model, under the job's settings alone."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers

from runner.backends.base import Backend
from runner.errors import JobError, UnsupportedError
from runner.inputs import batches

if TYPE_CHECKING:
    from runner.workloads.generation import Generation

# All else that a checkpoint saves, such as sampling, beams or penalties, is dropped.
_KEPT_SETTINGS = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id")


@dataclass
class Batch:
    rows: list[list[int]]
    inputs: dict[str, Any]


@dataclass
class Answer:
    sequences: torch.Tensor
    best_scores: list[torch.Tensor]
    logits: list[torch.Tensor]


@dataclass
class _Processor:
    """transformers reads `__call__`'s signature at every step, which is slow for a function."""

    process: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self.process(ids, scores)


class Generator:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.tokenizer = backend, backend.tokenizer
        if not backend.checkpoint.generates:
            name = backend.config.model_type
            raise UnsupportedError(
                f"This {name} model does not generate text. Use workload=encoder."
            )
        self.task = backend.checkpoint.task
        self.is_causal = self.task == "CausalLM"
        self.on_token: Callable[[], None] = lambda: None

    def check(self, rows: Sequence[Sequence[int]], new_tokens: int) -> None:
        if not all(rows):
            raise JobError("A prompt gives no tokens with this tokenizer. Remove it.")
        self.backend.checkpoint.check_ids(max(map(max, rows)))
        longest = max(map(len, rows))
        needed = longest + new_tokens if self.is_causal else max(longest, new_tokens + 1)
        asked = f"{longest:,} prompt tokens and {new_tokens:,} new ones"
        self.backend.checkpoint.need_positions(needed, asked)

    def load(self) -> None:
        if not self.backend.is_loaded:
            self.backend.load(self.task)
        model = self.backend.model
        kept = {name: getattr(model.generation_config, name, None) for name in _KEPT_SETTINGS}
        ends = self.tokenizer.eos_token_id if kept["eos_token_id"] is None else kept["eos_token_id"]
        self.end_ids = [ends] if isinstance(ends, int) else list(ends or [])
        pads = (self.tokenizer.pad_token_id, *self.end_ids, 0)
        self.pad_id = next(
            i for i in pads if i is not None and i < self.backend.checkpoint.vocabulary
        )
        kept |= {"eos_token_id": self.end_ids or None, "pad_token_id": self.pad_id}
        model.generation_config = transformers.GenerationConfig(
            **kept, **self.backend.generation_settings
        )

    def settings(self, workload: "Generation") -> Any:
        settings = copy.deepcopy(self.backend.model.generation_config)
        settings.max_new_tokens, settings.use_cache = workload.new_tokens, True
        settings.num_beams, settings.do_sample = workload.num_beams, workload.do_sample
        if workload.fixed_length and self.end_ids:
            settings.min_new_tokens = workload.new_tokens
        if workload.do_sample:
            # Left unset, transformers would sample from the top 50.
            settings.top_k, settings.top_p = workload.top_k or 0, float(workload.top_p or 1)
            settings.temperature = float(workload.temperature or 1)
        return settings

    def batch(self, rows: list[list[int]]) -> Batch:
        return Batch(rows, self.backend.place(batches.pad(rows, self.pad_id, left=self.is_causal)))

    def seed(self, _: Batch | None = None) -> None:
        torch.manual_seed(self.backend.job.seed)

    def generate(
        self, batch: Batch, settings: Any, keep_logits: bool = False, force: Any = None
    ) -> Answer:
        """With `force`, a column of tokens for each step, the model is fed those, not its own."""
        generate = functools.partial(
            self.backend.model.generate, **batch.inputs, generation_config=settings
        )
        return self.watched(generate, keep_logits, force)

    def watched(
        self, generate: Callable[..., torch.Tensor], keep_logits: bool = False, force: Any = None
    ) -> Answer:
        """Calls `generate` with the hooks that time its steps and check its scores."""
        best_scores: list[torch.Tensor] = []
        logits: list[torch.Tensor] = []

        def watch(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # Kept for later, since looking at it now would make a GPU wait.
            best_scores.append(scores.amax())
            if keep_logits:
                logits.append(scores.to("cpu", copy=True))
            if force is None:
                return scores
            tokens = force[:, len(best_scores) - 1, None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

        def count_step(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            self.on_token()
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        try:
            with self.backend.arithmetic():
                sequences = generate(
                    logits_processor=transformers.LogitsProcessorList([_Processor(watch)]),
                    stopping_criteria=transformers.StoppingCriteriaList([count_step]),
                )
        except RuntimeError as error:
            if "probability tensor contains" in str(error):
                raise self.backend.not_finite() from error
            raise
        return Answer(sequences, best_scores, logits)

    def new_tokens(self, batch: Batch, answer: Answer) -> list[list[int]]:
        """What each row generated, up to and with its first end token."""
        if not torch.stack(answer.best_scores).isfinite().all():
            raise self.backend.not_finite()
        start = batch.inputs["input_ids"].shape[1] if self.is_causal else 1
        return [until_end(row, self.end_ids) for row in answer.sequences[:, start:].tolist()]

    def logits_along(self, batch: Batch, rows: list[list[int]]) -> list[torch.Tensor]:
        """The logits at each step when the model is fed `rows`, by the path that was timed."""
        force = torch.tensor(batches.pad(rows, self.pad_id, left=False)["input_ids"])
        settings = copy.deepcopy(self.backend.model.generation_config)
        settings.max_new_tokens, settings.use_cache = force.shape[1], True
        # A token that ends this model's text need not end the text that it is fed.
        settings.eos_token_id = [self.backend.checkpoint.vocabulary]
        return self.generate(batch, settings, keep_logits=True, force=force).logits

    def decode(self, rows: list[list[int]]) -> list[str]:
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]


def until_end(tokens: list[int], end_ids: Sequence[int]) -> list[int]:
    end = next((index for index, token in enumerate(tokens) if token in end_ids), len(tokens))
    return tokens[: end + 1]
