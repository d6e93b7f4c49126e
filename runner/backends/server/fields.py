"""The fields of a request that make each engine decode as transformers' `generate` does."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runner.backends.decoding import Decoding
from runner.backends.served import Prompt
from runner.errors import UnsupportedError

LLAMA_CPP, VLLM, SGLANG = "llama.cpp", "vLLM", "SGLang"
LIMIT_NAMES = ("max_tokens", "max_completion_tokens")

# What each engine applies as transformers does. Stop strings need nothing of the engine.
# SGLang's penalty leaves out the prompt's tokens, and vLLM applies min_p before top_k and top_p.
HONOURED = {
    LLAMA_CPP: (
        *("stop_strings", "top_k", "repetition_penalty", "min_p", "typical_p"),
        *("bad_words_ids", "suppress_tokens"),
    ),
    VLLM: ("stop_strings", "top_k", "repetition_penalty", "min_new_tokens"),
    SGLANG: ("stop_strings", "top_k", "min_new_tokens"),
}
_BY_ANY_SERVER = ("stop_strings",)
# In transformers' order. Those that are left out, such as DRY and XTC, do not run.
_LLAMA_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p", "typ_p"]
# `transformers serve` starts from the saved generation config, and takes changes in this field.
_PLAIN_CONFIG = json.dumps(
    {"num_beams": 1, "top_k": 0, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0}
)


class Fields(NamedTuple):
    """By what it means if a server refuses one."""

    neutral: dict[str, Any]  # nothing: they switch off what such a server does not have
    wanted: dict[str, Any]  # the job is measured without it, and records that
    needed: dict[str, Any]  # the job is unsupported

    def all(self) -> dict[str, Any]:
        return self.neutral | self.wanted | self.needed


class Dialect(NamedTuple):
    """Which fields one route of a strict server takes."""

    limit_name: str = LIMIT_NAMES[0]
    refused: frozenset[str] = frozenset()

    def body(self, fields: Fields, new_tokens: int) -> dict[str, Any]:
        """Raises UnsupportedError where the decoding needs a field that the server refuses."""
        if missing := self.refused & fields.needed.keys():
            raise UnsupportedError(
                f"The server refuses {' and '.join(sorted(missing))}, which this job needs. Use "
                "another server, or take that out of the chats or the decoding settings."
            )
        body = {name: value for name, value in fields.all().items() if name not in self.refused}
        return body | {self.limit_name: new_tokens}


@dataclass
class Engine:
    seed: int
    allows_cache: bool
    name: str | None = None
    context: int | None = None  # llama-server's, for each request
    end_ids: list[int] = field(default_factory=list)  # of the generation config

    def check(self, decoding: Decoding) -> None:
        """Raises UnsupportedError, with the name of what it would not apply."""
        honoured = HONOURED.get(self.name or "", _BY_ANY_SERVER)
        names = [name for name in decoding.settings if name not in honoured]
        if any(len(ids) > 1 for ids in decoding.settings.get("bad_words_ids", ())):
            names = sorted({*names, "bad_words_ids"})
        fixes = [f"model.generation_config.{name}=null" for name in names]
        if decoding.top_k and "top_k" not in honoured:
            names.append("top_k")
            fixes.append("workload.top_k=0")
        if names:
            raise UnsupportedError(
                f"{self.name or 'This server'} is not known to apply {' or '.join(names)} as "
                f"transformers does. To go without, set {' '.join(fixes)}."
            )

    def fields(self, decoding: Decoding, prompt: Prompt) -> Fields:
        fields = Fields({"frequency_penalty": 0, "presence_penalty": 0}, {}, {})
        if isinstance(prompt, dict):  # its tools and template variables
            fields.needed.update({key: prompt[key] for key in prompt if key != "messages"})
        fields.wanted["stream_options"] = {"include_usage": True}
        if decoding.fixed_length:
            fields.wanted.update(ignore_eos=True, min_tokens=decoding.new_tokens)
        if not self.allows_cache:
            fields.wanted.update(cache_prompt=False, cache_salt=secrets.token_hex(16))
        if decoding.do_sample:
            fields.wanted["seed"] = self.seed
            fields.needed.update(temperature=decoding.temperature or 1, top_p=decoding.top_p or 1)
        else:
            fields.wanted["temperature"] = 0
        if stops := decoding.settings.get("stop_strings"):
            fields.needed["stop"] = stops
        # These two still give the tools to the template, and then neither constrain nor parse.
        if "tools" in fields.needed and self.name in (LLAMA_CPP, VLLM):
            fields.wanted["tool_choice"] = "none"
        if self.name == LLAMA_CPP:
            self._add_for_llama_cpp(fields, decoding)
        elif self.name in (VLLM, SGLANG):
            self._add_for_vllm(fields, decoding)
        else:
            fields.neutral.update(repetition_penalty=1, generation_config=_PLAIN_CONFIG)
            if decoding.do_sample:
                fields.neutral["min_p"] = 0
        return fields

    def _add_for_llama_cpp(self, fields: Fields, decoding: Decoding) -> None:
        """Its flags and the GGUF file may each set a default for any of these."""
        settings = decoding.settings
        fields.neutral.update(mirostat=0, dynatemp_range=0, ignore_eos=False)
        fields.wanted["reasoning_format"] = "none"
        fields.needed["repeat_penalty"] = settings.get("repetition_penalty", 1)
        if "repetition_penalty" in settings:  # by default it looks back 64 tokens
            fields.needed["repeat_last_n"] = self.context or -1
        if decoding.do_sample:
            fields.needed.update(samplers=_LLAMA_SAMPLERS, top_k=decoding.top_k or 0)
            fields.needed["min_p"] = settings.get("min_p", 0)
            fields.needed["typical_p"] = settings.get("typical_p", 1)
        else:
            fields.needed.update(samplers=["penalties", "top_k"], top_k=1)
        # transformers bans no end token as a bad word.
        banned = [ids[0] for ids in settings.get("bad_words_ids", ()) if ids[0] not in self.end_ids]
        banned += settings.get("suppress_tokens", ())
        if banned:
            fields.needed["logit_bias"] = [[token, False] for token in banned]

    def _add_for_vllm(self, fields: Fields, decoding: Decoding) -> None:
        """SGLang has the same fields. Both default to the served folder's generation config."""
        settings = decoding.settings
        fields.neutral["min_p"] = 0
        fields.needed["top_k"] = decoding.top_k or -1
        fields.needed["repetition_penalty"] = settings.get("repetition_penalty", 1)
        if "min_new_tokens" in settings:
            fields.needed["min_tokens"] = min(settings["min_new_tokens"], decoding.new_tokens)
        if self.end_ids and not decoding.fixed_length:
            fields.needed["stop_token_ids"] = self.end_ids
