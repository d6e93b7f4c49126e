"""The library's side of an export's check follows each setting that a user can give."""

import json
from pathlib import Path

import pytest
from conftest import (
    PROMPTS,
    channel_for,
    make_bert,
    make_llama,
    make_t5,
    make_tokenizer,
    make_wordpiece,
    one_job,
    save,
)
from peft import LoraConfig, get_peft_model
from test_embeddings import embedder, modules

from runner.api import predict_worker
from runner.export import answers, examples, library, library_script, model_files
from runner.export.engine import check_prompts
from runner.workloads import inference

pytestmark = pytest.mark.usefixtures("exports_here")
TEMPLATE = (
    "{{ mood }} {{ tools | length if tools }} {{ messages | map(attribute='content') | join }}"
)


def bert(**changes):
    return save("model", make_bert(**changes), make_wordpiece())


def with_adapter(model, tokenizer):
    save("model", model, tokenizer)
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, r=2)
    get_peft_model(model, lora).save_pretrained("lora")
    return "model"


def in_subfolder():
    make_bert().save_pretrained("model/inner")
    make_bert(seed=1).save_pretrained("model")
    make_wordpiece().save_pretrained("model")
    return "model"


def with_other_tokenizer():
    make_tokenizer(pad_token="<pad>").save_pretrained("other")
    return embedder(modules.Normalize())


def chat_model():
    return save("model", make_llama(), make_tokenizer(chat_template=TEMPLATE))


ENCODER = "workload=encoder workload.max_length=48"
CASES = {
    "labels": (lambda: bert(problem_type="multi_label_classification"), ENCODER),
    "regression": (lambda: bert(problem_type="regression"), ENCODER),
    "config": (bert, f"{ENCODER} +model.config.hidden_act=relu"),
    "subfolder": (in_subfolder, f"{ENCODER} model.subfolder=inner"),
    "pooling": (
        lambda: embedder(modules.Normalize()),
        f"{ENCODER} workload.pooling=cls task.normalize=false",
    ),
    "tokenizer": (with_other_tokenizer, f"{ENCODER} model.tokenizer=other"),
    "decoder's states": (chat_model, f"{ENCODER} task.normalize=true"),
    "adapted embedder": (
        lambda: with_adapter(make_bert().bert, make_wordpiece()),
        f"{ENCODER} model.adapter=lora",
    ),
    "variables": (chat_model, "workload.new_tokens=4 +task.template_kwargs.mood=calm"),
    "stop string": (chat_model, "workload.new_tokens=6 +model.generation_config.stop_strings=[e]"),
    "few positions": (
        lambda: save("model", make_llama(max_position_embeddings=80)),
        "workload.new_tokens=70 workload.num_beams=2",
    ),
}


def loaded(monkeypatch, *overrides):
    monkeypatch.setattr(predict_worker, "_loaded", [])
    job = one_job("hardware=cpu", *overrides)
    predict_worker.load(job, channel := channel_for(job))
    return job, channel, predict_worker.harness()


@pytest.mark.parametrize("name", CASES)
def test_both_sides_give_the_same_answers(name, monkeypatch):
    make, overrides = CASES[name]
    job, channel, harness = loaded(monkeypatch, f"model.name={make()}", *overrides.split())
    saved = model_files.describe(job, channel).observed
    inputs = examples.for_check(job, saved["takes"], saved["texts"])[-8:]
    chosen = examples.choose(job, channel, inputs, saved["takes"]).observed
    inputs, new_tokens = chosen["inputs"], chosen["new_tokens"]
    ours = inference.predict(harness, inputs, new_tokens)
    saved |= {"library": library.sources(harness), "pair_max_length": None}
    Path("asked.json").write_text(json.dumps(library.request(job, saved, inputs, new_tokens)))
    library_script.main(Path("asked.json"), Path("answered.json"))
    theirs = json.loads(Path("answered.json").read_text())
    assert all(answers.is_same(theirs[index], ours[index]) for index in range(len(inputs)))
    assert not all(answers.is_same(theirs[0], other) for other in theirs)


def test_a_prompt_has_a_limit_where_the_model_states_none(monkeypatch):
    save("model", make_t5(), make_tokenizer(pad_token="<pad>"))
    harness = loaded(monkeypatch, "model.name=model")[2]
    check_prompts(harness, PROMPTS, 4096)
    with pytest.raises(TypeError, match="max_prompt_tokens is 4,096"):
        check_prompts(harness, ["Hi.", "a b " * 5000], 4096)
