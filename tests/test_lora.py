"""Adapters and gradient checkpointing, in training and in a batch search, against plain PEFT."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    QUICK,
    call,
    make_bert,
    make_gpt,
    make_llama,
    make_t5,
    make_tokenizer,
    one_job,
    predict,
    run_here,
    save,
)

from runner.errors import JobError, RefusedError
from runner.system import machine
from runner.workloads import batch_search, training
from runner.workloads.training import feed

TEXTS, LABELS, STEPS, LENGTH = PROMPTS[:4], [0, 1, 1, 0], 4, 16
USUAL = ("hardware=cpu", f"workload.input_tokens={LENGTH}", "timing.warmup=0")
# The model, and its names in transformers and in PEFT. All but the Llama have dropout.
KINDS = {
    "llama": (make_llama, "CausalLM", "CAUSAL_LM"),
    "gpt": (make_gpt, "CausalLM", "CAUSAL_LM"),
    "t5": (make_t5, "Seq2SeqLM", "SEQ_2_SEQ_LM"),
    "bert": (make_bert, "SequenceClassification", "SEQ_CLS"),
}
NF4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head", "classifier"]
)


@pytest.fixture(autouse=True)
def no_limit_stays():
    yield
    machine.limit_data(None)


def save_base(kind):
    rows = (f"{text}\t{label}" for text, label in zip(TEXTS, LABELS, strict=True))
    Path("data.tsv").write_text("\n".join(["text\tlabel", *rows]))
    return save("base", KINDS[kind][0](), make_tokenizer(pad_token="<pad>"))


def load_base(kind, **options):
    return getattr(transformers, f"AutoModelFor{KINDS[kind][1]}").from_pretrained("base", **options)


def train(*overrides):
    given = ("workload=training", "model.name=base", f"timing.runs={STEPS}", *USUAL)
    given += ("data.path=data.tsv", "data.label_column=label", "workload.learning_rate=0.01")
    return call(training.measure, one_job(*given, *overrides))


def batches_of(kind):
    tokenizer = make_tokenizer(pad_token="<pad>")
    if kind == "bert":
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        batch = tokenizer(TEXTS, max_length=LENGTH, **options)
        return [dict(batch, labels=torch.tensor(LABELS))] * STEPS
    rows = torch.tensor(feed.pack(tokenizer, TEXTS, 4 * STEPS, LENGTH * (1 + (kind == "t5"))))
    pairs = ((ids[:, :LENGTH].clone(), ids[:, -LENGTH:].clone()) for ids in rows.split(4))
    return [{"input_ids": ids, "labels": labels} for ids, labels in pairs]


def plain_loop(model, kind):
    """Returns the first loss and the last."""
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=0.01), []
    for batch in batches_of(kind):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return pytest.approx([losses[0].item(), losses[-1].item()], rel=1e-5)


def losses_of(found):
    return [found.metrics["loss_first"], found.metrics["loss_last"]]


@pytest.mark.parametrize(
    ("kind", "precision", "checkpointing"),
    [
        *(("llama", "fp32", False), ("llama", "nf4", True), ("gpt", "fp32", True)),
        *(("t5", "fp32", True), ("bert", "fp32", False), ("bert", "nf4", True)),
    ],
)
def test_a_new_lora_learns_as_in_a_plain_loop_and_loads_in_peft(kind, precision, checkpointing):
    save_base(kind)
    keys = (f"precision={precision}", f"workload.gradient_checkpointing={checkpointing}")
    found = train("workload.lora_rank=4", "workload.save_to=lora", *keys)
    options = {"quantization_config": NF4, "device_map": "cpu"} if precision == "nf4" else {}
    torch.manual_seed(42)
    config = peft.LoraConfig(r=4, task_type=KINDS[kind][2])
    model = peft.get_peft_model(load_base(kind, **options), config)
    assert losses_of(found) == plain_loop(model, kind)
    trained, total = model.get_nb_trainable_parameters()
    assert found.metrics["trainable_parameters"] == trained
    assert found.observed["frozen_parameters"] == total - trained
    assert found.observed["gradient_checkpointing"] == checkpointing
    assert found.observed["trained"].startswith("LORA of rank 4 on ")
    if precision == "nf4":
        layers = [m for m in load_base(kind, **options).modules() if hasattr(m, "compute_dtype")]
        assert found.observed["quantized_layers"] == len(layers) > 0
    saved = peft.PeftModel.from_pretrained(load_base(kind, **options), "lora")
    expected = peft.get_peft_model_state_dict(model)
    torch.testing.assert_close(peft.get_peft_model_state_dict(saved), expected, atol=1e-4, rtol=0)


def test_an_adapter_trains_on_unmerged_and_then_answers_from_any_folder(exports_here, monkeypatch):
    save_base("llama")
    settings = {"target_modules": ["up_proj"], "init_lora_weights": False, "lora_dropout": 0.2}
    peft.get_peft_model(load_base("llama"), peft.LoraConfig(**settings)).save_pretrained("first")
    found = train("model.adapter=first", "workload.save_to=out/second")
    torch.manual_seed(42)
    model = peft.PeftModel.from_pretrained(load_base("llama"), "first", is_trainable=True)
    assert losses_of(found) == plain_loop(model, "llama")
    assert found.metrics["trainable_parameters"] == 2 * 8 * (64 + 128)
    assert (found.facts.trained, found.facts.adapter) == ("LORA of rank 8 on up_proj", None)
    tokenizer = make_tokenizer()
    ids = tokenizer(TEXTS[0], return_tensors="pt")["input_ids"]
    new = model.eval().generate(input_ids=ids, max_new_tokens=4)[0, ids.shape[1] :]
    monkeypatch.chdir("out")
    job = one_job("model.name=second", "hardware=cpu", *QUICK)
    assert predict(job, TEXTS[:1]) == [tokenizer.decode(new, skip_special_tokens=True)]


def test_an_architecture_with_no_default_in_peft_adapts_every_linear_layer():
    save_base("llama")
    found = train(f"model.name={save('other', make_llama('Granite'))}", "workload.lora_rank=2")
    layers = "down_proj, gate_proj, k_proj, o_proj, q_proj, up_proj, v_proj"
    assert found.observed["trained"] == f"LORA of rank 2 on {layers}"


def test_a_decoder_with_no_pad_token_classifies_pairs_as_it_does_each_alone():
    model = transformers.LlamaForSequenceClassification(make_llama().config)
    pairs, tokenizer = [("Why?", "So."), ("It is", "a train")], make_tokenizer()
    Path("pairs.csv").write_text("a,b,label\nWhy?,So.,0\nIt is,a train,1")
    given = ("workload=training", f"model.name={save('base', model)}", "timing.runs=1", *USUAL)
    given += ("data.path=pairs.csv", "data.column=a", "data.pair_column=b")
    result = run_here(one_job(*given, "data.label_column=label", "workload.lora_rank=2"))
    alone = [
        model(tokenizer(*pair, return_tensors="pt")["input_ids"], labels=torch.tensor([label])).loss
        for label, pair in enumerate(pairs)
    ]
    assert result.metrics["loss_first"] == pytest.approx(sum(alone).item() / 2, rel=1e-4)


@pytest.mark.parametrize("keys", ["optimization.attention=math", "precision=bf16"])
def test_checkpointing_runs_each_layer_twice_with_the_same_arithmetic(keys):
    save_base("llama")
    calls = []

    def count(layer, _):
        calls.append(type(layer).__name__)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        plain = train(keys, "timing.runs=2")
        once = calls.count("LlamaMLP")
        checkpointed = train(keys, "timing.runs=2", "workload.gradient_checkpointing=true")
    assert calls.count("LlamaMLP") == 3 * once
    assert losses_of(checkpointed) == pytest.approx(losses_of(plain), rel=1e-5)
    assert plain.metrics["trainable_parameters"] == plain.metrics["parameters"]


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("llama", "precision=nf4", "Set workload.lora_rank"),
        ("llama", "precision=int8 workload.lora_rank=2", "cannot be trained"),
        ("llama", "model.adapter=lora workload.lora_rank=2", "its own rank"),
        ("llama", "task=feature-extraction", "text-generation or text-classification"),
        ("bert", "data.label_column=null", "Set data.label_column"),
    ],
)
def test_what_cannot_train_names_the_fix(kind, keys, words):
    save_base(kind)
    peft.LoraConfig().save_pretrained("lora")
    with pytest.raises(JobError, match=words) as caught:
        train(*keys.split())
    assert caught.value.status == "unsupported"


def estimate(*overrides):
    job = one_job("workload=batch_search", "model.name=base", *USUAL, *overrides)
    metrics = call(batch_search.measure_estimate, job).measurement.metrics
    return {name[len("estimate.") : -len("_bytes")]: size for name, size in metrics.items()}


def held_for_backward(model, batch):
    """The bytes of the activations that autograd keeps, as it reports them."""
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model.train()(**batch)
    for weight in model.parameters():
        sizes.pop(weight.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) - output.logits.nbytes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [None, 4])
def test_the_estimate_is_near_what_autograd_and_the_optimizer_hold(kind, rank):
    save_base(kind)
    model = load_base(kind)
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, task_type=KINDS[kind][2]))
    parts = estimate("workload.train=true", f"workload.lora_rank={rank or 'null'}")
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    assert (parts["gradients"], parts["optimizer"]) == (trained, 2 * trained)
    held = held_for_backward(model, batches_of(kind)[0]) / 4
    assert parts["activations_per_item"] == pytest.approx(held, rel=0.3)


def test_the_estimate_knows_of_checkpointing_nf4_and_an_existing_adapter():
    model = make_llama(num_hidden_layers=12)
    save("base", model)
    peft.get_peft_model(model, peft.LoraConfig(r=16)).save_pretrained("lora")
    plain = estimate("workload.lora_rank=16")
    small = estimate("model.adapter=lora", "workload.gradient_checkpointing=true", "precision=nf4")
    assert small["activations_per_item"] < plain["activations_per_item"] / 3
    assert small["weights"] < plain["weights"] / 3
    assert small["adapter"] == plain["adapter"] == 4 * 12 * 16 * (64 + 64 + 64 + 32)


def test_a_search_trains_in_its_trials():
    save_base("llama")
    given = ("workload=batch_search", "model.name=base", "workload.max_batch_size=3", *USUAL)
    result = run_here(
        one_job(*given, "workload.lora_rank=4", "workload.gradient_checkpointing=true")
    )
    assert (result.error, result.metrics["max_batch_size"]) == (None, 3)
    assert result.metrics["trainable_parameters"] == 2 * 4 * (64 + 64 + 64 + 32)
    assert (result.observed["gradient_checkpointing"], result.observed["steps"]) == (True, 2)
    with pytest.raises(RefusedError, match="input_tokens"):
        one_job(*given, "workload.train=true", "workload.input_tokens=null")
