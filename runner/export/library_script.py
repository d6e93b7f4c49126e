"""Gives the answers of a model's own library, from the source model. It imports no runner.

python library_script.py REQUEST.json ANSWERS.json

The request holds the user's settings, and nothing that our tasks or our decoding have worked out
but a length limit. An answer is null where the library has no call for that input.

A task needs no code here if transformers has a pipeline of its name, whose answer it gives.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

Request = dict[str, Any]

# The argument of a pipeline that each key of a task stands for.
ARGUMENTS = {"labels": "candidate_labels", "hypothesis": "hypothesis_template"}
# What makes a pipeline give one whole answer for an input.
OPTIONS: dict[str, dict[str, Any]] = {
    "image-classification": {"top_k": sys.maxsize},
    "image-feature-extraction": {"pool": True},
    "token-classification": {"aggregation_strategy": "simple"},
}


def pretrained(auto: Any, source: dict[str, Any], **options: Any) -> Any:
    where = dict(source)
    return auto.from_pretrained(where.pop("name"), **where, **options)


def tokenizer_of(request: Request) -> Any:
    return pretrained(transformers.AutoTokenizer, request["tokenizer"])


def image_processor_of(request: Request) -> Any:
    """Pillow's, whether torchvision is installed or not: the two resize differently."""
    is_old = transformers.__version__.startswith("4.")
    choice = {"use_fast": False} if is_old else {"backend": "pil"}
    return pretrained(transformers.AutoImageProcessor, request["processor"], **choice)


def model_of(request: Request, *auto_classes: Any) -> Any:
    """With the first of the auto classes that knows the config, as a pipeline does."""
    config = pretrained(transformers.AutoConfig, request["model"])
    for key, value in request["config"].items():
        setattr(config, key, value)
    known = (auto for auto in auto_classes if type(config) in auto._model_mapping)
    auto = next(known, auto_classes[0])  # a model's own code is in no mapping
    return adapted(pretrained(auto, request["model"], config=config, dtype=torch.float32), request)


def adapted(model: Any, request: Request) -> Any:
    """peft puts its layers into `model`, unmerged. As AutoPeftModel does, added tokens get rows."""
    if request["adapter"]:
        import peft

        if model.main_input_name == "input_ids" and "image" not in request["takes"]:
            size = len(tokenizer_of(request))
            if size > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(size)
        peft.PeftModel.from_pretrained(model, request["adapter"])
    return model.eval()


def pipeline_of(task: str, request: Request) -> Any:
    parts = {}
    if request["tokenizer"]:
        parts["tokenizer"] = tokenizer_of(request)
    if request["max_length"]:
        parts["tokenizer"].model_max_length = request["max_length"]
    if "image" in request["takes"]:
        parts["image_processor"] = image_processor_of(request)
    if "audio" in request["takes"]:
        extractor = pretrained(transformers.AutoFeatureExtractor, request["processor"])
        parts["feature_extractor"] = extractor
    model = model_of(request, *transformers.pipelines.check_task(task)[1]["pt"])
    return transformers.pipeline(task, model, device="cpu", **parts)


def by_pipeline(request: Request) -> list[Any]:
    pipeline, keys = pipeline_of(request["task"], request), request["keys"]
    options = OPTIONS.get(request["task"], {}).copy()
    options |= {argument: keys[key] for key, argument in ARGUMENTS.items() if keys.get(key)}
    if "candidate_labels" in options:
        options["candidate_labels"] = [str(label) for label in options["candidate_labels"]]
    if "stride" in keys:
        room = request["max_length"] - pipeline.tokenizer.num_special_tokens_to_add()
        options["stride"] = min(keys["stride"], room // 2)
    inputs = request["inputs"]
    if pipeline.feature_extractor:  # it would need ffmpeg to read a file
        inputs = [samples_of(path, pipeline.feature_extractor.sampling_rate) for path in inputs]
    all_scores = "candidate_labels" in options or has_many_answers(pipeline.model.config)
    return [as_answer(pipeline(given, **options), all_scores) for given in inputs]


def has_many_answers(config: Any) -> bool:
    return config.problem_type in ("multi_label_classification", "regression")


def as_answer(output: Any, all_scores: bool) -> Any:
    """A pipeline's output, in the form that docs/tasks.md gives for an answer."""
    if isinstance(output, dict) and "labels" in output:
        ranked = zip(output["labels"], output["scores"], strict=True)
        output = [{"label": label, "score": score} for label, score in ranked]
    if isinstance(output, dict):
        return output.get("text", output)
    if output and isinstance(output[0], list):  # a batch of one vector
        return np.ravel(output)
    if not (output and "label" in output[0]):
        return output
    answer = {"label": str(output[0]["label"]), "score": output[0]["score"]}
    if all_scores:
        answer["scores"] = {str(item["label"]): item["score"] for item in output}
    return answer


def labels(request: Request) -> list[Any]:
    """This pipeline takes a pair as a dict, and cuts no text unless it is told to."""
    classify, answers = pipeline_of("text-classification", request), []
    for given in request["inputs"]:
        length = request["max_length"]
        if not isinstance(given, str):
            given, length = {"text": given[0], "text_pair": given[1]}, request["pair_max_length"]
        options = {"truncation": True, "max_length": length}
        ranked = classify([given], top_k=None, **options)[0]
        answer = as_answer(ranked, has_many_answers(classify.model.config))
        if request["task"] == "text-ranking":
            answer["logit"] = classify([given], function_to_apply="none", **options)[0]["score"]
        answers.append(answer)
    return answers


def spans(request: Request) -> list[Any]:
    """transformers has no pipeline for this. Its manual takes the likeliest span of one pass."""
    tokenizer = tokenizer_of(request)
    model = model_of(request, transformers.AutoModelForQuestionAnswering)
    answers: list[Any] = []
    for question, context in request["inputs"]:
        encoded = tokenizer(question, context, return_tensors="pt")
        parts = encoded.sequence_ids()
        if len(parts) > request["max_length"] or parts.count(0) > request["max_length"] // 2:
            answers.append(None)
            continue
        tokens = [index for index, part in enumerate(parts) if part == 1]
        output = model(**encoded)
        starts = output.start_logits[0, [0, *tokens]].double().softmax(0)[1:]
        ends = output.end_logits[0, [0, *tokens]].double().softmax(0)[1:]
        table = starts.outer(ends).triu().tril(request["keys"]["max_answer_tokens"] - 1)
        first, last = divmod(int(table.argmax()), len(tokens))
        start = encoded.token_to_chars(tokens[first]).start
        end = encoded.token_to_chars(tokens[last]).end
        answers.append({"answer": context[start:end].lstrip(), "end": end, "score": table.max()})
    return answers


def embedder(request: Request) -> Any:
    from sentence_transformers import SentenceTransformer

    where, keys = dict(request["model"]), request["keys"]
    name, subfolder = where.pop("name"), where.pop("subfolder")
    inside = {"subfolder": subfolder} if subfolder else {}
    model: Any = SentenceTransformer(
        name,
        device="cpu",
        model_kwargs={"dtype": torch.float32, **inside},
        config_kwargs=request["config"] | inside,
        # A plain language model's states are those of the text alone.
        processor_kwargs={} if request["has_modules"] else {"chat_template": None},
        **where,
    )
    if request["tokenizer"] != request["model"]:
        length, model[0].processor = model.max_seq_length, tokenizer_of(request)
        model.max_seq_length = length
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    adapted(model[0].auto_model, request)
    if request["max_length"]:
        model.max_seq_length = request["max_length"]
        model[0].query_length = model[0].document_length = None
    if request["pooling"]:
        pooling = type(model[1])
        size = model[0].auto_model.config.hidden_size
        model[1] = pooling(size, request["pooling"], include_prompt=model[1].include_prompt)
    while keys.get("normalize") is False and type(model[-1]).__name__ == "Normalize":
        del model[-1]
    return model


def vectors(request: Request) -> list[Any]:
    model, keys = embedder(request), request["keys"]
    options = {"prompt": keys.get("prefix"), "normalize_embeddings": bool(keys.get("normalize"))}
    return list(model.encode(request["inputs"], batch_size=1, **options))


def search_vectors(request: Request) -> list[Any]:
    model, keys = embedder(request), request["keys"]
    # encode_document takes the empty prompt that every model has under this name for a saved one.
    saved = (model.prompts.get(name) for name in ("document", "passage", "corpus"))
    model.prompts["document"] = next(filter(None, saved), "")
    encode = {"query": model.encode_query, "passage": model.encode_document}
    return [
        encode[given["role"]](
            given["text"],
            prompt=keys.get(f"{given['role']}_prefix"),
            normalize_embeddings=bool(keys.get("normalize")),
        )
        for given in request["inputs"]
    ]


def generator(request: Request, auto: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the model, and the arguments of its `generate`."""
    model = model_of(request, auto)
    for key, value in request["generation_config"].items():
        setattr(model.generation_config, key, value)
    beams = {"num_beams": request["num_beams"]} if request["num_beams"] else {}
    return model, {"do_sample": False, **beams}


def texts(request: Request) -> list[Any]:
    is_causal = not pretrained(transformers.AutoConfig, request["model"]).is_encoder_decoder
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    tokenizer = processor = tokenizer_of(request)
    if "image_chat" in request["takes"]:
        auto = transformers.AutoModelForImageTextToText
        parts = {"tokenizer": tokenizer, "image_processor": image_processor_of(request)}
        processor = pretrained(transformers.AutoProcessor, request["processor"], **parts)
    model, options = generator(request, auto)
    saved, answers = model.generation_config.to_diff_dict(), []
    if request["new_tokens"] or not (saved.get("max_new_tokens") or saved.get("max_length")):
        options["max_new_tokens"] = request["new_tokens"] or request["default_new_tokens"]
    if saved.get("stop_strings"):
        options["tokenizer"] = tokenizer
    for prompt in request["inputs"]:
        inputs = encoded_prompt(prompt, processor, request)
        output = model.generate(**inputs, **options)
        start = inputs["input_ids"].shape[1] if is_causal else 1
        row = getattr(output, "sequences", output)[0, start:]
        answers.append(tokenizer.decode(row, skip_special_tokens=True))
    return answers


def encoded_prompt(prompt: Any, processor: Any, request: Request) -> Any:
    keys, needs_parts = request["keys"], "image_chat" in request["takes"]
    variables = keys.get("template_kwargs") or {}
    if isinstance(prompt, str):
        if not (keys.get("chat") or keys.get("system") or variables or needs_parts):
            return processor(prompt, return_tensors="pt", return_token_type_ids=False)
        prompt = [{"role": "user", "content": prompt}]
    chat = prompt if isinstance(prompt, dict) else {"messages": prompt}
    messages = [dict(message) for message in chat["messages"]]
    if keys.get("system"):
        messages.insert(0, {"role": "system", "content": keys["system"]})
    for message in messages:
        if needs_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    encoded = processor.apply_chat_template(
        messages,
        tools=chat.get("tools"),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        **variables,
    )
    if not needs_parts:
        encoded.pop("token_type_ids", None)
    return encoded


def transcripts(request: Request) -> list[Any]:
    extract = pretrained(transformers.AutoFeatureExtractor, request["processor"])
    model, options = generator(request, transformers.AutoModelForSpeechSeq2Seq)
    if request["keys"].get("language") and model.generation_config.is_multilingual:
        options["language"] = request["keys"]["language"]
    tokenizer, rate, answers = tokenizer_of(request), extract.sampling_rate, []
    for path in request["inputs"]:
        features = extract(samples_of(path, rate), sampling_rate=rate, return_tensors="pt")
        row = model.generate(**features, **options)[0]
        answers.append(tokenizer.decode(row, skip_special_tokens=True))
    return answers


def samples_of(path: str, rate: int) -> Any:
    import soundfile
    import soxr

    samples, saved_rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, saved_rate, rate)


CALLS: dict[str, Callable[[Request], list[Any]]] = {
    "text-classification": labels,
    "text-ranking": labels,
    "question-answering": spans,
    "feature-extraction": vectors,
    "retrieval": search_vectors,
}


def main(request_path: Path, answers_path: Path) -> None:
    request = json.loads(request_path.read_bytes())
    call = CALLS.get(request["task"], by_pipeline)
    if request["generates"]:
        call = transcripts if "audio" in request["takes"] else texts
    with torch.no_grad():
        answers = call(request)
    answers_path.write_text(json.dumps(answers, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
