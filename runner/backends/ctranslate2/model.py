"""A converted model in CTranslate2's decode loop."""

import itertools
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from runner.backends.ctranslate2 import search
from runner.backends.decoding import Decoding
from runner.backends.harness import Harness
from runner.backends.loaded import LoadedModel
from runner.backends.rules import stop_strings
from runner.errors import UnsupportedError
from runner.models.protocols import Generated, OnStep, ignore_step

CONTENTS = "contents.json"


class CTranslate2Model(LoadedModel):
    """One FP32 conversion serves every precision: CTranslate2 quantizes it as it loads."""

    _checks_scores = False

    def __init__(self, harness: Harness, folder: Path, compute_type: str) -> None:
        super().__init__(harness)
        contents = json.loads((folder / CONTENTS).read_bytes())
        self._sizes, self._tokens = contents["sizes"], contents["tokens"]
        self._limit: tuple[int, str] | None = contents["limit"]
        self._ids = {token: index for index, token in enumerate(self._tokens)}
        self._special = self.checkpoint.special_tokens
        device, index = location(harness)
        options = {"compute_type": compute_type, "intra_threads": harness.device.threads}
        self._engine = self.engine_class()(str(folder), device, device_index=index, **options)
        if self._engine.compute_type != compute_type:  # it falls back without an error
            raise UnsupportedError(
                f"CTranslate2 would compute in {self._engine.compute_type}, not {compute_type}. "
                "Use precision=fp32."
            )

    def engine_class(self) -> Any:
        return ctranslate2.Generator if self.checkpoint.is_causal else ctranslate2.Translator

    def record_sizes(self) -> None:
        """CTranslate2 does not tell them, so they follow from the shapes and the compute type."""
        sizes, itemsize = self._sizes, 4 if self._engine.compute_type.endswith("32") else 2
        total = sizes["matrices"] + sizes["others"]
        metrics = self.harness.measurement.metrics
        metrics["weights_bytes"] = total * itemsize
        if self.job.precision.quantized:  # with a float32 scale for each row
            metrics["weights_bytes"] += sizes["matrices"] * (1 - itemsize) + 4 * sizes["rows"]
            self.harness.record_quantized(sizes["matrices"], total, embeddings=0)
        metrics["bits_per_weight"] = 8 * metrics["weights_bytes"] / total

    def observe(self) -> dict[str, Any]:
        engine, is_int8 = self._engine, self._engine.compute_type.startswith("int8")
        return {
            "engine": f"CTranslate2 {type(engine).__name__}",
            "device": "cpu" if engine.device == "cpu" else f"cuda:{engine.device_index[0]}",
            "compute_type": engine.compute_type,
            "dtype": engine.compute_type.removeprefix("int8_"),
            "threads": self.harness.device.threads,
            "quantized_layers": self._sizes["layers"] if is_int8 else 0,
        } | ({"quantization": "int8"} if is_int8 else {})

    def seed(self, seed: int) -> None:
        ctranslate2.set_random_seed(seed)

    def prime(self, calls: Iterable[Callable[[], Any]]) -> None:
        """Looks for NaN in one untimed call, since scores cost a softmax at every step."""
        self._checks_scores = True
        for call in itertools.islice(calls, 1):
            call()
        self._checks_scores = False

    def place_prompts(self, rows: list[list[int]]) -> list[list[str]]:
        config = self.checkpoint.config
        if config.model_type == "m2m_100" and any(config.pad_token_id in row for row in rows):
            raise UnsupportedError(
                f"A prompt holds {self._tokens[config.pad_token_id]}, which takes a position in "
                "CTranslate2 and none in this model. Take it out, or use optimization=eager."
            )
        return self._tokens_of(rows)

    def _tokens_of(self, rows: list[list[int]]) -> list[list[str]]:
        return [[self._tokens[index] for index in row] for row in rows]

    def generate(
        self, prompts: Any, decoding: Decoding, on_step: OnStep, keep_logits: bool
    ) -> Generated:
        is_causal, longest = self.checkpoint.is_causal, decoding.new_tokens
        self._check_length(prompts, longest)
        options = search.options(decoding, self._tokens, self._special.end_ids, is_causal)
        options["return_scores"] = self._checks_scores
        # It has no callback for beams. Its own thread frees a callback after the call has returned,
        # which aborts a Python that is exiting by then, as a script that uses an export may be.
        hook = on_step if decoding.num_beams == 1 and on_step is not ignore_step else None
        shortest = search.fewest_tokens(decoding)
        if is_causal:
            results = self._continue(prompts, shortest, longest, hook, **options)
            rows = [result.sequences_ids[0] for result in results]
        else:
            # BART begins every text with a given token, which counts as a new one.
            forced = decoding.settings.get("forced_bos_token_id")
            starts = [[] if forced is None else [forced]] * len(prompts)
            options["callback"] = hook and _once_a_step(hook, first_step=0)
            results = self._translate(prompts, starts, shortest, longest, **options)
            rows = [self._ids_of(result.hypotheses[0]) for result in results]
        self.check_scores(results)
        rows = [search.with_forced_end(row, decoding) for row in rows]
        if stop := stop_strings(decoding, self.harness.tokenizer):
            starts = [self._ids_of(prompt) if is_causal else [] for prompt in prompts]
            rows = list(map(stop.cut, starts, rows))
        return Generated(rows)

    def _ids_of(self, tokens: list[str]) -> list[int]:
        return [self._ids[token] for token in tokens]

    def _check_length(self, prompts: Any, new_tokens: int) -> None:
        """The conversion says up to which length it gives the model's logits."""
        longest = max(map(len, prompts))
        length = longest + new_tokens if self.checkpoint.is_causal else max(longest, new_tokens)
        if self._limit and length > self._limit[0]:
            most, reason = self._limit
            raise UnsupportedError(
                f"CTranslate2 does not reproduce {reason}, so it takes {most:,} tokens at most, "
                f"and {longest:,} prompt tokens and {new_tokens:,} new ones pass that. "
                "Use fewer tokens, or optimization=eager."
            )

    def check_scores(self, results: list[Any]) -> None:
        if not all(math.isfinite(score) for result in results for score in result.scores):
            raise self.harness.not_finite()

    def teacher_force(self, prompts: Any, targets: list[list[int]]) -> list[np.ndarray]:
        """Runs the decode loop on a forced prefix. `forward_batch` would be another code path."""
        self._check_length(prompts, max(map(len, targets)))
        fed = [target[:-1] for target in targets]
        # With an end token, its logit would be masked within the prefix.
        options = {"beam_size": 1, "return_logits_vocab": True, "end_token": []}
        if self.checkpoint.is_causal:
            rows = [a + b for a, b in zip(prompts, self._tokens_of(fed), strict=True)]
            # The prefill covers the shortest row. One more row keeps that to the shortest prompt.
            shortest = min(prompts, key=len)
            steps = 1 if len(shortest) > 1 else max(map(len, rows))
            results = self._engine.generate_batch(
                [*rows, shortest], max_length=steps, include_prompt_in_result=False, **options
            )
            starts = [len(prompt) - len(shortest) for prompt in prompts]
        else:
            results = self._translate(prompts, fed, 0, max(map(len, targets)), **options)
            starts = [0] * len(prompts)
        return [
            np.stack([to_numpy(step) for step in result.logits[0][start : start + len(target)]])
            for result, start, target in zip(results, starts, targets, strict=False)
        ]

    def _continue(
        self, prompts: Any, shortest: int, longest: int, on_step: Any, **options: Any
    ) -> list[Any]:
        """One-token prompts go apart: beside one, other rows' prompts would count as new tokens."""
        results: dict[int, Any] = {}
        options |= {"min_length": shortest, "max_length": longest}
        groups = sorted({len(prompt) > 1 for prompt in prompts})
        for is_long in groups:
            group = {i: row for i, row in enumerate(prompts) if (len(row) > 1) == is_long}
            if on_step and is_long == groups[-1]:
                # Longer prompts are fed step by step, which is prefill until the longest is in.
                lengths = list(map(len, group.values()))
                options["callback"] = _once_a_step(on_step, max(lengths) - min(lengths))
            generated = self._engine.generate_batch(
                list(group.values()), include_prompt_in_result=False, **options
            )
            results |= dict(zip(group, generated, strict=True))
        return [results[index] for index in range(len(prompts))]

    def _translate(
        self, prompts: Any, starts: list[list[int]], shortest: int, longest: int, **options: Any
    ) -> list[Any]:
        options |= {"min_decoding_length": shortest, "max_decoding_length": longest}
        prefixes = self._tokens_of(starts) if any(starts) else None
        return list(self._engine.translate_batch(prompts, prefixes, max_input_length=0, **options))


def location(harness: Harness) -> tuple[str, int]:
    kind, _, index = harness.device.name.partition(":")
    return kind, int(index or 0)


def _once_a_step(on_step: OnStep, first_step: int) -> Callable[[Any], None]:
    """CTranslate2 calls back for each row's new token."""
    next_step = first_step

    def callback(result: Any) -> None:
        nonlocal next_step
        if result.step >= next_step:
            next_step = result.step + 1
            on_step()

    return callback


def to_numpy(logits: Any) -> np.ndarray:
    on_cpu = logits.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu)
    return np.array(on_cpu).reshape(-1)
