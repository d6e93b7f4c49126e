"""`export`: a folder that gives the answers of the model's own library, without runner."""

import base64
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    eventually,
    make_bert,
    make_llama,
    make_resnet,
    make_tokenizer,
    make_whisper,
    mlflow_runs,
    one_job,
    run_here,
    save,
    save_image_model,
    save_whisper,
    start,
)
from exporting import (
    assert_right_after_forks,
    config,
    exported,
    exported_here,
    load,
    names_in,
    packages,
    served,
)
from PIL import Image
from test_chat import adapt
from test_contract import TASKS, TEXTS, assert_same, job_of, saved
from test_embeddings import embedder, modules
from test_speech import by_transformers

from runner.__main__ import main
from runner.backends import stepping
from runner.backends.interface import Decoding
from runner.errors import JobError
from runner.export import check
from runner.export.code import Code
from runner.inputs import synthetic

slow = pytest.mark.slow
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}[assistant]"


# Each task and each back end once. test_contract runs the same code on every pair of them.
@slow
@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("topics", "onnx"),
        ("spans", "openvino"),
        ("entities", "optimum"),
        ("masks", "torchscript"),
        ("causal", "openvino"),
        ("causal", "native"),
        ("seq2seq", "ctranslate2"),
    ],
)
def test_an_export_gives_the_answers_of_the_models_own_library(name, backend):
    expected = TASKS[name].oracle(saved(name))
    given = list(job_of(name, "model.name=model", f"optimization={backend}"))
    given.remove("hardware=cpu")
    if backend == "optimum":  # only its own interpreter can load it
        assert main(["export", config(*given), "--out", "moved"]) == 0
        request = {"inputs": TASKS[name].inputs, "model_config": {}, "hidden": ["runner"]}
        python = one_job(*given).optimization.interpreter
        given = check.answers_of(Path("moved").absolute(), python, request, Path.cwd())
    else:
        given = exported(*given).predict(TASKS[name].inputs)
    assert_same(given, expected)
    card = Path("moved/README.md").read_text()
    assert ("Not checked against the model" in card) == (name == "masks")
    if name in ("topics", "causal", "seq2seq"):
        assert_right_after_forks("moved", TASKS[name].inputs, expected)
    assert ("torch" in packages()) == (backend not in ("onnx", "openvino", "ctranslate2", "native"))
    texts = (path.read_bytes() for path in Path("moved").rglob("*") if path.is_file())
    assert not any(str(Path.cwd()).encode() in text for text in texts)


@slow
def test_an_embedder_keeps_its_prefix_pooling_and_layers_and_opens_in_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    source = embedder(modules.Dense(64, 8), modules.Normalize(), pooling="cls")
    expected = SentenceTransformer(str(source), device="cpu").encode(TEXTS, prompt="query: ")
    given = (f"model.name={source}", "workload=encoder", "workload.workers=2")
    model = exported(*given, "task.prefix='query: '")
    assert np.array(model.predict(pd.DataFrame({"text": TEXTS}))) == pytest.approx(
        expected, abs=1e-5
    )
    own = SentenceTransformer("moved/model", device="cpu").encode(TEXTS, prompt="query: ")
    assert own == pytest.approx(expected, abs=1e-6)
    assert_right_after_forks("moved", TEXTS, list(expected))
    card = Path("moved/README.md").read_text()
    for fact in ("--workers 2", "pooling='cls'", "prefix='query: '", "a vector of 8 float32"):
        assert fact in card


@slow
def test_a_chat_model_keeps_its_adapter_dated_template_and_system_message():
    dated = "{{ strftime_now('%Y') }}" + TEMPLATE  # as Granite 3's and Llama 3.2's are
    tokenizer = make_tokenizer(pad_token="<pad>", chat_template=dated)
    save("model", base := make_llama(), tokenizer)
    chat = [{"role": "system", "content": "Briefly."}, {"role": "user", "content": PROMPTS[1]}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)
    row = adapt(base).generate(**ids, max_new_tokens=6)
    text = tokenizer.decode(row[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)
    given = ("model.name=model", "model.adapter=lora", "optimization=onnx")
    given += ("task.system=Briefly.", "workload.do_sample=true", "workload.new_tokens=3")
    model = exported(*given, do_sample=False, new_tokens=6)
    assert model.predict([PROMPTS[1], chat[1:], chat]) == [text] * 3
    assert "max_new_tokens=3" in Path("moved/README.md").read_text()
    assert ("jinja2" in packages(), "torch" in packages()) == (True, False)


@slow
def test_images_come_in_every_form_and_no_client_names_a_file(monkeypatch):
    from mlflow.pyfunc import scoring_server

    path = synthetic.files("image")[40]
    source = save_image_model("model", make_resnet())
    classify = transformers.pipeline("image-classification", str(source), top_k=1, device="cpu")
    (expected,) = classify(str(path))
    model = load(exported_here("model.name=model", "workload=encoder", "optimization=onnx"))
    data = path.read_bytes()
    url = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"

    assert_same(model.predict([path, data, url, Image.open(path)]), [expected] * 4)
    assert_same(model.predict(pd.DataFrame({"id": [7], "file": [str(path)]})), [expected])
    with pytest.raises(Exception, match="Cannot read 'item 0'"):
        model.predict([b"no image"])

    monkeypatch.setattr(os, "environ", os.environ.copy())
    scoring_server.init(model)
    assert_same(model.predict([url]), [expected])
    refusals = []
    for given in (str(path), "none.png", "data:image/png;base64,é"):
        with pytest.raises(Exception, match="data URL") as refusal:
            model.predict([given])
        assert refusal.value.get_http_status_code() == 400
        refusals.append(refusal.value.serialize_as_json())
    assert refusals[0] == refusals[1]


@slow
def test_speech_needs_no_torch():
    source, path = save_whisper("model", make_whisper()), synthetic.files("audio")[3]
    expected = by_transformers(source, [path])
    assert exported("model.name=model", "optimization=ctranslate2").predict([path]) == expected
    assert packages() >= {"soundfile", "soxr"} and "torch" not in packages()


@slow
def test_a_tunes_winner_is_registered_served_and_described():
    import mlflow

    expected = TASKS["ranks"].oracle(saved("ranks"))
    Path("model/README.md").write_text("---\nlicense: other\nlicense_name: own <b>|terms\n---\n")
    given = ("model.name=model", "optimization=onnx", "precision=fp32", "hardware=cpu")
    given += ("workload.workers=1", "workload.batch_size=2", "data.limit=32", "task=text-ranking")
    given += ("timing.processes=2", "timing.runs=2", "timing.warmup=0")
    result = run_here(one_job("workload=tune", *given))
    assert main(["export", "job/best.yaml", "--out", "out", "--register", "my ranker"]) == 0

    card = Path("out/README.md").read_text()
    assert f"{result.metrics['top1_agreement']:.1%}" in card
    assert result.environment["cpu_model"] in card
    assert "own &lt;b&gt;\\|terms" in card
    client, _ = mlflow_runs()
    version = client.get_model_version("my ranker", "1")
    assert client.get_run(version.run_id).data.tags["result_id"] == result.id
    pairs = TASKS["ranks"].inputs
    assert_same(mlflow.pyfunc.load_model(version.source).predict(pairs), expected)

    with served("out") as post:
        assert_same(post(inputs=pairs), expected)
        status, message = post(inputs=["a text alone"])
        assert (status, "takes pairs" in message) == (400, True)
        status, message = post(inputs=[["a", "b" * 2_000_000]])
        assert (status, "max_characters" in message, len(message) < 200) == (400, True, True)


@slow
def test_an_export_whose_answers_differ_fails_and_leaves_nothing(bert, monkeypatch, capsys):
    write = Code.write

    def damaged(self, folder):
        weights = make_bert(seed=1)
        weights.save_pretrained(folder.parent / "model")
        return write(self, folder)

    monkeypatch.setattr(Code, "write", damaged)
    given = config(f"model.name={bert}", "workload=encoder", "hardware=cpu")
    assert main(["export", given, "--out", "made/here"]) == 1
    assert "answers differ" in capsys.readouterr().err
    assert names_in("made") == []


@slow
def test_an_interrupted_export_leaves_no_folder(bert):
    given = config(f"model.name={bert}", "workload=encoder", "hardware=cpu")
    process = start("export", given, "--out", "made/here")
    eventually(lambda: any(Path("made").glob(".scratch-*/export/examples.json")), 120)
    process.terminate()
    process.communicate()
    assert (process.returncode, names_in("made")) == (130, [])


@pytest.mark.parametrize(
    ("overrides", "flags", "reason"),
    [
        ("model=distilgpt2", ["--out", "full"], "holds something already"),
        ("model=distilgpt2", ["--out", "job.yaml"], "holds something already"),
        ("model=distilgpt2", ["--out", "job.yaml/inside"], "Cannot write"),
        ("model=distilgpt2", ["--out", "new", "--register", "a/b"], "none of"),
        ("model=distilgpt2", ["--out", "new", "--register", "mine"], "needs the tune's run"),
        ("model=gpt_nano", ["--out", "new"], "random weights"),
        ("workload=sdpa", ["--out", "new"], "one encoder or generation job"),
        ("model=distilgpt2 optimization=vllm", ["--out", "new"], "is a server"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_a_model_loads(overrides, flags, reason, capsys):
    Path("full").mkdir()
    Path("full/.keep").write_text("mine")
    assert main(["export", config(overrides), *flags]) == 2
    assert reason in capsys.readouterr().err
    assert (names_in("."), names_in("full")) == (["full", "job.yaml"], [".keep"])


@pytest.mark.parametrize(
    "other",
    [
        {"label": "b", "score": 0.5},
        {"label": "a", "score": 0.502},
        {"label": "a", "score": float("nan")},
        {"label": "a"},
        [0.5],
    ],
)
def test_the_check_allows_only_rounding(other):
    own = {"label": "a", "score": 0.5}
    check.compare(["x", "y"], [own, np.float32([0.1])], [own | {"score": 0.50001}, [0.1]], "ours")
    with pytest.raises(JobError, match="differ"):
        check.compare(["x"], [own], [other], "ours")


@pytest.mark.parametrize("seed", range(12))
def test_sampling_without_torch_has_the_probabilities_of_transformers(seed):
    random = np.random.default_rng(seed)
    top_k, top_p = [None, 1, 7, 900][seed % 4], [None, 0.3, 0.9][seed % 3]
    logits, temperature = random.normal(0, 3, (4, 200)).astype("f4"), random.uniform(0.2, 2)
    scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(logits))
    scores = transformers.TopKLogitsWarper(top_k or 200)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p or 1.0)(None, scores)
    chances = stepping.chances(logits, Decoding(1, False, 1, True, top_k, top_p, temperature))
    expected = scores.softmax(1).numpy()
    assert chances / chances.sum(1, keepdims=True) == pytest.approx(expected, abs=1e-6)
