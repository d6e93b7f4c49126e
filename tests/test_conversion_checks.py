"""A converted generator gives transformers' text past every boundary, or refuses by name."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from conftest import (
    QUICK,
    channel_for,
    make_gpt,
    make_llama,
    make_tokenizer,
    one_job,
    save,
    trained,
)

from runner.backends import layer_settings, twin
from runner.backends.base import open_backend
from runner.backends.ctranslate2 import corrections
from runner.backends.decoder import parts
from runner.backends.ort.decoder.engine import Engine
from runner.errors import UnsupportedError
from runner.models import check_inputs

pytestmark = pytest.mark.usefixtures("exports_here")
ONNX, OPENVINO, CT2, NATIVE = "onnx", "openvino", "ctranslate2", "native"
NEW_TOKENS = 8
WINDOW = {"sliding_window": 16, "pad_token_id": 0, "eos_token_id": 1}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
MIXED = {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}


def rotary(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


def make_longrope(original, positions, kind="Phi3"):
    factors = {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [4.0] * 8}
    lengths = {"original_max_position_embeddings": original, "max_position_embeddings": positions}
    if kind != "Phi3":
        factors["original_max_position_embeddings"] = original
    return make_llama(kind, pad_token_id=0, **lengths, **rotary("longrope", **factors))


def loaded(model, backend, *overrides):
    save("model", model, make_tokenizer(pad_token="<pad>"))
    save("tokens", make_gpt())  # transformers would read Qwen's tokenizer as Qwen's own
    given = ("model.name=model", "model.tokenizer=tokens", f"optimization={backend}")
    job = one_job(*given, "hardware=cpu", *QUICK, *overrides)
    job.workload.load_task(harness := open_backend(job, channel_for(job)))
    harness.load()
    return harness.loaded


def rows_of(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(5, 300, length).tolist() for length in lengths]


def generate(engine, rows):
    decoding = engine.harness.decoding(engine.job.workload, NEW_TOKENS)
    decoding = dataclasses.replace(decoding, fixed_length=False)
    return engine.generate(engine.place_prompts(rows), decoding, list, False).tokens


def assert_transformers_text(model, engine, *lengths):
    """For the longest prompt alone, and for all in one batch."""
    rows, expected = rows_of(*lengths), []
    for row in rows:
        (text,) = model.generate(torch.tensor([row]), max_new_tokens=NEW_TOKENS).tolist()
        expected.append(text[1 if model.config.is_encoder_decoder else len(row) :])
    assert generate(engine, rows[-1:]) == expected[-1:]
    assert generate(engine, rows) == expected
    assert len({token for text in expected for token in text}) > 2


@pytest.mark.parametrize(
    ("config", "positions", "expected"),
    [
        (transformers.GPT2Config(), 1024, [7, 1024]),
        (transformers.T5Config(), None, [7, 136]),
        (transformers.MistralConfig(), 32768, [7, 4104, 32768]),
        (transformers.MistralConfig(), 4100, [7, 4100]),
        (transformers.MistralConfig(), 2048, [7, 2048]),
        (transformers.Qwen2Config(sliding_window=64), 512, [7, 512]),  # which it does not use
        (transformers.Gemma3Config(text_config={"sliding_window": 64}), 512, [7, 72, 512]),
        (transformers.LongformerConfig(attention_window=[32, 64]), 512, [7, 40, 72, 512]),
        (transformers.Phi3Config(sliding_window=2047), 8192, [7, 2055, 4104, 8192]),
    ],
)
def test_the_lengths_pass_each_boundary_and_end_at_the_last_position(config, positions, expected):
    assert check_inputs.lengths(config, positions) == expected


def test_the_twin_of_a_large_model_is_small_and_keeps_each_kind_of_layer():
    config = transformers.Qwen3Config(use_sliding_window=True, max_window_layers=20)
    checkpoint = SimpleNamespace(
        config=config,
        positions=config.max_position_embeddings,
        head="CausalLM",
        auto_class=lambda _: transformers.AutoModelForCausalLM,
        model=SimpleNamespace(trust_remote_code=False),
    )
    small = twin.of(checkpoint)
    assert small.model.num_parameters() < 5e6
    assert layer_settings.windows(small.model.config) == [None, 48, 48]
    assert (small.longest, small.real_lengths) == (64, {48: 4096, 64: 32768})
    assert (small.model.config.head_dim, config.sliding_window) == (128, 4096)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("Phi3", WINDOW),
        ("Mistral", WINDOW),
        ("Qwen2", QWEN_WINDOW),
        ("Gemma2", WINDOW | MIXED | rotary()),  # whose base the converter drops
        ("Gemma3Text", WINDOW | MIXED),
        ("Llama", {"head_dim": 32}),
    ],
)
def test_ctranslate2_gives_transformers_text_before_across_and_past_a_window(kind, changes):
    sizes = make_llama().config.to_diff_dict()
    sizes = {key: value for key, value in sizes.items() if key.startswith("num_") or "size" in key}
    config = getattr(transformers, f"{kind}Config")(**sizes | changes, initializer_range=0.3)
    model = trained(transformers.AutoModelForCausalLM.from_config(config))
    assert_transformers_text(model, loaded(model, CT2), 2, 12, 16, 40)


@pytest.mark.parametrize("backend", [NATIVE, ONNX, OPENVINO])
def test_partial_rotary_positions_give_transformers_text(backend):
    changes = rotary(partial_rotary_factor=0.5) | WINDOW
    model = trained(make_llama("Phi3", hidden_size=128, **changes))
    assert_transformers_text(model, loaded(model, backend), 1, 12, 40)


def test_a_gemma_that_was_saved_in_bf16_with_a_million_positions_passes_its_checks():
    model = make_llama("Gemma", hidden_size=72, head_dim=16, max_position_embeddings=2**20)
    engine = loaded(model.bfloat16(), OPENVINO)
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    assert_transformers_text(model, engine, 3, 12)


def test_marian_translates_as_transformers_does_from_a_pad_token_that_was_trained():
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 64}
    ids = {"pad_token_id": 319, "decoder_start_token_id": 319, "eos_token_id": 0}
    like_opus = {"scale_embedding": True, "activation_function": "swish"}
    config = transformers.MarianConfig(**sizes | ids | like_opus, init_std=1.0)
    model = transformers.MarianMTModel(config).eval()
    model.lm_head.weight.data[319] = torch.randn(32)
    model.final_logits_bias.normal_()
    model.generation_config.bad_words_ids = [[319]]
    assert_transformers_text(model, loaded(model, CT2), 1, 12, 64)


@pytest.mark.parametrize("backend", [NATIVE, ONNX, OPENVINO, CT2])
def test_rotary_positions_that_change_are_followed_up_to_the_change_and_refused_past_it(backend):
    """Only Phi-3 fills its cache anew there, which the decoders that we build follow."""
    model = trained(make_longrope(64, 256, "Phi3" if backend == CT2 else "Llama"))
    engine = loaded(model, backend)
    assert_transformers_text(model, engine, 3, 64 - NEW_TOKENS)
    with pytest.raises(UnsupportedError, match="rotary positions that change past 64 tokens"):
        generate(engine, rows_of(3, 65 - NEW_TOKENS))


def test_a_window_that_only_the_cache_keeps_to_is_a_limit_of_a_quantized_graph_too():
    engine = loaded(make_llama(sliding_window=16), ONNX, "precision=int8")
    assert len(generate(engine, rows_of(8))) == 1
    with pytest.raises(UnsupportedError, match="sliding_window of 16 tokens"):
        generate(engine, rows_of(9))


@pytest.mark.parametrize("backend", [NATIVE, ONNX, OPENVINO, CT2])
def test_a_window_that_is_one_token_too_wide_is_found_and_becomes_the_limit(backend, monkeypatch):
    right = layer_settings.windows
    monkeypatch.setattr(layer_settings, "windows", lambda config: [n + 1 for n in right(config)])
    engine = loaded(make_llama("Mistral", sliding_window=4096), backend)
    with pytest.raises(UnsupportedError, match="a sliding window of 4,096 tokens"):
        generate(engine, rows_of(4090))


def test_a_conversion_that_drifts_with_the_length_is_refused(monkeypatch):
    monkeypatch.setattr(corrections, "_WITH_ONE_ROTARY_BASE", ())
    model = make_llama("Gemma", head_dim=16, **rotary(rope_theta=11000.0))
    for weight in model.parameters():  # so that the real weights do not show it
        weight.data /= 100
    with pytest.raises(UnsupportedError, match="other logits"):
        loaded(model, CT2)


def test_a_graph_that_is_wrong_only_near_the_last_position_is_refused(monkeypatch):
    def upload_coarsely(self, array):
        return right(self, array.round(1) if self.is_far else array)

    def bind(self, first_position):
        self.is_far = first_position > 100_000
        right_bind(self, first_position)
        self.is_far = False

    right, right_bind = Engine._upload, Engine._bind
    monkeypatch.setattr(Engine, "_upload", upload_coarsely)
    monkeypatch.setattr(Engine, "_bind", bind)
    monkeypatch.setattr(Engine, "is_far", False, raising=False)
    with pytest.raises(UnsupportedError, match="other logits"):
        loaded(make_llama(max_position_embeddings=131072), ONNX)


@pytest.mark.parametrize(
    ("backend", "kind", "changes", "named"),
    [
        (CT2, "Qwen2", rotary("yarn", factor=4.0), "rope_type=yarn"),
        (CT2, "Llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        (CT2, "Gemma", {"attention_bias": True}, "attention_bias=True"),
        (CT2, "Phi", {}, "generates with no phi models"),
        (CT2, "Mistral", {"sliding_window": 1}, "sliding_window=1"),
        (ONNX, "Olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        (NATIVE, "GraniteMoeHybrid", {"num_local_experts": 0}, "layer_types=linear_attention"),
        (NATIVE, "Gemma2", {"hidden_activation": "relu"}, "hidden_activation=relu"),
        (OPENVINO, "Mixtral", {}, "no mixtures of experts, and this model is mixtral"),
        (ONNX, "Llama", {"is_causal": False}, "is_causal=False"),
        (OPENVINO, "Gemma", {"use_bidirectional_attention": True}, "bidirectional_attention=True"),
    ],
)
def test_a_setting_that_a_back_end_cannot_reproduce_is_named(backend, kind, changes, named):
    with pytest.raises(UnsupportedError, match=named):
        loaded(make_llama(kind, **changes), backend)


def test_a_key_that_a_later_transformers_adds_is_refused_once_it_is_set():
    class LaterConfig(transformers.LlamaConfig):
        def __init__(self, logit_cap=None, **others):
            super().__init__(**others)
            self.logit_cap = logit_cap

    parts.check(LaterConfig(a_note_of_the_author=1), ONNX)
    with pytest.raises(UnsupportedError, match="logit_cap=30"):
        parts.check(LaterConfig(logit_cap=30), ONNX)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [NATIVE, ONNX, OPENVINO, CT2])
def test_what_the_twin_shows_holds_at_a_window_of_4096(backend):
    model = trained(make_llama("Mistral", sliding_window=4096, **rotary("linear", factor=2.0)))
    assert_transformers_text(model, loaded(model, backend), 4092, 4200)


@pytest.mark.slow
def test_ctranslate2_keeps_the_short_rotary_factors_as_its_table_grows():
    model = trained(make_longrope(4096, 131072))
    assert_transformers_text(model, loaded(model, CT2), 3000)
