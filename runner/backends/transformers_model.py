"""A model that is called as transformers' models are, with torch tensors and `generate`."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from runner.backends import rules, unpadded
from runner.backends.decoding import Decoding
from runner.backends.loaded import LoadedModel
from runner.errors import UnsupportedError
from runner.inputs import batches
from runner.models.protocols import Generated, OnStep, ignore_step

# An encoder-decoder and a vision-language model run these once for a prompt, and not at each step.
_PREFILL_ONLY = re.compile(
    r"(^|\.)encoder\.|EncDecAttention\.[kv]$|encoder_attn\.[kv]_proj$"
    r"|vision|visual|connector|multi_modal_projector"
)


@dataclass
class _Processor:
    """transformers reads `__call__`'s signature at every step, which is slow for a function."""

    process: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self.process(ids, scores)


class TransformersModel(LoadedModel):
    namespace = "torch"
    model: Any
    _settings: tuple[Decoding, tuple[Any, list[Any]]] | None = None

    @property
    def module(self) -> Any:
        return self.model

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        device = self.harness.device.name
        return {name: torch.tensor(rows, device=device) for name, rows in inputs.items()}

    def to_numpy(self, array: torch.Tensor) -> np.ndarray:
        return np.asarray(array.cpu().numpy())

    @torch.inference_mode()
    def forward(self, inputs: dict[str, Any]) -> torch.Tensor:
        with self.arithmetic():
            output = main_output(self.model(**inputs), self.harness.task.output_name)
            # Under a device map, the last layer may be on another GPU.
            return output.to(next(iter(inputs.values())).device, torch.float32)

    def place_prompts(self, rows: list[list[int]]) -> dict[str, Any]:
        pad_id = self.checkpoint.special_tokens.pad_id
        return self.place(batches.pad(rows, pad_id, left=self.checkpoint.is_causal))

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    @functools.cached_property
    def _plain_settings(self) -> Any:
        """Takes the place of the model's own, so that a call gets only what its `Decoding` says."""
        tokens = self.checkpoint.special_tokens
        settings = transformers.GenerationConfig(
            bos_token_id=tokens.bos_id,
            eos_token_id=tokens.end_ids or None,
            pad_token_id=tokens.pad_id,
            decoder_start_token_id=tokens.decoder_start_id,
            use_cache=True,
        )
        if self.job.model.trust_remote_code:  # which may read entries of its own
            for key, value in self.checkpoint.generation_config.items():
                vars(settings).setdefault(key, value)
        self.model.generation_config = settings
        return settings

    def generation_arguments(self, decoding: Decoding) -> tuple[Any, list[Any]]:
        """The generation config and the stopping criteria, made once and not in each timed call."""
        if not self._settings or self._settings[0] != decoding:
            settings, arguments = copy.deepcopy(self._plain_settings), decoding.describe()
            criteria = []
            if strings := arguments.pop("stop_strings", None):
                criteria.append(transformers.StopStringCriteria(self.harness.tokenizer, strings))
            if settings.eos_token_id is None:
                arguments.pop("min_new_tokens", None)
            vars(settings).update(arguments)
            self._settings = decoding, (settings, criteria)
        return self._settings[1]

    def loop(self, **arguments: Any) -> torch.Tensor:
        return self.model.generate(**arguments)

    def generate(
        self, prompts: Any, decoding: Decoding, on_step: OnStep, keep_logits: bool
    ) -> Generated:
        loop = functools.partial(self.loop, **prompts)
        return self.generate_with(loop, prompts, decoding, on_step, keep_logits)

    def generate_with(
        self,
        loop: Callable[..., torch.Tensor],
        prompts: dict[str, Any],
        decoding: Decoding,
        on_step: OnStep,
        keep_logits: bool = False,
    ) -> Generated:
        """`loop` holds the prompts, and takes the other arguments of transformers' `generate`."""
        settings, criteria = self.generation_arguments(decoding)
        is_causal, special = self.checkpoint.is_causal, self.checkpoint.special_tokens
        processors = []
        if unpadded.is_needed(decoding, prompts, is_causal):
            processors.append(unpadded.RowRules(decoding, prompts, is_causal, special.end_ids))
            settings = copy.copy(settings)
            for key in unpadded.SETTINGS:
                setattr(settings, key, getattr(self._plain_settings, key))
        generate = functools.partial(loop, generation_config=settings)
        generated = self._run_hooked(
            generate, prompts, on_step, keep_logits, processors=processors, criteria=criteria
        )
        if stop := rules.stop_strings(decoding, self.harness.tokenizer):
            # A row that ends before the others is filled up.
            starts = prompts["input_ids"].tolist() if is_causal else [[]] * len(generated.tokens)
            generated.tokens = list(map(stop.cut, starts, generated.tokens))
        return generated

    def teacher_force(self, prompts: Any, targets: list[list[int]]) -> list[np.ndarray]:
        forced = torch.tensor(batches.pad(targets, 0, left=False)["input_ids"])
        settings = copy.deepcopy(self._plain_settings)
        settings.max_new_tokens = forced.shape[1]
        # A token that ends this model's text need not end the text that it is fed.
        settings.eos_token_id = [self.checkpoint.vocabulary]
        generate = functools.partial(self.loop, **prompts, generation_config=settings)
        logits = self._run_hooked(generate, prompts, ignore_step, True, forced).logits or []
        return [steps[: len(target)] for steps, target in zip(logits, targets, strict=True)]

    def _run_hooked(
        self,
        generate: Callable[..., torch.Tensor],
        prompts: dict[str, Any],
        on_step: OnStep,
        keep_logits: bool = False,
        forced: torch.Tensor | None = None,
        processors: Iterable[Any] = (),
        criteria: Iterable[Any] = (),
    ) -> Generated:
        """Calls `generate` with hooks that time its steps, check its scores and feed `forced`."""
        best_scores: list[torch.Tensor] = []
        logits: list[torch.Tensor] = []

        def watch(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # Checked later, since looking at it now would make a GPU wait.
            best_scores.append(scores.amax())
            if keep_logits:
                logits.append(scores.to("cpu", copy=True))
            if forced is None:
                return scores
            tokens = forced[:, len(best_scores) - 1, None].to(scores.device)
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

        def count_step(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            on_step()
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        try:
            with self.arithmetic():
                sequences = generate(
                    logits_processor=transformers.LogitsProcessorList(
                        [*processors, _Processor(watch)]
                    ),
                    stopping_criteria=transformers.StoppingCriteriaList([*criteria, count_step]),
                )
        except RuntimeError as error:
            if "probability tensor contains" in str(error):
                raise self.harness.not_finite() from error
            raise
        if not torch.stack(best_scores).isfinite().all():
            raise self.harness.not_finite()
        given = prompts.get("input_ids" if self.checkpoint.is_causal else "decoder_input_ids")
        start = 1 if given is None else given.shape[1]
        rows = list(map(self.checkpoint.special_tokens.until_end, sequences[:, start:].tolist()))
        return Generated(rows, list(torch.stack(logits, 1).numpy()) if logits else None)


def cache_argument(model: Any) -> str:
    """transformers renamed it in the course of version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def main_output(output: Any, name: str | None = None) -> torch.Tensor:
    """Returns the field `name`, or else the logits or hidden states. Several logits are stacked."""
    if name:
        if (field := output.get(name)) is None:
            raise UnsupportedError(f"This model gives no {name}. Choose another model or task.")
        return field
    named = output.items() if isinstance(output, Mapping) else ()
    logits = {key: value for key, value in named if key.endswith("logits")}
    logits.pop("router_logits", None)  # of a mixture of experts, and no head's
    if len(logits) < 2 or "distillation_logits" in logits:  # DeiT's first is the others' mean
        return output[0]
    if len({value.ndim for value in logits.values()}) > 1:
        raise UnsupportedError(f"A task gets one output, and this head has {', '.join(logits)}.")
    return torch.stack(list(logits.values()), -1)


def decoder_bytes(
    model: Any, scales: Callable[[Any], Iterable[torch.Tensor]] = lambda _: ()
) -> tuple[int, int]:
    """See `LoadedModel.decoder_bytes`. `scales` gives a layer's quantization state."""
    # A step looks up one row of an embedding. A head that is tied to it is a layer of its own.
    layers = [
        layer
        for name, layer in model.named_modules()
        if not (isinstance(layer, torch.nn.Embedding) or _PREFILL_ONLY.search(name))
    ]
    tensors = [tensor for layer in layers for tensor in layer.parameters(recurse=False)]
    tensors += [tensor for layer in layers if not any(layer.children()) for tensor in scales(layer)]
    return sum(t.nbytes for t in tensors), model.get_input_embeddings().weight.element_size()
