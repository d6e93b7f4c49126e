"""Chat templates, references and adapters, against transformers and peft."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    agree,
    edit_json,
    make_bert,
    make_llama,
    make_tokenizer,
    one_job,
    predict,
    run_here,
    save,
)
from tokenizers.processors import TemplateProcessing

from runner.reporting.naming import what_was_read
from runner.session import run_job

pytestmark = pytest.mark.usefixtures("exports_here")

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n\n{% endif %}"
)
QUICK = ("hardware=cpu", "workload.new_tokens=5", "timing.runs=1", "timing.warmup=0")
QUESTIONS = ["What is the capital of Italy?", "Why?", "Name a planet."]


def asked(text, system=None):
    return [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user", "content": text}
    ]


def chat_tokenizer():
    """Like Llama's, it adds a start token, and so does its template."""
    tokenizer = make_tokenizer(bos_token="<s>", chat_template=TEMPLATE)
    special = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A", special_tokens=special
    )
    return tokenizer


@pytest.fixture
def chat():
    return save(Path("chat").absolute(), make_llama(vocab_size=321), chat_tokenizer())


def ids_of(prompt):
    if isinstance(prompt, str):
        return chat_tokenizer()(prompt)["input_ids"]
    options = {"add_generation_prompt": True, "return_dict": False}
    return chat_tokenizer().apply_chat_template(prompt, **options)


def greedy(model, prompts, shortest=5):
    rows = [torch.tensor([ids_of(prompt)]) for prompt in prompts]
    new = [
        model.generate(input_ids=row, min_new_tokens=shortest, max_new_tokens=5)[0, row.shape[1] :]
        for row in rows
    ]
    return [chat_tokenizer().decode(row, skip_special_tokens=True) for row in new]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def write(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "data.path=rows.jsonl"


@pytest.mark.parametrize(
    ("keys", "rows", "expected"),
    [
        ([], QUESTIONS, QUESTIONS),
        (["task.chat=true"], QUESTIONS, list(map(asked, QUESTIONS))),
        (["workload=pipeline", "workload.input_tokens=null"], [asked("Why?")], [asked("Why?")]),
        (["task.system=Hush"], ["Why?"], [asked("Why?", "Hush")]),
        (
            ["task.system=Hush"],
            [asked("a", "Own"), asked("b")],
            [asked("a", "Own"), asked("b", "Hush")],
        ),
        ([], ["<s>user: Why?\nassistant:\n\n"], [asked("Why?")]),
    ],
)
def test_prompts_get_the_template_and_one_start_token(chat, keys, rows, expected):
    result = run_here(
        one_job(f"model.name={chat}", write([{"prompt": row} for row in rows]), *keys, *QUICK)
    )
    assert [row["output"] for row in result.outputs] == greedy(load(chat), expected)
    assert result.metrics["input_tokens"] == sum(len(ids_of(prompt)) for prompt in expected)
    assert what_was_read(result).endswith(
        "applied the chat template" if keys else "no chat template"
    )


@pytest.mark.parametrize("keys", [[], ["task.chat=false"]])
def test_built_in_prompts_get_it_unless_that_is_turned_off(chat, keys):
    (row,) = run_here(one_job(f"model.name={chat}", "data.limit=1", *keys, *QUICK)).outputs
    assert [row["output"]] == greedy(load(chat), [row["prompt"] if keys else asked(row["prompt"])])


def test_chats_are_refused_where_no_template_would_apply(gpt, bert, chat):
    data = write([{"messages": asked("Why?")}])
    for keys, cause in (
        ([f"model.name={gpt}"], "no chat template"),
        ([f"model.name={chat}", "task.chat=false"], "Unset task.chat"),
        ([f"model.name={bert}", "workload=encoder"], "these are chats"),
    ):
        result = run_here(one_job(data, "hardware=cpu", *keys))
        assert result.status == "unsupported" and cause in result.error


def test_empty_answers_are_counted_and_pass_no_gate(chat):
    model = make_llama(vocab_size=321)
    model.lm_head.weight.data.zero_()  # so that the first id wins, which ends the text
    model.generation_config.eos_token_id = 0
    mute = save(Path("mute").absolute(), model, chat_tokenizer())
    data = write(QUESTIONS)
    plain = run_here(one_job(f"model.name={mute}", data, "workload.fixed_length=false", *QUICK))
    assert plain.metrics["empty_outputs"] == 3 and "task.chat=true" in " ".join(plain.warnings)
    result = agree(mute, mute, data, "workload.min_agreement=0")
    assert (result.metrics["gate_passed"], result.metrics["baseline.empty_outputs"]) == (0, 3)
    assert not {"exact_match_rate", "top1_agreement"} & result.metrics.keys()


@pytest.mark.parametrize("backend", ["eager", "ctranslate2"])
def test_references_are_scored_on_both_sides(chat, backend):
    chats, model = list(map(asked, QUESTIONS)), load(chat)
    texts = greedy(model, chats, 0)
    references = [texts[0].strip(), "It is so.", "The planet closest to the sun"]
    answered = zip(chats, references, strict=True)
    data = write([{"messages": [*c, {"role": "assistant", "content": r}]} for c, r in answered])
    given = (data, f"optimization={backend}", "workload.new_tokens=5", "workload.batch_size=2")
    metrics = agree(chat, chat, *given).metrics
    losses = []
    for prompt, reference in zip(map(ids_of, chats), references, strict=True):
        target = ids_of(reference)[1:]
        labels = torch.tensor([[-100] * len(prompt) + target])
        losses += [model(torch.tensor([prompt + target]), labels=labels).loss.item()] * len(target)
    if backend == "eager":
        job = one_job(
            f"model.name={chat}", "workload=pipeline", "workload.input_tokens=null", data, *QUICK
        )
        assert run_here(job).metrics["perplexity"] == pytest.approx(
            metrics["baseline.perplexity"], 1e-3
        )
    for side in ("baseline", "candidate"):
        assert metrics[f"{side}.perplexity"] == pytest.approx(
            torch.tensor(losses).mean().exp().item(), 1e-3
        )
        assert metrics[f"{side}.answer_f1"] == pytest.approx(1 / 3)


def adapt(base, folder="lora", **settings):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(
        **{"target_modules": ["q_proj", "v_proj"]} | settings, init_lora_weights=False
    )
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("place", "backend"),
    [("key", "eager"), ("alone", "eager"), ("beside", "eager"), ("key", "ctranslate2")],
)
def test_an_adapter_gives_pefts_text(chat, place, backend):
    chats = list(map(asked, QUESTIONS))
    plain, expected = greedy(load(chat), chats), greedy(adapt(load(chat)), chats)
    if place == "beside":
        shutil.copytree("lora", chat, dirs_exist_ok=True)
        edit_json(chat / "adapter_config.json", base_model_name_or_path="gone")
    keys = [f"model.name={'lora' if place == 'alone' else chat}", f"optimization={backend}"]
    keys += ["model.adapter=lora"] * (place == "key")
    assert predict(one_job(*keys, *QUICK), chats) == expected != plain


def test_an_adapter_on_a_tied_head_leaves_the_embeddings_alone():
    tied = make_llama(vocab_size=321, tie_word_embeddings=True)
    base, chats = save(Path("tied").absolute(), tied, chat_tokenizer()), list(map(asked, QUESTIONS))
    expected = greedy(adapt(load(base), target_modules=["lm_head"]), chats)
    assert predict(one_job(f"model.name={base}", "model.adapter=lora", *QUICK), chats) == expected


def test_an_adapter_can_be_compared_with_its_base_and_is_inherited_otherwise(chat):
    adapt(load(chat))
    given = ("model.adapter=lora", "data.limit=3", "workload.new_tokens=4")
    result = agree(chat, chat, *given)
    assert result.metrics["top1_agreement"] < 1 and "adapter" not in result.observed["baseline"]
    assert (
        one_job(f"model.name={chat}", "workload=agreement", *given).reference.model.adapter
        == "lora"
    )


def test_an_adapter_that_does_not_fit_gives_no_number(chat):
    adapt(make_llama(vocab_size=321, num_hidden_layers=3), "deeper")
    adapt(make_llama(vocab_size=321, hidden_size=32), "narrower")
    adapt(make_bert(), "other", target_modules=["query"])
    for name, cause in (
        ("deeper", "layers.2"),
        ("narrower", "does not fit"),
        ("other", "does not fit"),
        (chat, "has no adapter_config.json"),
    ):
        result = run_here(one_job(f"model.name={chat}", f"model.adapter={name}", *QUICK))
        assert not result.metrics and cause in result.error


@pytest.mark.slow
def test_a_model_with_no_attention_gets_an_estimate_and_a_search():
    config = transformers.MambaConfig(vocab_size=320, hidden_size=16, num_hidden_layers=1)
    model = save(Path("mamba").absolute(), transformers.MambaForCausalLM(config))
    given = ("workload=batch_search", "workload.max_batch_size=2", "hardware.memory_limit=8GiB")
    result = run_here(one_job(f"model.name={model}", *given, "dry_run=true", *QUICK))
    assert result.error is None and result.metrics["estimated_batch_size"] > 2
    searched = run_job(one_job(f"model.name={model}", *given, *QUICK), Path("search"))
    assert (searched.error, searched.metrics.get("max_batch_size")) == (None, 2)
