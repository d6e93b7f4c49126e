"""Are a LoRA's losses those of a plain PEFT loop? python -m benchmarks.lora

It times nothing.
"""

import csv
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.common import heading, result_of
from runner.schemes.bnb import import_bitsandbytes
from runner.workloads.training.feed import pack

STEPS, BATCH, LENGTH, RANK, RATE = 4, 2, 32, 8, 1e-3
DATA = Path(__file__).parent.parent / "runner/inputs/comments.csv"
SMOL = ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM", "CAUSAL_LM")
T5 = ("google/flan-t5-small", "Seq2SeqLM", "SEQ_2_SEQ_LM")
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BERT = (SST2, "SequenceClassification", "SEQ_CLS")


def batches(name, head):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = list(csv.DictReader(DATA.read_text().splitlines()))
    texts = [row["text"] for row in rows]
    if head == "SequenceClassification":
        sizes = {"max_length": LENGTH, "padding": "max_length", "truncation": True}
        arrays = dict(tokenizer(texts, return_token_type_ids=False, **sizes))
        arrays["labels"] = [int(row["label"] == "positive") for row in rows]
    else:
        packed = pack(tokenizer, texts, STEPS * BATCH, LENGTH * (1 if head == "CausalLM" else 2))
        arrays = {"input_ids": [row[:LENGTH] for row in packed]}
        arrays["labels"] = [row[-LENGTH:] for row in packed]
    for start in range(0, STEPS * BATCH, BATCH):
        yield {key: torch.tensor(rows[start : start + BATCH]) for key, rows in arrays.items()}


def plain_losses(name, head, task_type, precision):
    options = {"dtype": torch.float32}
    if precision == "nf4":
        floats = ["lm_head", "classifier", "wo"]
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=floats
        )
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, **options)
    torch.manual_seed(42)
    targets = "all-linear" if name == SST2 else None
    config = peft.LoraConfig(r=RANK, target_modules=targets, task_type=task_type)
    model = peft.get_peft_model(model, config).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=RATE), []
    for batch in batches(name, head):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    heading()
    import_bitsandbytes()  # with no kernel from the Hub, as in a job
    keys = {"batch_size": BATCH, "input_tokens": LENGTH, "lora_rank": RANK, "learning_rate": RATE}
    usual = ["workload=training", "hardware=cpu", "timing.warmup=0", f"timing.runs={STEPS}"]
    usual += [f"workload.{key}={value}" for key, value in keys.items()]
    usual += [f"data.path={DATA}", "data.label_column=label"]
    for model, precision in ((SMOL, "fp32"), (SMOL, "nf4"), (T5, "fp32"), (BERT, "nf4")):
        given = (f"model.name={model[0]}", f"precision={precision}")
        result = result_of(*usual, *given, f"workload.gradient_checkpointing={precision == 'nf4'}")
        assert result.status == "ok", result.error
        metrics, plain = result.metrics, plain_losses(*model, precision)
        print(f"{model[0]} in {precision}: {result.observed['trained']}")
        print(f"  {metrics['trainable_parameters']:,} parameters train")
        print(f"  first loss {metrics['loss_first']:.6f}, plain {plain[0]:.6f}")
        print(f"  last loss {metrics['loss_last']:.6f}, plain {plain[-1]:.6f}", flush=True)
