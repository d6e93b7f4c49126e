"""Whisper in eager PyTorch: one window at a time, through transformers' plain decode loop."""

import types
from typing import Any

import numpy as np
import torch
import transformers

from runner.backends.decoding import Decoding
from runner.backends.pytorch.model import EagerModel
from runner.models.protocols import ignore_step


class EagerWhisper(EagerModel):
    @torch.inference_mode()
    def encode_audio(self, features: np.ndarray) -> Any:
        with self.arithmetic():
            return self.model.get_encoder()(**self.place({"input_features": features}))[0]

    @torch.inference_mode()
    def language_logits(self, encoded: Any) -> np.ndarray:
        tokens = self.checkpoint.whisper_tokens
        with self.arithmetic():
            output = self.model(**self._inputs(encoded, [[tokens.start_id]] * len(encoded)))
        return self.to_numpy(output.logits[:, 0, list(tokens.languages.values())].float())

    def transcribe(
        self, encoded: Any, starts: list[list[int]], decoding: Decoding
    ) -> list[list[int]]:
        tokens, device, begin = self.checkpoint.whisper_tokens, encoded.device, len(starts[0])
        rules = [transformers.SuppressTokensLogitsProcessor(tokens.suppressed, device)]
        if first := tokens.suppressed_first:
            rules.append(transformers.SuppressTokensAtBeginLogitsProcessor(first, begin, device))
        if starts[0][-1] != tokens.no_timestamps_id:
            settings = types.SimpleNamespace(
                no_timestamps_token_id=tokens.no_timestamps_id,
                eos_token_id=tokens.end_id,
                max_initial_timestamp_index=tokens.max_first_timestamp,
            )
            rules.append(transformers.WhisperTimeStampLogitsProcessor(settings, begin))
        prompts = self._inputs(encoded, starts) | {"rules": rules}
        return self.generate(prompts, decoding, ignore_step, False).tokens

    def force_transcript(
        self, encoded: Any, starts: list[list[int]], targets: list[list[int]]
    ) -> list[np.ndarray]:
        return self.teacher_force(self._inputs(encoded, starts), targets)

    def loop(self, **arguments: Any) -> torch.Tensor:
        """Whisper's own `generate` goes through the windows, as no other back end could."""
        arguments["logits_processor"][:0] = arguments.pop("rules", ())
        return transformers.GenerationMixin.generate(self.model, **arguments)

    def _inputs(self, encoded: Any, starts: list[list[int]]) -> dict[str, Any]:
        states = transformers.modeling_outputs.BaseModelOutput(encoded)
        return self.place({"decoder_input_ids": starts}) | {"encoder_outputs": states}
