"""Encoders give transformers' answers with any padding, or their conversion is refused."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import make_bert, make_llama, make_tokenizer, one_job, predict, save, trained
from hypothesis import given
from hypothesis import strategies as st

from runner.backends import tracing
from runner.errors import UnsupportedError
from runner.job import Model
from runner.models import padding
from runner.models.files import Files

pytestmark = pytest.mark.usefixtures("exports_here")
TEXTS = ["Hi", "The quick brown fox jumps over the lazy dog. " * 3, "What is it made of?"]
SIZES = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
SCORES = {"num_labels": 4, "problem_type": "regression"}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
CONFIGS = {
    "modernbert": {"local_attention": 8, "classifier_pooling": "mean"},
    "gemma3_text": {"sliding_window": 8, "use_bidirectional_attention": True, "head_dim": 16}
    | {"num_key_value_heads": 1},
    "fnet": {},
    "convbert": {"embedding_size": 32},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}
    | {"max_position_embeddings": 128, "eos_token_id": 1},
}


def classifier(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | SCORES | CONFIGS[kind])
    return trained(transformers.AutoModelForSequenceClassification.from_config(config))


def scores(folder, *overrides):
    job = one_job(f"model.name={folder}", "workload=encoder", "hardware=cpu", *overrides)
    return np.array([list(answer["scores"].values()) for answer in predict(job, TEXTS)])


@pytest.mark.parametrize(
    ("kind", "optimization"),
    [
        *(("modernbert", "openvino"), ("gemma3_text", "openvino"), ("modernbert", "onnx")),
        *(("fnet", "eager"), ("convbert", "onnx"), ("phi3", "eager")),
    ],
)
def test_a_text_gets_the_scores_that_transformers_gives_it_alone(kind, optimization):
    model, tokenizer = classifier(kind), make_tokenizer(pad_token="<pad>")
    tokenizer.save_pretrained("tokenizer")
    model.save_pretrained("model")
    with torch.no_grad():
        expected = [model(torch.tensor([tokenizer(t)["input_ids"]])).logits[0] for t in TEXTS]
    actual = scores("model", "model.tokenizer=tokenizer", f"optimization={optimization}")
    assert actual == pytest.approx(np.array(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("optimization", "changes", "frozen_past", "named"),
    [
        ("onnx", {"sliding_window": 100}, 100, "a batch of 108 and 7 tokens"),
        ("openvino", {}, 500, "512 tokens"),
        ("onnx", {"max_position_embeddings": 2048, "sliding_window": 1100}, 1100, "1,108 tokens"),
    ],
)
def test_a_trace_that_froze_a_branch_on_the_length_is_refused(
    optimization, changes, frozen_past, named, monkeypatch
):
    forward = tracing._MainOutput.forward

    def branching(module, *inputs):
        output = forward(module, *inputs)
        return 1.003 * output if inputs[0].shape[1] > frozen_past else output

    monkeypatch.setattr(tracing._MainOutput, "forward", branching)
    folder = save("model", make_bert(num_hidden_layers=1, **changes))
    longest = f"workload.max_length={changes.get('max_position_embeddings', 512)}"
    with pytest.raises(UnsupportedError, match=f"gives other answers for {named}"):
        scores(folder, f"optimization={optimization}", longest)


def test_a_conversion_refuses_a_model_that_reads_padding_and_is_not_known_to(monkeypatch):
    monkeypatch.setattr(padding, "reads_padding", lambda _: False)
    folder = save("model", classifier("convbert"))
    with pytest.raises(UnsupportedError, match="other answers for a batch of"):
        scores(folder, "optimization=onnx")


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.integers(1, 12))
def test_prompts_that_share_a_batch_pass_a_change_of_scaling_at_one_step(lengths, new_tokens):
    config = transformers.Phi3Config(**SIZES | CONFIGS["phi3"])
    groups = padding.prompt_groups(config, lengths, new_tokens)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for group in groups:
        for step in range(new_tokens):
            assert len({lengths[index] + step > 32 for index in group}) == 1


def test_a_model_that_ignores_padding_keeps_its_batches():
    assert padding.grouped([3, 500, 9], padding.batch_key(make_bert().config)) == [[3, 500, 9]]
    assert padding.prompt_groups(make_llama().config, [3, 500, 9], 8) == [[0, 1, 2]]


def saved_as(name, model_type):
    Path(name).mkdir()
    config = {"architectures": [name], "model_type": model_type}
    Path(name, "config.json").write_text(json.dumps(config))
    return name


@pytest.mark.parametrize(
    ("name", "model_type", "has_head", "generates"),
    [
        ("MarianMTModel", "marian", True, True),
        ("EncoderDecoderModel", "encoder-decoder", True, True),
        ("BertGenerationDecoder", "bert-generation", True, True),
        ("Gemma3ForConditionalGeneration", "gemma3", True, True),
        ("FlaubertWithLMHeadModel", "flaubert", True, False),
        ("RoFormerModel", "roformer", False, False),
        ("T5EncoderModel", "t5", False, False),
        ("OwnForCausalLM", "own", True, True),
        ("OwnModel", "own", False, False),
    ],
)
def test_transformers_tables_say_what_a_class_is(name, model_type, has_head, generates):
    files = Files(Model(saved_as(name, model_type)))
    assert (bool(files.heads), files.generates) == (has_head, generates)


def test_those_tables_are_read_without_torch():
    script = (
        "import sys; from runner.job import Model; from runner.models.files import Files\n"
        f"assert Files(Model('{saved_as('MarianMTModel', 'marian')}')).generates\n"
        "assert 'torch' not in sys.modules"
    )
    root = str(Path(tracing.__file__).parents[2])
    subprocess.run([sys.executable, "-c", script], check=True, env={"PYTHONPATH": root})


def test_marian_translates():
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    ids = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1}
    widths = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "forced_eos_token_id": 1}
    model = transformers.MarianMTModel(
        transformers.MarianConfig(**sizes | ids | widths, init_std=0.5)
    ).eval()
    model.save_pretrained("model")
    (tokenizer := make_tokenizer(pad_token="<pad>")).save_pretrained("tokenizer")
    job = one_job("model.name=model", "model.tokenizer=tokenizer", "workload.new_tokens=5")
    outputs = (model.generate(**tokenizer(t, return_tensors="pt"), max_new_tokens=5) for t in TEXTS)
    expected = [tokenizer.decode(output[0], skip_special_tokens=True) for output in outputs]
    assert predict(job, TEXTS) == expected
    assert all(expected)


def test_clip_is_no_text_embedder():
    transformers.CLIPConfig(architectures=["CLIPModel"]).save_pretrained("clip")
    with pytest.raises(UnsupportedError, match=r"A CLIPModel cannot .* save its text model alone"):
        predict(one_job("model.name=clip", "task=feature-extraction"), TEXTS)
