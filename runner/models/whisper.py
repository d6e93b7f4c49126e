"""The tokens that steer Whisper, from its saved generation settings."""

import re
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from runner.errors import UnsupportedError


class WhisperTokens:
    """Its vocabulary holds the text tokens, the end, the steering tokens, and the timestamps."""

    language_names: dict[str, str] = TO_LANGUAGE_CODE

    def __init__(self, saved: dict[str, Any], config: Any) -> None:
        if "no_timestamps_token_id" not in saved:
            raise UnsupportedError(
                "This Whisper has no generation_config.json, or an outdated one. Copy that file "
                "from the model that it was trained from."
            )
        self.start_id: int = saved.get("decoder_start_token_id") or config.decoder_start_token_id
        ends = saved.get("eos_token_id") or config.eos_token_id
        self.end_id: int = ends if isinstance(ends, int) else ends[0]
        self.no_timestamps_id: int = saved["no_timestamps_token_id"]
        # It starts a text to condition on, which we never give.
        self.previous_id = self.no_timestamps_id - 2
        self.suppressed = sorted({*(saved.get("suppress_tokens") or ()), self.previous_id})
        self.suppressed_first: list[int] = saved.get("begin_suppress_tokens") or []
        self.max_first_timestamp: int | None = saved.get("max_initial_timestamp_index")

        listed = saved.get("lang_to_id", {}) if saved.get("is_multilingual", True) else {}
        self.languages: dict[str, int] = {name.strip("<|>"): i for name, i in listed.items()}
        modes = saved.get("task_to_id", {})
        forced = {token for _, token in saved.get("forced_decoder_ids") or ()}
        forced = set() if saved.get("language") or saved.get("task") else forced
        codes = (code for code, token in self.languages.items() if token in forced)
        self.saved_language: str | None = saved.get("language") or next(codes, None)
        forced_modes = (mode for mode, token in modes.items() if token in forced)
        self.mode: str = saved.get("task") or next(forced_modes, "transcribe")
        self.mode_id: int = modes.get(self.mode, self.no_timestamps_id - 4)

    def code_of(self, language: str) -> str:
        name = re.split("[-_]", language.lower().strip("<|>"))[0]  # en-US is en
        return self.language_names.get(name, name)

    def start(self, language: int | None, is_long: bool) -> list[int]:
        """The tokens that begin a window. A model that knows only English has no `language`."""
        tokens = [self.start_id, language, self.mode_id] if language else [self.start_id]
        return tokens if is_long else [*tokens, self.no_timestamps_id]
