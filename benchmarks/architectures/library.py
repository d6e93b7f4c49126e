"""Builds and saves a row's tiny model, and records transformers' own answer to each input alone."""

import json
import math
import random
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from benchmarks.architectures import configs
from benchmarks.architectures.compare import ANSWERS, NEW_TOKENS, is_close
from benchmarks.architectures.state import GENERATORS, Cell, Row
from runner.errors import one_line

# In tokens: within any window, past the windows (twice), and near the limit on positions.
_LENGTHS = (4, 21, 21, configs.POSITIONS - NEW_TOKENS - 2)
_MAX_PARAMETERS = 60_000_000
_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classifier": "AutoModelForSequenceClassification",
    "embedder": "AutoModel",
    "image": "AutoModelForImageClassification",
}


def run(folder: Path, row: Row) -> Cell:
    try:
        answers = _answers(folder, row)
    except Exception as error:
        traceback.print_exc()
        return Cell("not built", f"{type(error).__name__}: {one_line(error, 200)}")
    (folder / ANSWERS).write_text(json.dumps(answers))
    return Cell("same")


def _answers(folder: Path, row: Row) -> list[dict[str, Any]]:
    auto = getattr(transformers, _AUTO_CLASSES[row.kind])
    made = _random_model(auto, row)
    made.save_pretrained(folder / "model")
    if type(made.config) not in auto._model_mapping:  # the class has kept only the text's config
        whole = configs.tiny(row.model_type, row.kind)
        whole.architectures = made.config.architectures
        whole.save_pretrained(folder / "model")
    model = auto.from_pretrained(folder / "model", dtype=torch.float32)
    with torch.no_grad():
        if row.kind == "image":
            answers = _image_answers(folder, model)
        else:
            answers = _text_answers(folder, model, row)
    if not all(np.isfinite(answer["values"]).any() for answer in answers):
        raise ValueError("Its outputs are not finite.")
    if is_close(np.array(answers[1]["values"][:1]), np.array(answers[2]["values"][:1])):
        raise ValueError("It gives two inputs the same answer, so a comparison would show nothing.")
    return answers


def _random_model(auto: Any, row: Row) -> Any:
    config = configs.tiny(row.model_type, row.kind)
    if row.kind in ("classifier", "image"):
        config.id2label = {index: f"label {index}" for index in range(8)}
        config.num_labels, config.problem_type = 8, "regression"  # whose answers are raw logits
    elif row.kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    classes = auto._model_mapping[type(config)]
    config.architectures = [(classes[0] if isinstance(classes, tuple) else classes).__name__]
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > _MAX_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    # Large weights make the answers differ. Biases of zero and norms of one would hide their loss.
    for weight in model.parameters():
        if weight.requires_grad and weight.ndim > 1:
            inputs = weight.shape[-1] if weight.ndim < 4 else weight[0].numel()
            weight.data.normal_(std=min(0.3, math.sqrt(1.5 / max(inputs, 1))))
        elif weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    if row.kind == "image":
        _fit_batch_norms(model.eval())
    return model


def _fit_batch_norms(model: Any) -> None:
    """Without real statistics, a deep network loses its input."""
    kinds = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d)
    norms = [module for module in model.modules() if isinstance(module, kinds)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        with torch.no_grad():
            coarse = torch.rand(8, 3, 4, 4) * 2 - 1
            model(torch.nn.functional.interpolate(coarse, _image_size(model), mode="bilinear"))


def _image_size(model: Any) -> tuple[int, int]:
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", 64)
    return (size, size) if isinstance(size, int) else tuple(size)


def _tokenizer(config: Any, is_causal: bool) -> Any:
    """Each word is one token, so that a text shows its ids."""
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    words = [*special.values(), *(f"w{i}" for i in range(len(special), configs.VOCABULARY))]
    if getattr(config, "pad_token_id", None) == 1:  # fairseq's order
        words[:3] = ["<s>", "<pad>", "</s>"]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A" if is_causal else "<s> $A </s>",
        special_tokens=[(word, words.index(word)) for word in ("<s>", "</s>")],
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def _text_answers(folder: Path, model: Any, row: Row) -> list[dict[str, Any]]:
    tokenizer = _tokenizer(model.config, row.kind == "causal")
    generator, answers = random.Random(0), []
    tokenizer.save_pretrained(folder / "tokenizer")
    for length in _LENGTHS:
        count = length - tokenizer.num_special_tokens_to_add()
        words = generator.choices(range(configs.FIRST_WORD, configs.VOCABULARY), k=count)
        text = " ".join(f"w{word}" for word in words)
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
        answer = {"input": text, "ids": inputs["input_ids"][0].tolist()}
        if row.kind in GENERATORS:
            answer |= _generated(model, tokenizer, inputs)
        elif row.kind == "classifier":
            answer["values"] = model(**inputs).logits.tolist()
        else:
            answer["values"] = model(**inputs)[0].mean(1).tolist()
        answers.append(answer)
    return answers


def _generated(model: Any, tokenizer: Any, inputs: Any) -> dict[str, Any]:
    """The text of the default call, and the tokens and the logits of a greedy one."""
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    greedy = model.generate(**inputs, max_new_tokens=NEW_TOKENS, num_beams=1, **wanted)
    sequence = greedy.sequences[0]
    start = len(sequence) - len(greedy.logits)
    found = {"values": torch.cat(greedy.logits).tolist(), "tokens": sequence[start:].tolist()}
    if (model.generation_config.num_beams or 1) > 1:
        sequence = model.generate(**inputs, max_new_tokens=NEW_TOKENS)[0]
    return found | {"text": tokenizer.decode(sequence[start:], skip_special_tokens=True)}


def _image_answers(folder: Path, model: Any) -> list[dict[str, Any]]:
    height, width = _image_size(model)
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": height, "width": width},
    }
    (folder / "model/preprocessor_config.json").write_text(json.dumps(settings))
    processor = transformers.AutoImageProcessor.from_pretrained(folder / "model", backend="pil")
    generator, answers = np.random.default_rng(0), []
    for index, side in enumerate((2, 3, 5, 40)):
        image = Image.fromarray(generator.integers(0, 256, (side + 2, side, 3), np.uint8))
        image.save(path := folder / f"{index}.png")
        logits = model(**processor(image, return_tensors="pt")).logits
        answers.append({"input": str(path), "values": logits.tolist()})
    return answers
