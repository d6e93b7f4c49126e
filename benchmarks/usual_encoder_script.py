"""The usual script: texts in file order, tokenized beforehand. Prints texts a second by batch size.

Arguments: pytorch or optimum, how many of the built-in comments, and the batch sizes.
"""

import csv
import json
import sys
import time
from pathlib import Path

import torch
import transformers

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
library, count, *sizes = sys.argv[1:]

with Path("runner/inputs/comments.csv").open(newline="", encoding="utf-8") as file:
    texts = [row["text"] for row in csv.DictReader(file)][: int(count)]
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
if library == "optimum":
    from optimum.onnxruntime import ORTModelForSequenceClassification

    model = ORTModelForSequenceClassification.from_pretrained(NAME, export=True)
else:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)

rates = {}
options = {"padding": True, "truncation": True, "return_token_type_ids": False}
with torch.inference_mode():
    for size in map(int, sizes):
        groups = (texts[start : start + size] for start in range(0, len(texts), size))
        batches = [tokenizer(group, return_tensors="pt", **options) for group in groups]
        model(**batches[0])
        began = time.perf_counter()
        for batch in batches:
            model(**batch)
        rates[size] = len(texts) / (time.perf_counter() - began)
print(json.dumps(rates))
