"""The library's side of an export's check follows each setting that a user can give."""

from pathlib import Path

import media_models as media
import pytest
import transformers
from conftest import (
    make_bert,
    make_llama,
    make_tokenizer,
    make_wordpiece,
    one_job,
    save,
)
from exporting import assert_library_agrees, prepared_here
from peft import LoraConfig, get_peft_model
from test_embeddings import embedder, modules

from runner.export import library_script, samples

TEMPLATE = (
    "{{ mood }} {{ tools | length if tools }} {{ messages | map(attribute='content') | join }}"
)


def bert(**changes):
    return save("model", make_bert(**changes), make_wordpiece())


def with_adapter(model, tokenizer):
    save("model", model, tokenizer)
    return add_adapter(model, "all-linear")


def with_media_adapter(save_model, model):
    save_model("model", model)
    return add_adapter(model, ["q_proj", "v_proj"])


def add_adapter(model, layers):
    lora = LoraConfig(target_modules=layers, init_lora_weights=False, r=2)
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
    "adapted CTC": (
        lambda: with_media_adapter(media.save_wav2vec2, media.make_wav2vec2()),
        "workload=encoder model.adapter=lora",
    ),
    "adapted CLIP": (
        lambda: with_media_adapter(media.save_dual_encoder, media.make_dual_encoder("CLIP")),
        "workload=encoder model.adapter=lora task.labels=[sun,rain]",
    ),
    "variables": (chat_model, "workload.new_tokens=4 +task.template_kwargs.mood=calm"),
    "stop string": (chat_model, "workload.new_tokens=6 +model.generation_config.stop_strings=[e]"),
    "few positions": (
        lambda: save("model", make_llama(max_position_embeddings=80)),
        "workload.new_tokens=70 workload.num_beams=2",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_both_sides_give_the_same_answers(name, monkeypatch):
    monkeypatch.setattr(samples, "_TEXTS", 3)
    make, overrides = CASES[name]
    job = one_job("hardware=cpu", f"model.name={make()}", *overrides.split())
    assert_library_agrees(job, prepared_here(job))


def test_the_librarys_side_has_a_call_for_every_task_and_none_of_our_code():
    tasks = {option["name"] for option in one_job("workload=encoder").task_options}
    assert tasks <= {*library_script.CALLS, *transformers.pipelines.get_supported_tasks()}
    assert "runner" not in Path(library_script.__file__).read_text().partition('"""\n\n')[2]
