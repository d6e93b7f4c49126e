"""What cannot fit in the memory or on the disk is refused before its download or conversion."""

import collections
import json
import shutil
from pathlib import Path

import pytest
from conftest import QUICK, make_llama, one_job, run_here, save
from test_gguf_only import hub

from runner.errors import JobError
from runner.job import Model
from runner.models.files import Files
from runner.system import machine

pytestmark = pytest.mark.usefixtures("exports_here")
GIB = 2**30
LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
LLAMA_7B |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}


def with_free_disk(monkeypatch, free):
    usage = collections.namedtuple("usage", "total used free")(free, 0, free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize(
    ("given", "memory", "disk", "status", "words"),
    [
        ("onnx", 8, 99, "oom", ["24.1 GiB of memory, and 8.0", "precision=int8, its layers"]),
        ("onnx dry_run=true", 5, 99, "oom", ["precision=int4, its layers take about 3.8 GiB"]),
        ("native precision=int4", 2, 99, "oom", ["3.0 GiB of memory", "Use a smaller model."]),
        ("native precision=int4", 8, 5, "failed", ["6.0 GiB on the disk", "RUNNER_CACHE"]),
        ("ctranslate2 precision=int8", 16, 99, "oom", ["in FP32 needs", "layer by layer"]),
        ("native precision=int4 precision.rounding=nearest", 8, 5, "failed", ["no PyTorch"]),
    ],
)
def test_a_conversion_says_what_it_lacks_before_it_looks_for_weights(
    given, memory, disk, status, words, monkeypatch
):
    folder = save(Path("model"), make_llama())
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | LLAMA_7B))
    monkeypatch.setattr(machine, "available_bytes", lambda: memory * GIB)
    with_free_disk(monkeypatch, disk * GIB)
    overrides = f"model.name=model hardware=cpu data.limit=1 optimization={given}".split()
    result = run_here(one_job(*overrides, *QUICK))
    assert result.status == status, result.error
    assert all(word in result.error for word in words), result.error


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_download_with_no_room_fetches_no_weights(shard_size, monkeypatch):
    make_llama().save_pretrained("model", max_shard_size=shard_size)
    total = sum(path.stat().st_size for path in Path("model").glob("*.safetensors"))
    with hub(Path("model"), monkeypatch):
        files = Files(Model("some/model"))
        assert not files.has_weights
        with_free_disk(monkeypatch, total // 2)
        with pytest.raises(JobError, match="point HF_HOME at a larger disk"):
            files.fetch_weights()
        assert not list(Path("hub").rglob("*.safetensors"))
        with_free_disk(monkeypatch, total)
        assert files.fetch_weights() and files.has_weights
        with_free_disk(monkeypatch, 0)
        assert files.fetch_weights()
