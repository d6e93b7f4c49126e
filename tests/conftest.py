"""Tiny real models, and two ways to run a job: in this process, and as a command."""

import functools
import gc
import json
import os
import re
import shutil
import signal
import string
import subprocess
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

from runner import session
from runner.backends.base import open_backend
from runner.channel import Alone
from runner.config import options
from runner.config.compose import compose_jobs
from runner.execution import workers
from runner.inputs import spool
from runner.session import Session

ROOT = Path(__file__).parent.parent
PROMPTS = (ROOT / "runner/inputs/prompts.txt").read_text().splitlines()
ANIMALS = ["tabby, tabby cat", "dog", "sea lion", *(f"bird {n}" for n in range(13))]
QUICK = ("workload.new_tokens=4", "timing.runs=2", "timing.warmup=0")
# What the tests marked `cuda` run on. `make test-cuda DEVICE=cpu` rehearses them with no GPU.
DEVICE = os.environ.get("RUNNER_TEST_DEVICE", "cuda")

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Two test processes run at once.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("USE_HUB_KERNELS", None)
if find_spec("hypothesis"):  # the CUDA tests run without it
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, max_examples=60, deadline=None, database=None
    )
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def pytest_runtest_teardown():
    """A job collects garbage before it measures memory, and would go through all the libraries."""
    gc.collect()
    gc.freeze()


def require(*libraries):
    if missing := [name for name in libraries if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def require_backend(name):
    """Skips, by the name of what is missing, where this back end cannot run on DEVICE."""
    if name in ("compile", "native"):
        require(*["triton"] if (name, DEVICE) == ("compile", "cuda") else [])
        if not shutil.which(os.environ.get("CXX", "g++")):
            pytest.skip("needs g++")
    elif name == "onnx":
        require("onnx", "onnx_ir", "onnxruntime")
        providers = pytest.importorskip("onnxruntime").get_available_providers()
        if DEVICE == "cuda" and "CUDAExecutionProvider" not in providers:
            pytest.skip("needs onnxruntime-gpu")
    elif name == "ctranslate2":
        require("ctranslate2")
    elif name == "openvino":
        require("openvino", "nncf")
    elif name == "optimum" and not (ROOT / ".venv-optimum/.installed").exists():
        require("optimum")


def make_tokenizer(size=320, **special):
    learned = tokenizers.ByteLevelBPETokenizer()
    learned.train_from_iterator(
        PROMPTS, vocab_size=size, special_tokens=["<pad>", "</s>"], show_progress=False
    )
    core = tokenizers.Tokenizer.from_str(learned.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", **special)


def make_wordpiece():
    """As BERT's: with start, end, mask and unknown tokens."""
    words = Counter(re.findall(r"\w+|\S", " ".join(PROMPTS).lower()))
    pieces = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = list(dict.fromkeys([*special, *pieces, *(w for w, _ in words.most_common())]))
    return transformers.BertTokenizer({token: i for i, token in enumerate(vocabulary[:320])})


def make_gpt(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 320, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 1024}
    # Large weights make varied text; small ones repeat one token.
    rest = {"bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.3}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | rest | changes))


def make_t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "d_model": 64, "d_ff": 128, "d_kv": 32, "num_heads": 2}
    config = transformers.T5Config(
        **sizes, num_layers=2, decoder_start_token_id=0, initializer_factor=4.0
    )
    return transformers.T5ForConditionalGeneration(config)


def make_llama(kind="Llama", **changes):
    """With grouped-query attention and rotary positions."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "eos_token_id": 1}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(
        **sizes | layers | changes, initializer_range=0.3
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def make_bart():
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "d_model": 32, "encoder_layers": 1, "decoder_layers": 2}
    config = transformers.BartConfig(**sizes, encoder_ffn_dim=32, decoder_ffn_dim=32, init_std=0.5)
    return transformers.BartForConditionalGeneration(config)


def make_bert(seed=0, head="SequenceClassification", **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    labels = {"id2label": {0: "bad", 1: "fair", 2: "good"}}
    config = transformers.BertConfig(**sizes | layers | labels | changes)
    return getattr(transformers, f"BertFor{head}")(config)


def make_vit(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "image_size": 32, "patch_size": 8}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    labels = {"id2label": dict(enumerate(ANIMALS))}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes | layers | labels | changes)
    )


def make_resnet():
    torch.manual_seed(0)
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(ANIMALS)))
    return transformers.ResNetForImageClassification(config).eval()


def trained(model):
    """A fresh model's biases are zeros and its norms ones, which would hide their loss."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn(parameter.shape)
    return model.eval()


def save_image_model(folder, model):
    model.save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))
    return Path(folder).absolute()


def make_whisper():
    """With the real vocabulary's layout: texts, the end, steering tokens and timestamps."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.5}
    layers = {"encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 16}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    ids = {"eos_token_id": 50257, "pad_token_id": 50257, "decoder_start_token_id": 50258}
    config = transformers.WhisperConfig(**sizes | layers | heads | ids)
    model = transformers.WhisperForConditionalGeneration(config)
    model.proj_out.weight.data[50257] = torch.randn(32) * 1.5  # so that some texts end
    return model


def save_whisper(folder, model, **changes):
    steering = ["endoftext", "startoftranscript", "en", "de", "fr", *(f"l{n}" for n in range(96))]
    steering += ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
    words = [*(f"w{index}" for index in range(50257)), *(f"<|{name}|>" for name in steering)]
    words[50256] = ""  # by this token, CTranslate2 tells a multilingual model
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<|endoftext|>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=words[50257])
    save(folder, model, tokenizer)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    settings = {"eos_token_id": 50257, "pad_token_id": 50257, "decoder_start_token_id": 50258}
    settings |= {"no_timestamps_token_id": 50363, "max_initial_timestamp_index": 50}
    settings |= {
        "suppress_tokens": [1, 2, *range(50258, 50363)],
        "begin_suppress_tokens": [220, 50257],
    }
    settings |= {"lang_to_id": {words[index]: index for index in range(50259, 50262)}}
    settings |= {"task_to_id": {"transcribe": 50359, "translate": 50358}, "is_multilingual": True}
    settings |= {"forced_decoder_ids": [[1, None], [2, 50359]], "max_length": 16}
    (Path(folder) / "generation_config.json").write_text(json.dumps(settings | changes))
    return Path(folder).absolute()


def save(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    """Like GPT-2, it has no pad token."""
    return save(tmp_path_factory.mktemp("models") / "tiny-gpt", make_gpt())


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny-t5"
    return save(folder, make_t5(), make_tokenizer(pad_token="<pad>"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save(tmp_path_factory.mktemp("models") / "tiny-bert", make_bert())


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["RUNNER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Or the test processes would wait for each other, and for the machine's real jobs.
    os.environ["RUNNER_LOCKS"] = str(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores SIGINT, and so would each command that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def one_job(*overrides):
    (job,) = compose_jobs(overrides)
    return job


def channel_for(job):
    channel = Alone()
    channel.scratch = Path.cwd()
    spool.write(job, channel.scratch)
    return channel


def call(function, job, **arguments):
    """Runs a worker's function here, which saves a fresh process's seconds of imports."""
    return function(job, channel_for(job), **arguments)


class Here(Session):
    """Runs a job's workers in this process, one after another."""

    @functools.cached_property
    def channel(self):
        """One for all calls, since a tune's trials keep their model, and it keeps its channel."""
        return Alone()

    def call_sides(self, jobs, function, stage="", light=False, **arguments):
        torch.compiler.reset()  # a fresh process has compiled nothing
        self.channel.scratch = self.scratch
        return {name: function(job, self.channel, **arguments) for name, job in jobs.items()}


def run_here(job):
    """Returns the job's result as `run_job` does, but with no fresh process."""
    with mock.patch.object(session, "Session", Here):
        return session.run_job(job, Path("job"))


def agree(model, baseline, *overrides):
    usual = (
        "workload=agreement",
        "hardware=cpu",
        "timing.processes=1",
        "timing.runs=1",
        "timing.warmup=0",
    )
    usual += ("workload.timed_items=2", "workload.timed_tokens=2")
    return run_here(
        one_job(f"model.name={model}", f"baseline.model.name={baseline}", *usual, *overrides)
    )


def predict(job, texts):
    """Returns what `runner.load` would, but from this process."""
    workload, harness = job.workload, open_backend(job, channel_for(job))
    workload.load_task(harness)
    harness.load()
    answers = workload.predict(harness, list(texts))
    return [answers[index] for index in range(len(answers))]


def eventually(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def exports_here(monkeypatch):
    """Saves each export the seconds that a fresh process takes."""

    def here(job, channel, function, **arguments):
        return vars(function(job, channel, **arguments))

    monkeypatch.setattr(workers, "call_from_worker", here)


def start(*arguments, python=sys.executable, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [python, "-m", "runner", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": path} | variables,
    )


def command(*arguments, **settings):
    process = start(*arguments, **settings)
    out, err = process.communicate(timeout=900)
    assert "Traceback" not in err
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def results(folder="outputs"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).rglob("result.json"))]


def mlflow_runs(uri=None):
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    experiment = client.get_experiment_by_name("runner").experiment_id
    return client, client.search_runs([experiment], order_by=["start_time"])


@pytest.fixture
def stunt(own_folder):
    """Adds workload=stunt, as a user adds a workload. It needs no torch, so it starts at once."""
    Path("conf/workload").mkdir(parents=True)
    Path("conf/workload/stunt.yaml").write_text("_target_: stunts.Stunt\nact: work\nnote: ''\n")


def install_example(name):
    """A folder that holds the example package as pip would install it, for PYTHONPATH."""
    site = Path("site").absolute()
    (info := site / f"{name}-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[runner.config]\nown = {name}\n")
    (site / name).symlink_to(ROOT / "examples" / name / name)
    return site


@pytest.fixture
def importable():
    """Adds folders to sys.path. monkeypatch would also undo what ONNX Runtime adds to it."""
    added = []
    yield lambda folder: [added.append(str(folder)), sys.path.append(str(folder))]
    sys.path[:] = [path for path in sys.path if path not in added]


@pytest.fixture
def plugin(monkeypatch, importable):
    """Installs examples/my_plugin for this process and those that it starts."""
    importable(site := install_example("my_plugin"))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    options._packages.cache_clear()
    yield
    options._packages.cache_clear()


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "This test needs Chromium on the PATH."
    with sync_playwright() as playwright:
        # Nothing but loopback resolves, so a page that needs the network fails.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=program, args=[rules])
        yield browser.new_page(viewport={"width": 1700, "height": 900})
        browser.close()
