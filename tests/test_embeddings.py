"""feature-extraction gives the vectors of `SentenceTransformer.encode`, or says why it cannot."""

import contextlib
import hashlib
import http.server
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    agree,
    command,
    edit_json,
    make_bert,
    make_llama,
    make_t5,
    make_tokenizer,
    make_wordpiece,
    one_job,
    predict,
    results,
    run_here,
    save,
)
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

TEXTS = [*PROMPTS[:5], "A", "Word " * 300]


def embedder(*layers, pooling="mean", base=None, tokenizer=None, include_prompt=True, **settings):
    save("base", base or make_bert().bert, tokenizer or make_wordpiece())
    stack = [modules.Transformer("base"), modules.Pooling(64, pooling, include_prompt), *layers]
    SentenceTransformer(modules=stack, device="cpu", **settings).save(
        "model", create_model_card=False
    )
    return Path("model")


def job_for(model, *overrides):
    usual = ("workload=encoder", "hardware=cpu", "timing.runs=1", "timing.warmup=0", "data.limit=2")
    return one_job(f"model.name={model}", *usual, *overrides)


def assert_encodes_alike(model, *overrides, **settings):
    expected = SentenceTransformer(str(model), device="cpu").encode(TEXTS, batch_size=1, **settings)
    np.testing.assert_allclose(predict(job_for(model, *overrides), TEXTS), expected, atol=2e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("pooling", [*modules.Pooling.POOLING_MODES, ("max", "cls")])
def test_every_pooling_mode_with_the_saved_prompt(pooling, include_prompt):
    prompts = {"prompts": {"query": "the question: "}, "default_prompt_name": "query"}
    assert_encodes_alike(embedder(pooling=pooling, include_prompt=include_prompt, **prompts))


@pytest.mark.parametrize("activation", ["Identity", "Tanh", "ReLU", "Sigmoid", "SiLU", "GELU"])
@pytest.mark.parametrize("backend", ["eager", "torchscript"])
def test_dense_layers_and_normalize_on_torch_and_numpy_arrays(activation, backend, plugin):
    dense = modules.Dense(64, 32, activation_function=getattr(torch.nn, activation)())
    last = modules.Dense(32, 8, bias=False, use_residual=True)
    model = embedder(dense, modules.Dropout(), last, modules.Normalize(), pooling="max")
    assert_encodes_alike(model, f"optimization={backend}")


def test_an_older_save_with_flags_a_length_limit_and_lower_case():
    model = embedder(
        modules.Dense(128, 8), pooling=("cls", "mean"), tokenizer=make_tokenizer(pad_token="<pad>")
    )
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (model / "1_Pooling/config.json").write_text(
        json.dumps(flags | {"word_embedding_dimension": 64})
    )
    (model / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 20, "do_lower_case": true}'
    )
    (weights := model / "2_Dense/model.safetensors").unlink()
    torch.save(modules.Dense(128, 8).state_dict(), weights.with_name("pytorch_model.bin"))
    assert_encodes_alike(model)
    assert run_here(job_for(model)).observed["max_length"] == 20


def test_prefix_normalize_and_a_saved_truncation():
    model = embedder(prompts={"a": "saved "}, default_prompt_name="a", truncate_dim=16)
    given = ("task.prefix=query: ", "task.normalize=true")
    assert_encodes_alike(model, *given, prompt="query: ", normalize_embeddings=True)
    assert_encodes_alike(model, "task=feature-extraction", "task.prefix=", prompt="")
    plain = predict(job_for(embedder()), TEXTS)
    assert np.allclose(
        predict(job_for(embedder(modules.Normalize()), "task.normalize=false"), TEXTS), plain
    )


@pytest.mark.parametrize("kind", ["qwen", "t5"])
@pytest.mark.parametrize("backend", ["eager", "onnx"])
def test_a_causal_model_with_modules_and_a_t5_encoder_are_embedders(kind, backend, exports_here):
    base = make_llama("Qwen3") if kind == "qwen" else transformers.T5EncoderModel(make_t5().config)
    model = embedder(base=base, pooling="lasttoken", tokenizer=make_tokenizer(pad_token="<pad>"))
    base.save_pretrained(model)
    assert_encodes_alike(model, f"optimization={backend}")
    assert agree(model, model, "data.limit=3").observed["task"] == "feature-extraction"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: embedder(modules.LayerNorm(64)), "LayerNorm"),
        (lambda: embedder(modules.Dense(64, 8, activation_function=torch.nn.Mish())), "Mish"),
        (lambda: edit_json(embedder() / "1_Pooling/config.json", pooling_mode="median"), "median"),
        (
            lambda: edit_json(embedder() / "sentence_bert_config.json", model_args={"a": 1}),
            "model_args",
        ),
    ],
)
def test_a_module_that_cannot_run_is_unsupported_by_name(change, named):
    change()
    result = run_here(job_for("model"))
    assert (result.status, named in result.error) == ("unsupported", True)


def test_a_listed_module_whose_files_are_gone_fails():
    (embedder() / "1_Pooling/config.json").unlink()
    result = run_here(job_for("model"))
    assert (result.status, "1_Pooling/config.json" in result.error) == ("failed", True)


@contextlib.contextmanager
def hub(folder, statuses):
    """Serves one folder on loopback as a Hub mirror would, with these statuses for some files."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            path = folder / name
            status = statuses.get(name) or (200 if path.is_file() else 404)
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": "hub"}
        server.shutdown()


@pytest.mark.slow
def test_only_a_404_means_that_a_file_is_absent():
    model = embedder(pooling="cls").absolute()
    (model / "modules.json").unlink()
    given = ("workload=encoder", "model.name=a/b", "hardware=cpu", "timing.runs=1", "data.limit=2")
    for status, offline in ((429, "0"), (507, "0"), (None, "1"), (404, "0"), (None, "1")):
        with hub(model, {"1_Pooling/config.json": status}) as variables:
            command(*given, **variables, HF_HUB_OFFLINE=offline)
    *unknown, absent, remembered = results()
    for result in unknown:
        assert (result["status"], "1_Pooling/config.json" in result["error"]) == ("failed", True)
    assert absent["observed"]["pooling"] == remembered["observed"]["pooling"] == "mean"


@pytest.mark.slow
def test_minilm_is_cut_at_its_256_tokens_and_normalized():
    assert_encodes_alike("sentence-transformers/all-MiniLM-L6-v2")
