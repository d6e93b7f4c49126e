"""task=text-generation: a prompt or a chat in, the new text out. Encoder-decoders too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.errors import UnsupportedError, one_line
from runner.inputs import chats
from runner.inputs.records import ONE_MESSAGE_HINT, Input
from runner.inputs.tokens import MAX_CHARS_PER_TOKEN
from runner.result import Measurement
from runner.schema import Text
from runner.tasks import generated, scoring
from runner.tasks.base import Comparison, GenerativeTask, Match

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint
    from runner.models.files import Files

_USUAL_MAX_LENGTH = 2048


@dataclass
class TextGeneration(GenerativeTask):
    chat: bool | None = None
    system: Text | None = None

    takes = ("text", "chat")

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
        if self.system and self.chat is False:
            raise UnsupportedError("task.system needs the chat template. Unset it, or task.chat.")
        if self.chat or self.system:
            self.render("")  # so that what cannot work is refused before the weights load
            if getattr(workload, "input_tokens", None):
                raise UnsupportedError(
                    "Synthetic prompts take no chat template. Unset workload.input_tokens, or "
                    "task.chat and task.system."
                )

    def built_in(self, prompt: str) -> Input:
        is_chat = self.chat is None and self.tokenizer.chat_template
        return [{"role": "user", "content": prompt}] if is_chat else prompt

    def is_templated(self, prompt: Input) -> bool:
        return not isinstance(prompt, str) or bool(self.chat or self.system)

    def render(self, prompt: Any) -> str:
        if not self.is_templated(prompt):
            return str(prompt)
        if self.chat is False:
            raise UnsupportedError("Messages need the chat template. Unset task.chat.")
        if not self.tokenizer.chat_template:
            fix = (
                "Unset task.chat and task.system." if isinstance(prompt, str) else ONE_MESSAGE_HINT
            )
            raise UnsupportedError(f"This model has no chat template. {fix}")
        messages = chats.with_system(prompt, self.system)
        try:
            options = {"tokenize": False, "add_generation_prompt": True}
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template raises what its author likes
            roles = ", ".join(message["role"] for message in messages[:12])
            raise UnsupportedError(
                f"The model's chat template refuses a chat with the roles {roles}. Change the "
                f"chats or task.system. ({one_line(error, 200)})"
            ) from error

    def tokenize(self, texts: list[Any], new_tokens: int | None = None) -> list[list[int]]:
        """An overlong prompt keeps its end where the model continues it, and else its start."""
        if new_tokens is None:
            return [self._encode(prompt, self.render(prompt)) for prompt in texts]
        is_causal = self.checkpoint.is_causal
        limit = self.checkpoint.positions or self.stated_max_length or _USUAL_MAX_LENGTH
        limit = max(1, limit - new_tokens) if is_causal else limit
        characters = limit * MAX_CHARS_PER_TOKEN
        kept = slice(-characters, None) if is_causal else slice(characters)
        self.tokenizer.truncation_side = "left" if is_causal else "right"
        options = {"truncation": True, "max_length": limit}
        return [self._encode(prompt, self.render(prompt)[kept], **options) for prompt in texts]

    def _encode(self, prompt: Input, text: str, **options: Any) -> list[int]:
        """A template writes the special tokens itself, also where the user has applied it."""
        is_plain = not self.is_templated(prompt)
        ids = list(self.tokenizer(text, add_special_tokens=is_plain, **options)["input_ids"])
        bos = self.tokenizer.bos_token
        is_doubled = is_plain and bos and text.startswith(bos) and not text.startswith(bos * 2)
        return ids[1:] if is_doubled and ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids

    def tokenize_reference(self, prompt: Input, reference: str) -> list[int]:
        if not self.checkpoint.is_causal:
            return list(self.tokenizer(text_target=reference)["input_ids"])
        # Tokenized with the prompt, since a word's tokens depend on the space before it.
        text = self.render(prompt)
        space = "" if self.is_templated(prompt) or text[-1:].isspace() else " "
        start, whole = self._encode(prompt, text), self._encode(prompt, text + space + reference)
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

    def detokenize(self, rows: list[list[int]]) -> list[str]:
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    def compare(self, pairs: list[dict[str, Any]]) -> Comparison:
        return generated.compare(pairs, "prompts", " For a chat model, set task.chat=true.")
