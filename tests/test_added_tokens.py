"""Words that a user has added to a model's vocabulary, against peft and transformers."""

from pathlib import Path

import peft
import pytest
import soundfile
import torch
import transformers
from conftest import (
    QUICK,
    make_llama,
    make_tokenizer,
    make_whisper,
    one_job,
    predict,
    run_here,
    save,
    save_whisper,
)

from runner.inputs import synthetic
from runner.system import machine
from runner.workloads.training import feed

pytestmark = pytest.mark.usefixtures("exports_here")

PROMPTS = ["Go to the Zorvale inn", "Zorvale", "Why?"]


def save_lora(is_tied=False, **settings):
    base = save(Path("base").absolute(), make_llama(tie_word_embeddings=is_tied))
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(base), make_tokenizer()
    tokenizer.add_tokens(["Zorvale", *(f"word{n}" for n in range(99))])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(
        **{"target_modules": ["q_proj"]} | settings, task_type="CAUSAL_LM", init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape)
    save("lora", model, tokenizer)
    return tokenizer


@pytest.mark.parametrize(
    ("is_tied", "settings", "backend"),
    [
        (False, {}, "eager"),
        (True, {}, "ctranslate2"),
        (True, {"modules_to_save": ["embed_tokens", "lm_head"]}, "eager"),
        (True, {"modules_to_save": ["embed_tokens"]}, "eager"),
        (True, {"target_modules": ["embed_tokens", "lm_head"]}, "eager"),
        (True, {"trainable_token_indices": [320, 321]}, "eager"),
    ],
)
def test_a_lora_with_added_tokens_gives_pefts_text(is_tied, settings, backend):
    tokenizer = save_lora(is_tied, **settings)
    model, expected = peft.AutoPeftModelForCausalLM.from_pretrained("lora"), []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        new = model.generate(input_ids=ids, max_new_tokens=4)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    job = one_job("model.name=lora", "hardware=cpu", f"optimization={backend}", *QUICK)
    assert predict(job, PROMPTS) == expected
    assert "word" in "".join(expected)


def test_a_lora_that_lacks_its_tokenizer_is_told_so():
    save_lora()
    for file in Path("lora").glob("tokenizer*"):
        file.unlink()
    result = run_here(one_job("model.name=lora", "hardware=cpu", *QUICK))
    assert "420 embeddings" in result.error and "Save its tokenizer beside it" in result.error


@pytest.mark.parametrize("keys", ["model.name=lora", "model.name=base model.adapter=lora"])
def test_a_lora_with_added_tokens_trains_from_pefts_loss(keys):
    tokenizer = save_lora()
    Path("text.txt").write_text(PROMPTS[0])
    given = ("workload=training", "hardware=cpu", "timing.runs=1", "data.path=text.txt")
    result = run_here(one_job(*given, *keys.split()))
    machine.limit_data(None)
    ids = torch.tensor(feed.pack(tokenizer, PROMPTS[:1], 4, 128))
    loss = peft.AutoPeftModelForCausalLM.from_pretrained("lora")(input_ids=ids, labels=ids).loss
    assert result.metrics["loss_first"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("backend", ["eager", "ctranslate2"])
def test_whisper_keeps_an_added_word(backend):
    model = make_whisper()
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_whisper("plain", model))
    tokenizer.add_tokens([*(f"<|{n / 50:.2f}|>" for n in range(1501)), "Zorvale"])
    soundfile.write("talk.wav", samples := synthetic.sound(0), 16_000)
    features = transformers.WhisperFeatureExtractor()(samples, return_tensors="pt")

    def generate(folder):
        return type(model).from_pretrained(folder).generate(**features)[0].tolist()

    said = generate("plain")
    word = next(token for token in said if token < 50257 and said.count(token) == 1)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    weight = model.proj_out.weight.data
    weight[-1], weight[word] = weight[word].clone(), 0  # the new word takes that one's place
    tokenizer.save_pretrained(folder := save_whisper("grown", model))
    words = tokenizer.decode(generate(folder), skip_special_tokens=True).split()
    job = one_job(f"model.name={folder}", "hardware=cpu", f"optimization={backend}")
    (text,) = predict(job, ["talk.wav"])
    assert text.split() == [word for word in words if not word.startswith("<|")]
    assert "Zorvale" in text
