"""The usual script: texts in file order, tokenized beforehand.

Arguments: pytorch, optimum or openvino, a folder for the converted model, how many of the built-in
comments, and the batch sizes. Prints texts a second by batch size, and the labels.
"""

import csv
import json
import sys
import time
from pathlib import Path

import torch
import transformers

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
library, folder, count, *sizes = sys.argv[1:]

with Path("runner/inputs/comments.csv").open(newline="", encoding="utf-8") as file:
    texts = [row["text"] for row in csv.DictReader(file)][: int(count)]
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
options = {"padding": True, "truncation": True, "return_token_type_ids": False}


def static_int8(path):
    """NNCF's recipe for transformers, calibrated as ours is. OpenVINO keeps its own defaults."""
    sys.modules["openvino_telemetry"] = None
    import nncf
    import openvino

    if not path.exists():
        source = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
        example = dict(tokenizer(texts[:2], return_tensors="pt", **options))
        prompts = Path("runner/inputs/prompts.txt").read_text(encoding="utf-8").splitlines()
        samples = [dict(tokenizer([text], return_tensors="np", **options)) for text in prompts]
        converted = openvino.convert_model(source, example_input=example)
        kind = nncf.ModelType.TRANSFORMER
        openvino.save_model(nncf.quantize(converted, nncf.Dataset(samples), model_type=kind), path)
    compiled = openvino.Core().compile_model(path, "CPU")
    return lambda **batch: compiled({name: x.numpy() for name, x in batch.items()})


if library == "openvino":
    model = static_int8(Path(folder, "model.xml"))
elif library == "optimum":
    from optimum.onnxruntime import ORTModelForSequenceClassification

    model = ORTModelForSequenceClassification.from_pretrained(NAME, export=True)
else:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)

rates = {}
with torch.inference_mode():
    for size in map(int, sizes):
        groups = (texts[start : start + size] for start in range(0, len(texts), size))
        batches = [tokenizer(group, return_tensors="pt", **options) for group in groups]
        # OpenVINO makes kernels for each new shape.
        shapes = {batch["input_ids"].shape: batch for batch in batches}
        for batch in shapes.values() if library == "openvino" else batches[:1]:
            model(**batch)
        began = time.perf_counter()
        logits = [model(**batch)[0] for batch in batches]
        rates[size] = len(texts) / (time.perf_counter() - began)
print(json.dumps([rates, [int(row.argmax()) for batch in logits for row in batch]]))
