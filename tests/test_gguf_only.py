"""A folder, a Hub repository or a path that has GGUF files, and no config or tokenizer."""

import contextlib
import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import transformers
from conftest import PROMPTS, agree, make_llama, make_tokenizer, one_job, predict, run_here
from serving import require_llama_server, result_of, save_llama

from runner.backends.server import gguf_file
from runner.errors import JobError
from runner.job import Model
from runner.models.checkpoint import Checkpoint
from runner.models.files import Files

SERVED = ("optimization=llama_cpp", "hardware.threads=1", "workload.new_tokens=6")
SPLIT = ("big/m-00001-of-00002.gguf", "big/m-00002-of-00002.gguf")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("models") / "llama", ("F32", "Q4_0"))


def repository(base, *names):
    """Each file is the F32 model, or a shard of it, unless it is named for Q4_0."""
    for name in names:
        (path := Path("repo", name)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(base.with_name("Q4_0.gguf" if "Q4_0" in name else "F32.gguf"), path)
    if SPLIT[0] in names:
        reader = gguf.GGUFReader(base.with_name("F32.gguf"))
        half = len(reader.tensors) // 2 + 1
        writer = gguf.GGUFWriter("repo/big/m.gguf", "llama", split_max_tensors=half)
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(key, field.contents(), *field.types)
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, tensor.data)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return "repo"


@pytest.mark.parametrize("name", ["repo", "repo/m.gguf", "split", "repo with a config"])
def test_the_config_tokenizer_and_template_come_from_the_file(base, name):
    repository(base, *(SPLIT if name == "split" else ["m.gguf", "mmproj-m.gguf"]))
    if name == "repo with a config":
        Path("repo/config.json").write_text('{"model_type": "llama"}')
    checkpoint = Checkpoint(Model(name if name.endswith(".gguf") else "repo"))
    tokenizer, original = checkpoint.tokenizer, transformers.AutoTokenizer.from_pretrained(base)
    assert (checkpoint.vocabulary, checkpoint.positions) == (320, 512)
    assert checkpoint.special_tokens.end_ids == [original.eos_token_id]
    assert tokenizer(PROMPTS)["input_ids"] == original(PROMPTS)["input_ids"]
    assert tokenizer.chat_template == original.chat_template


def test_special_tokens_keep_their_ids_however_they_are_spelled():
    from examples import save_gguf

    start = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"  # DeepSeek's
    original = make_tokenizer(bos_token=start)
    save_gguf.save(make_llama(vocab_size=321), original, "m.gguf", "F32", "gpt-2")
    tokenizer, text = Checkpoint(Model("m.gguf")).tokenizer, f"{start}Why?</s>"
    assert tokenizer.get_vocab() == original.get_vocab()
    assert (tokenizer.encode(text), tokenizer.bos_token_id) == (original.encode(text), 320)


def test_a_tokenizer_that_is_named_wins(base):
    tokenizer = Checkpoint(Model(repository(base, "m.gguf"), tokenizer=str(base))).tokenizer
    assert tokenizer.name_or_path == str(base)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("", f"has 3 GGUF models. Set model.file to one of: Q4_0.gguf, {SPLIT[0]}, m.gguf."),
        ("model.file=q4.gguf", "has no file 'q4.gguf'. Set model.file to one of: Q4_0.gguf, "),
        ("optimization=eager", "Use optimization=llama_cpp"),
        ("model.file=m.gguf workload=agreement", "baseline.model.name"),
        ("model.name=./none.gguf", "There is no file './none.gguf'"),
    ],
)
def test_what_is_missing_gets_one_message(base, keys, words):
    repository(base, "m.gguf", "Q4_0.gguf", *SPLIT, "mmproj-f16.gguf")
    program = () if "eager" in keys else ("optimization=llama_cpp", "optimization.command=echo")
    assert words in run_here(one_job("model.name=repo", *program, *keys.split())).error


@pytest.mark.parametrize("kept", [0, 3, 500, 50_000])
def test_a_download_that_was_cut_short_is_named(base, kept):
    Path("m.gguf").write_bytes(base.with_name("F32.gguf").read_bytes()[:kept])
    with pytest.raises(JobError, match="no whole GGUF file"):
        _ = Checkpoint(Model("m.gguf")).tokenizer


@pytest.mark.parametrize("name", ["repo", "repo/m.gguf"])
def test_the_version_follows_the_file_alone(base, name):
    repository(base, "m.gguf")
    before = Files(Model(name)).version
    Path("repo/notes.txt").touch()
    assert Files(Model(name)).version == before
    shutil.copy(base.with_name("Q4_0.gguf"), "repo/m.gguf")
    assert Files(Model(name)).version != before


@contextlib.contextmanager
def hub(folder, monkeypatch):
    """Serves one folder on loopback as the Hub does, and yields the names that were downloaded."""
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    downloads = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = urllib.parse.unquote(self.path.partition("/resolve/")[2].partition("/")[2])
            body = (folder / name).read_bytes() if name in names else b""
            if "/tree/" in self.path:
                listed = [{"type": "file", "path": own, "size": 1, "oid": "0"} for own in names]
                body = json.dumps(listed).encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(name.encode()).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            if self.command == "GET":
                downloads.extend([name] if name.endswith(".gguf") else [])
                self.wfile.write(body)

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield downloads
        server.shutdown()


def test_only_the_chosen_model_is_downloaded_and_it_then_works_offline(base, monkeypatch):
    folder = Path(repository(base, "m.gguf", "Q4_0.gguf", *SPLIT))
    (folder / ".gitattributes").write_text("*.gguf filter=lfs")
    named = ("model.name=some/model-GGUF", *SERVED, "optimization.command=echo")
    job = one_job(*named, f"model.file={SPLIT[0]}")
    with hub(folder, monkeypatch) as downloads:
        with pytest.raises(JobError, match="has 3 GGUF models"):
            gguf_file.of(one_job(*named))
        assert "llama_cpp" in run_here(one_job(named[0], "data.limit=1")).error
        assert run_here(one_job(*named, "model.file=m.gguf", "dry_run=true")).error is None
        assert downloads == []
        whole = gguf.GGUFReader(folder / "m.gguf").tensors
        assert gguf_file.of(job).weights_bytes == sum(tensor.n_bytes for tensor in whole)
        assert downloads == list(SPLIT)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        checkpoint = Checkpoint(job.model)
        assert (checkpoint.revision, checkpoint.special_tokens.end_ids) == ("a" * 40, [1])


@pytest.mark.slow
def test_it_generates_and_agrees_as_with_its_checkpoint_beside_it(base):
    require_llama_server()
    repository(base, "Q4_0.gguf", *SPLIT)
    prompts = [PROMPTS[0], [{"role": "user", "content": PROMPTS[1]}]]
    free = ("workload.new_tokens=6", "workload.fixed_length=false")
    expected = predict(one_job(f"model.name={base}", "hardware=cpu", *free), prompts)
    assert predict(one_job(f"model.file=repo/{SPLIT[0]}", *SERVED, *free), prompts) == expected
    given = (*SERVED, "data.limit=6")
    alone = agree("repo", base, "model.file=Q4_0.gguf", *given)
    beside = agree(base, base, "model.file=repo/Q4_0.gguf", *given)
    for name in ("top1_agreement", "kl_top20_mean", "exact_match_rate"):
        assert alone.metrics[name] == pytest.approx(beside.metrics[name])
    assert 0 < alone.metrics["top1_agreement"] < 1
    assert alone.observed["gguf_file"] == "Q4_0.gguf"


@pytest.mark.slow
def test_a_load_test_makes_its_prompts_with_the_files_tokenizer(base):
    require_llama_server()
    given = ("workload=load_test", "workload.requests=2", "workload.input_tokens=20")
    result = result_of(*given, *SERVED, f"model.name={repository(base, 'Q4_0.gguf')}")
    assert (result.error, result.metrics["input_tokens"]) == (None, 40)
    assert 4.5 < result.metrics["bits_per_weight"] < 8.5
