"""Gives the answers of a model's own library, from the source model. It imports no runner.

python library_script.py REQUEST.json ANSWERS.json

The request holds the user's settings, and nothing that our tasks or our decoding have worked out
but a length limit. An answer is null where the library has no call for that input.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

Request = dict[str, Any]


def pretrained(auto: Any, source: dict[str, Any], **options: Any) -> Any:
    where = dict(source)
    return auto.from_pretrained(where.pop("name"), **where, **options)


def tokenizer_of(request: Request) -> Any:
    return pretrained(transformers.AutoTokenizer, request["tokenizer"])


def model_of(head: str, request: Request) -> Any:
    config = pretrained(transformers.AutoConfig, request["model"])
    for key, value in request["config"].items():
        setattr(config, key, value)
    auto = getattr(transformers, f"AutoModelFor{head}")
    return adapted(pretrained(auto, request["model"], config=config, dtype=torch.float32), request)


def adapted(model: Any, request: Request) -> Any:
    """peft puts its layers into `model`, unmerged. As AutoPeftModel does, added tokens get rows."""
    if request["adapter"]:
        import peft

        if model.main_input_name == "input_ids":
            size = len(tokenizer_of(request))
            if size > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(size)
        peft.PeftModel.from_pretrained(model, request["adapter"])
    return model.eval()


def pipeline_of(task: str, head: str, request: Request) -> Any:
    tokenizer = tokenizer_of(request)
    tokenizer.model_max_length = request["max_length"]
    return transformers.pipeline(task, model_of(head, request), tokenizer=tokenizer, device="cpu")


def labels(request: Request) -> list[Any]:
    classify = pipeline_of("text-classification", "SequenceClassification", request)
    answers = []
    for given in request["inputs"]:
        length = request["max_length"]
        if not isinstance(given, str):
            given, length = {"text": given[0], "text_pair": given[1]}, request["pair_max_length"]
        options = {"truncation": True, "max_length": length}
        answer = top_label(classify([given], top_k=None, **options)[0], classify.model.config)
        if request["task"] == "text-ranking":
            answer["logit"] = classify([given], function_to_apply="none", **options)[0]["score"]
        answers.append(answer)
    return answers


def top_label(ranked: list[dict[str, Any]], config: Any) -> dict[str, Any]:
    answer = {"label": str(ranked[0]["label"]), "score": ranked[0]["score"]}
    if config.problem_type in ("multi_label_classification", "regression"):
        answer["scores"] = {str(item["label"]): item["score"] for item in ranked}
    return answer


def topics(request: Request) -> list[Any]:
    classify = pipeline_of("zero-shot-classification", "SequenceClassification", request)
    options: dict[str, Any] = {"candidate_labels": list(map(str, request["keys"]["labels"]))}
    if request["keys"].get("hypothesis"):
        options["hypothesis_template"] = request["keys"]["hypothesis"]
    answers = []
    for text in request["inputs"]:
        row = classify(text, **options)
        scores = dict(zip(row["labels"], row["scores"], strict=True))
        answers.append({"label": row["labels"][0], "score": row["scores"][0], "scores": scores})
    return answers


def entities(request: Request) -> list[Any]:
    tag = pipeline_of("token-classification", "TokenClassification", request)
    room = request["max_length"] - tag.tokenizer.num_special_tokens_to_add()
    stride = min(request["keys"]["stride"], room // 2)
    return [tag(text, aggregation_strategy="simple", stride=stride) for text in request["inputs"]]


def spans(request: Request) -> list[Any]:
    """transformers has no pipeline for this. Its manual takes the likeliest span of one pass."""
    tokenizer, model = tokenizer_of(request), model_of("QuestionAnswering", request)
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


def vectors(request: Request) -> list[Any]:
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
    if request["pooling"]:
        pooling = type(model[1])
        size = model[0].auto_model.config.hidden_size
        model[1] = pooling(size, request["pooling"], include_prompt=model[1].include_prompt)
    while keys.get("normalize") is False and type(model[-1]).__name__ == "Normalize":
        del model[-1]
    options = {"prompt": keys.get("prefix"), "normalize_embeddings": bool(keys.get("normalize"))}
    return list(model.encode(request["inputs"], batch_size=1, **options))


def image_labels(request: Request) -> list[Any]:
    # Pillow's processor, whether torchvision is installed or not: the two resize differently.
    is_old = transformers.__version__.startswith("4.")
    choice = {"use_fast": False} if is_old else {"backend": "pil"}
    processor = pretrained(transformers.AutoImageProcessor, request["processor"], **choice)
    model = model_of("ImageClassification", request)
    classify = transformers.pipeline(
        "image-classification", model, image_processor=processor, device="cpu"
    )
    count = model.config.num_labels
    return [top_label(classify(path, top_k=count), model.config) for path in request["inputs"]]


def generator(head: str, request: Request) -> Any:
    model = model_of(head, request)
    for key, value in request["generation_config"].items():
        setattr(model.generation_config, key, value)
    return model


def texts(request: Request) -> list[Any]:
    is_causal = not pretrained(transformers.AutoConfig, request["model"]).is_encoder_decoder
    model = generator("CausalLM" if is_causal else "Seq2SeqLM", request)
    tokenizer, saved, answers = tokenizer_of(request), model.generation_config, []
    options = {"do_sample": False, **request["generate"]}
    if not any(map(saved.to_diff_dict().get, ("max_new_tokens", "max_length"))):
        options.setdefault("max_new_tokens", request["default_new_tokens"])
    if saved.stop_strings:
        options["tokenizer"] = tokenizer
    for prompt in request["inputs"]:
        ids = torch.tensor([prompt_ids(prompt, tokenizer, request["keys"])])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        row = getattr(output, "sequences", output)[0, ids.shape[1] if is_causal else 1 :]
        answers.append(tokenizer.decode(row, skip_special_tokens=True))
    return answers


def prompt_ids(prompt: Any, tokenizer: Any, keys: dict[str, Any]) -> list[int]:
    variables = keys.get("template_kwargs") or {}
    if isinstance(prompt, str):
        if not (keys.get("chat") or keys.get("system") or variables):
            return list(tokenizer(prompt)["input_ids"])
        prompt = [{"role": "user", "content": prompt}]
    chat = prompt if isinstance(prompt, dict) else {"messages": prompt}
    system = [{"role": "system", "content": keys["system"]}] if keys.get("system") else []
    encoded = tokenizer.apply_chat_template(
        system + chat["messages"],
        tools=chat.get("tools"),
        add_generation_prompt=True,
        return_dict=True,
        **variables,
    )
    return list(encoded["input_ids"])


def transcripts(request: Request) -> list[Any]:
    import soundfile
    import soxr

    extract = pretrained(transformers.AutoFeatureExtractor, request["processor"])
    model, tokenizer, answers = generator("SpeechSeq2Seq", request), tokenizer_of(request), []
    options = {"do_sample": False, **request["generate"]}
    if request["keys"].get("language") and model.generation_config.is_multilingual:
        options["language"] = request["keys"]["language"]
    for samples, rate in map(soundfile.read, request["inputs"]):
        samples = soxr.resample(samples, rate, extract.sampling_rate)
        features = extract(samples, sampling_rate=extract.sampling_rate, return_tensors="pt")
        row = model.generate(**features, **options)[0]
        answers.append(tokenizer.decode(row, skip_special_tokens=True))
    return answers


CALLS: dict[str, Callable[[Request], list[Any]]] = {
    "text-classification": labels,
    "text-ranking": labels,
    "zero-shot-classification": topics,
    "token-classification": entities,
    "question-answering": spans,
    "feature-extraction": vectors,
    "image-classification": image_labels,
    "text-generation": texts,
    "automatic-speech-recognition": transcripts,
}


def main(request_path: Path, answers_path: Path) -> None:
    request = json.loads(request_path.read_bytes())
    with torch.no_grad():
        answers = CALLS[request["task"]](request)
    answers_path.write_text(json.dumps(answers, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
