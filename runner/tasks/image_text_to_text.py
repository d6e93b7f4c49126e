"""task=image-text-to-text: a chat with images in, and the new text out."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.errors import UnsupportedError, one_line
from runner.inputs import batches, media
from runner.inputs.records import Input, Record, image_parts
from runner.job import Data, Job
from runner.models import tables
from runner.models.files import Files
from runner.models.protocols import Prompt, ServerModel
from runner.tasks.generative import Batch, Question, TokenBatch
from runner.tasks.task import Match
from runner.tasks.text_generation import TextGeneration

if TYPE_CHECKING:
    from runner.backends.loaded import LoadedModel
    from runner.models.checkpoint import Checkpoint

_OWN_MODELS = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
_TEXT_MODELS = ("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES")
_MARKS = ("image_token", "boi_token")  # of a processor. Gemma 3's template writes the second


@dataclass
class ImageTextToText(TextGeneration):
    """Follows the processor's `apply_chat_template`. A plain text is a user's message."""

    takes = ("image_chat", "chat", "text")
    empty_answers_hint = ""

    @classmethod
    def match(cls, files: Files) -> Match:
        config = files.saved_config
        has_own_class = "AutoModelForImageTextToText" in config.get("auto_map", {})
        is_listed = tables.holds(_OWN_MODELS, config.get("model_type"))
        return Match.ON_REQUEST if files.generates and (is_listed or has_own_class) else Match.NO

    def suits(self, job: Job, files: Files) -> Match:
        """A model that text-generation can load, such as Gemma 3, stays with that on texts."""
        config, match = files.saved_config, self.match(files)
        if match is Match.NO or files.has_modules:
            return match
        runs_on_texts = "AutoModelForCausalLM" in config.get("auto_map", {}) or any(
            tables.holds(table, config.get("model_type")) for table in _TEXT_MODELS
        )
        return Match.IMPLIED if job.has_images or not runs_on_texts else match

    def head_for(self, checkpoint: Checkpoint) -> str:
        return "ImageTextToText"

    def load(self, checkpoint: Checkpoint, workload: Any) -> None:
        if checkpoint.config.is_encoder_decoder:
            raise UnsupportedError(
                f"{self.name} takes decoders, and a {checkpoint.config.model_type} model is an "
                "encoder-decoder. Choose another model."
            )
        self.processor = checkpoint.chat_processor
        if not self.processor.chat_template:
            raise UnsupportedError(
                "This model's processor has no chat template. Use its instruction-tuned version."
            )
        if self.chat is False:
            raise UnsupportedError(f"{self.name} always applies the template. Unset task.chat.")
        # The tokenizer renders it as the processor would. Its own may know nothing of images.
        checkpoint.tokenizer.chat_template = self.processor.chat_template
        super().load(checkpoint, workload)

    def packages(self) -> list[str]:
        """A processor that also takes videos does not open without torchvision."""
        return ["torchvision"] if hasattr(self.processor, "video_processor") else []

    def is_templated(self, prompt: Input) -> bool:
        return True

    def template_messages(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """A processor's template may go through each content as a list of parts."""
        messages = [dict(message) for message in super().template_messages(request)]
        for message in messages:
            if isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        return messages

    def encode(self, prompt: Any) -> list[int]:
        """With all the tokens that its images take."""
        return list(self.arrays([prompt])["input_ids"][0].tolist())

    def arrays(self, prompts: list[Any]) -> dict[str, Any]:
        """The model's inputs for a batch, padded on the left."""
        texts = list(map(self.render, prompts))
        images = [image_parts(self.chat_request(prompt)) for prompt in prompts]
        for text, own_images in zip(texts, images, strict=True):
            self._check_marks(text, len(own_images))
        opened = [list(map(media.open_part, own_images)) for own_images in images]
        start = self.tokenizer.bos_token
        try:
            encoded = self.processor(
                text=texts,
                images=opened if any(opened) else None,
                add_special_tokens=not (start and texts[0].startswith(start)),
                padding=len(texts) > 1,
                padding_side="left",
                return_tensors="pt",
            )
        except (LookupError, TypeError, ValueError) as error:
            raise UnsupportedError(
                f"The model's processor refuses a prompt or its images. ({one_line(error, 200)})"
            ) from error
        return {name: tensor.numpy() for name, tensor in encoded.items()}

    def _check_marks(self, text: str, images: int) -> None:
        """The template writes one mark for each image, which the processor then replaces."""
        tokens = (getattr(self.processor, name, None) for name in _MARKS)
        marks = [str(token) for token in tokens if token]
        if marks and (found := max(map(text.count, marks))) != images:
            fix = "Take it out of the text" if found > images else "Put them in a user's message"
            raise UnsupportedError(
                f"A prompt has {images} images, and the model's mark for one, {marks[0]}, "
                f"{found} times. {fix}."
            )

    def batch(self, model: LoadedModel, prompts: list[Prompt]) -> Batch:
        if isinstance(model, ServerModel):  # which processes the images itself
            return super().batch(model, prompts)
        started = time.perf_counter()
        arrays = self.arrays([prompt.source for prompt in prompts])
        preprocess_s = time.perf_counter() - started
        batch = TokenBatch(model, prompts, model.place(arrays))
        batch.preparing_s["preprocess_s"] = preprocess_s
        return batch

    def synthetic(self, count: int, length: int, seed: int) -> list[Question]:
        """Each has a built-in image, and as many words as fill the length."""
        from runner.inputs.reader import Reader  # an export holds no built-in inputs

        (record,) = Reader(Data(limit=1), takes=self.takes)
        (image,) = image_parts(self.chat_request(record.input))
        words, _ = batches.one_token_words(self.tokenizer, self.checkpoint.vocabulary)
        generator = random.Random(seed)

        def question(word_count: int) -> Question:
            text = "Hi" + "".join(generator.choices(words, k=word_count))
            chat = [{"role": "user", "content": [image, {"type": "text", "text": text}]}]
            return Question(Record((f"[image] {text}",)), Prompt(self.encode(chat), chat))

        shortest = len(question(0).prompt)
        questions = [question(max(0, length - shortest)) for _ in range(count)]
        if any(len(prompt) != length for _, prompt in questions):
            raise UnsupportedError(
                f"Found no prompt of exactly {length:,} tokens; one with an image takes "
                f"{shortest:,} or more. Raise workload.input_tokens, or unset it."
            )
        return questions
