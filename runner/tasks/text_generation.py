"""task=text-generation: a prompt or a chat in, the new text out. Encoder-decoders too."""

from __future__ import annotations

import datetime
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.errors import UnsupportedError, one_line
from runner.inputs import chats, tools
from runner.inputs.records import ONE_MESSAGE_HINT, Input, Kind
from runner.models.files import Files
from runner.result import Measurement
from runner.schema import Text
from runner.tasks import scoring
from runner.tasks.generative import GenerativeTask
from runner.tasks.task import Match

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

_MAX_WARNINGS = 20
_FIXED_DATE = datetime.date(2025, 1, 1)
_DATE_CODES = [f"%{code}" for code in (*"aAbBdeFHIjmMpSTyYzZ", "-d", "-m")]
# Goes before a template, in place of transformers' function. A variable can only be plain data.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{_FIXED_DATE.strftime(code)}')" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)


@dataclass
class TextGeneration(GenerativeTask):
    chat: bool | None = None
    system: Text | None = None
    template_kwargs: dict[str, Any] | None = None

    takes: ClassVar[tuple[Kind, ...]] = ("text", "chat")
    empty_answers_hint: ClassVar[str] = " For a chat model, set task.chat=true."

    @classmethod
    def match(cls, files: Files) -> Match:
        # A speech model generates too, but not from text.
        if not files.generates or files.medium:
            return Match.NO
        return Match.ON_REQUEST if files.has_modules else Match.SAVED_FOR

    def head_for(self, checkpoint: Checkpoint) -> str:
        return "Seq2SeqLM" if checkpoint.config.is_encoder_decoder else "CausalLM"

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        super().load(checkpoint, workload)
        try:
            chats.template_variables(self.template_kwargs)
        except ValueError as error:
            raise UnsupportedError(f"In task.template_kwargs, {error}. Unset it.") from None
        if not (key := self._templating_key):
            return
        if self.chat is False:
            raise UnsupportedError(f"{key} needs the chat template. Unset it, or task.chat.")
        self.render("")  # so that what cannot work is refused before the weights load
        if getattr(workload, "input_tokens", None):
            raise UnsupportedError(
                f"Synthetic prompts take no chat template. Unset workload.input_tokens, or {key}."
            )

    @property
    def _templating_key(self) -> str | None:
        """A key that is set, and that gives plain texts the chat template."""
        keys = ("system", "template_kwargs", "chat")
        return next((f"task.{key}" for key in keys if getattr(self, key)), None)

    def built_in(self, prompt: str) -> Input:
        is_chat = self.chat is None and self.tokenizer.chat_template
        return [{"role": "user", "content": prompt}] if is_chat else prompt

    def is_templated(self, prompt: Input) -> bool:
        return not isinstance(prompt, str) or bool(self._templating_key)

    def chat_request(self, prompt: Any) -> dict[str, Any]:
        return chats.request(prompt, self.system, self.template_kwargs)

    def render(self, prompt: Any) -> str:
        return str(self._apply_template(prompt, False) if self.is_templated(prompt) else prompt)

    def _apply_template(self, prompt: Any, tokenize: bool) -> Any:
        if self.chat is False:
            raise UnsupportedError("Messages need the chat template. Unset task.chat.")
        if not self.tokenizer.chat_template:
            fix = f"Unset {self._templating_key}." if isinstance(prompt, str) else ONE_MESSAGE_HINT
            raise UnsupportedError(f"This model has no chat template. {fix}")
        request = self.chat_request(prompt)
        variables = request.get("chat_template_kwargs", {})
        try:
            template = self.tokenizer.get_chat_template(tools=request.get("tools"))
            self._report_unused(request, template)
            return self.tokenizer.apply_chat_template(
                self.template_messages(request),
                chat_template=_FIXED_CLOCK + template if self.is_repeatable else template,
                tools=request.get("tools"),
                add_generation_prompt=True,
                tokenize=tokenize,
                return_dict=False,
                **variables,
            )
        except Exception as error:  # a template raises what its author likes
            roles = ", ".join(message["role"] for message in request["messages"][:12])
            raise UnsupportedError(
                f"The model's chat template refuses a chat with the roles {roles}. Change the "
                f"chats or task.system. ({one_line(error, 200)})"
            ) from error

    def template_messages(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """A request's messages, in the form that the template takes."""
        return tools.with_mapped_arguments(request["messages"])

    def _report_unused(self, request: dict[str, Any], template: str) -> None:
        """A template passes over what it does not know, in transformers and in servers alike."""
        given = list(request.get("chat_template_kwargs", ()))
        if "tools" in request:
            given.append("tools")
        if any("tool_calls" in message for message in request["messages"]):
            given.append("tool_calls")
        warnings = self.checkpoint.warnings
        for name in given:
            warning = f"The model's chat template has no use for {name!r}, so no prompt holds it."
            # A served model's clients may send ever new names.
            if name not in template and warning not in warnings and len(warnings) < _MAX_WARNINGS:
                warnings.append(warning)

    def tokenize(self, texts: list[Any], new_tokens: int | None = None) -> list[list[int]]:
        rows = [self.encode(prompt) for prompt in texts]
        if new_tokens is not None and rows:
            self._check_length(max(map(len, rows)), new_tokens)
        return rows

    def _check_length(self, length: int, new_tokens: int) -> None:
        limit = self.checkpoint.positions
        if limit and length > limit:
            raise UnsupportedError(
                f"A prompt has {length:,} tokens, and the model's limit is {limit:,}. Shorten it."
            )
        if limit and self.checkpoint.is_causal and length + new_tokens > limit:
            raise UnsupportedError(
                f"A prompt of {length:,} tokens and {new_tokens:,} new ones pass the model's limit "
                f"of {limit:,}. Shorten it, or lower new_tokens."
            )

    def encode(self, prompt: Any) -> list[int]:
        if self.is_templated(prompt):
            return list(self._apply_template(prompt, True))
        return self._encode_text(prompt, add_special_tokens=True)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text that the user has templated holds the start token already."""
        ids = list(self.tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"])
        bos = self.tokenizer.bos_token
        has_one = bos and text.startswith(bos) and not text.startswith(bos * 2)
        if add_special_tokens and has_one and ids[:2] == [self.tokenizer.bos_token_id] * 2:
            return ids[1:]
        return ids

    def tokenize_reference(self, prompt: Input, reference: str) -> list[int]:
        if not self.checkpoint.is_causal:
            return list(self.tokenizer(text_target=reference)["input_ids"])
        # Tokenized with the prompt, since a word's tokens depend on the space before it.
        text, is_plain = self.render(prompt), not self.is_templated(prompt)
        space = " " if is_plain and not (text[-1:].isspace() or reference[:1].isspace()) else ""
        start = self._encode_text(text, is_plain)
        whole = self._encode_text(text + space + reference, is_plain)
        if whole[: len(start)] == start:
            return whole[len(start) :]
        return super().tokenize_reference(prompt, space + reference)

    def review(
        self, prompts: list[Input], outputs: list[str], references: list[list[str]]
    ) -> Measurement:
        review = scoring.answer_f1(outputs, references)
        empty = review.metrics["empty_outputs"] = sum(not text.strip() for text in outputs)
        notes = [f"{empty} of {len(outputs)} outputs are empty."] if empty else []
        if self.tokenizer.chat_template and self.chat is None and self._any_is_bare(prompts):
            notes.append(
                "This is a chat model, and its prompts got no template. Set task.chat=true, or "
                "false to keep them so."
            )
        review.warnings = [" ".join(notes)] if notes else []
        return review

    def _any_is_bare(self, prompts: list[Input]) -> bool:
        """Whether neither we nor the user have applied a template to one of them."""
        marks = self.tokenizer.get_added_vocab()
        plain = (str(prompt) for prompt in prompts if not self.is_templated(prompt))
        return any(not any(mark in text for mark in marks) for text in plain)
