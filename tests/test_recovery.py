"""A damaged cache, a closed pipe, a killed writer, no network, and an agreement's disk use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    QUICK,
    agree,
    call,
    command,
    make_gpt,
    mlflow_runs,
    one_job,
    results,
    run_here,
    save,
    start,
)

import runner
from runner.errors import RefusedError
from runner.inputs import source
from runner.system import cache
from runner.workloads import inference
from runner.workloads.sketch import Sketch

STUNT = ("workload=stunt", "timing.runs=2", "timing.warmup=0")
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:9]),
    "deleted": Path.unlink,
    "overwritten": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("name", ["inner/weights", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_entry_is_made_again_and_a_copied_one_is_not(damage, name, monkeypatch):
    made = []

    def make(folder):
        made.append((folder / "inner").mkdir())
        (folder / "inner/weights").write_text("0123456789")

    monkeypatch.setenv("RUNNER_CACHE", "first")
    cache.entry("kind", "key", make)
    monkeypatch.setenv("RUNNER_CACHE", shutil.copytree("first", "copy", copy_function=shutil.copy))
    folder = cache.entry("kind", "key", make)
    assert len(made) == 1
    os.utime(folder / "inner/weights", (0, 0))
    cache.entry("kind", "key", make)
    DAMAGE[damage](folder / name)
    assert (cache.entry("kind", "key", make) / "inner/weights").read_text() == "0123456789"
    assert len(made) == 2


def test_a_job_exports_again_where_its_onnx_file_is_truncated(bert, exports_here, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", "cache")
    given = ("workload=encoder", "optimization=onnx", "hardware=cpu", "data.limit=4")
    job = one_job(f"model.name={bert}", *given, *QUICK[1:])
    first = call(inference.measure, job)
    DAMAGE["truncated"](next(Path("cache").rglob("model.onnx")))
    second = call(inference.measure, job)
    assert ("export_s" in second.metrics, second.outputs) == (True, first.outputs)


def test_a_claim_keeps_sound_files_and_those_of_a_process_that_is_still_there():
    def after_a_new_claim():
        cache.claim.__wrapped__(folder).close()
        return sorted(path.name for path in folder.glob("*.so"))

    folder = Path("shared")
    with cache.claim.__wrapped__(folder):
        (folder / "a.so").write_text("0123456789")
        (folder / "b.so").write_text("0123456789")
        cache.record(folder)
        (folder / "half.so").write_text("01")
        assert after_a_new_claim() == ["a.so", "b.so", "half.so"]
    assert after_a_new_claim() == ["a.so", "b.so"]
    DAMAGE["truncated"](folder / "a.so")
    assert after_a_new_claim() == []


@pytest.mark.slow
def test_damaged_compiled_code_is_compiled_again_and_sound_code_is_not(bert):
    def run():
        given = ("workload=encoder", "optimization=compile", "hardware=cpu", "data.limit=1")
        done = command(f"model.name={bert}", *given, *QUICK[1:], RUNNER_CACHE="cache")
        assert done.returncode == 0, done.stderr
        return {path: path.stat().st_mtime_ns for path in Path("cache/inductor").rglob("*.so")}

    built = run()
    assert built
    assert run() == built
    for path in built:
        DAMAGE["truncated"](path)
    assert all(path.stat().st_size > 1000 for path in run())
    assert len({str(result["outputs"]) for result in results()}) == 1


@pytest.mark.slow
def test_closed_pipes_stop_no_sweep(stunt):
    process = start("-m", *STUNT, "seed=1,2")
    process.stdout.close()
    process.stderr.readline()
    process.stderr.close()
    assert process.wait(timeout=300) == 0
    assert len(results()) == len(mlflow_runs()[1]) == 2


@pytest.mark.slow
def test_a_resume_removes_what_a_killed_writer_left(stunt):
    script = (
        "import os, pathlib, runner.result\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "runner.result.write_whole(pathlib.Path('outputs/command/001-job/result.json'), '{}')"
    )
    subprocess.run([sys.executable, "-c", script])
    Path("outputs/.mlflow.db.0a1b.partial-journal").touch()
    Path("outputs/notes.partial").touch()
    assert len(list(Path("outputs").rglob("*.partial*"))) == 3
    runner.run(*STUNT, "resume=true")
    assert list(Path("outputs").rglob("*.partial*")) == [Path("outputs/notes.partial")]


def test_offline_mode_is_named_where_a_model_is_not_cached(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = run_here(one_job("model.name=nobody/nothing"))
    assert (result.status, "HF_HUB_OFFLINE" in result.error) == ("failed", True)


@pytest.mark.parametrize("ending", [b"\n", b"\r", b"\r\n"])
def test_too_many_lines_are_refused_before_any_is_parsed(ending, monkeypatch):
    Path("most.txt").write_bytes((b"a" + ending) * 20_000_000)
    source.check_whole(Path("most.txt"))
    Path("more.txt").write_bytes((b"a" + ending) * 20_000_001)
    monkeypatch.delattr(source, "lines")
    with pytest.raises(RefusedError, match="20,000,000 lines"):
        one_job("data.path=more.txt")


@pytest.mark.parametrize("noise", [0.001, 0.1, 1])
@pytest.mark.parametrize("spread", [0.3, 2, 5])  # from nearly flat to a trained model's
@pytest.mark.parametrize("vocabulary", [300, 20_000])
def test_a_sketch_gives_top_1_exactly_and_kl_within_1_percent(vocabulary, spread, noise):
    random = np.random.default_rng(0)
    old = (spread * random.standard_normal((400, vocabulary))).astype("f4")
    new = (old + noise * random.standard_normal(old.shape) + 3).astype("f4")
    p, q = (torch.tensor(logits).double().log_softmax(1) for logits in (old, new))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    figures = Sketch.of(old).divergence(new)
    assert figures["kl_mean"] == pytest.approx(float(kl), rel=0.015 if spread < 1 else 0.01)
    assert figures["top1_matches"] == (p.argmax(1) == q.argmax(1)).sum()


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_128_tokens_predict_the_misses_of_100_000(noise):
    random = np.random.default_rng(0)
    old = (4 * random.standard_normal((100_000, 50))).astype("f4")
    new = (old + noise * random.standard_normal(old.shape)).astype("f4")
    missed = (old.argmax(1) != new.argmax(1)).mean()
    parts = zip(np.split(old[:2560], 20), np.split(new[:2560], 20), strict=True)
    guesses = np.array([Sketch.of(a).divergence(b)["expected_misses"] / 128 for a, b in parts])
    assert guesses.mean() == pytest.approx(missed, rel=0.25)
    assert missed / 2 < guesses.min() < guesses.max() < 2 * missed


def test_a_sketch_takes_ties_masks_and_padded_vocabularies():
    old = np.random.default_rng(0).standard_normal((3, 2000)).astype("f4")
    old[0], old[1, 1:], old[:, 1990:] = 0, -np.inf, -np.inf
    padded = np.pad(old, ((0, 0), (0, 48)))
    for same in (old, old[:, :1990], padded):
        none = {"kl_mean": 0, "expected_misses": 0, "difference": 0}
        assert Sketch.of(old).divergence(same) == {"tokens": 3, "top1_matches": 3} | none


def test_an_agreements_disk_use_does_not_grow_with_the_vocabulary(monkeypatch):
    sizes, remove = [], shutil.rmtree

    def weigh(folder, **options):
        sizes.append(sum(path.stat().st_size for path in Path(folder).glob("sketches-*")))
        remove(folder, **options)

    models = [save(f"model{size}", make_gpt(vocab_size=size)) for size in (1000, 30_000)]
    monkeypatch.setattr(shutil, "rmtree", weigh)
    for model in models:
        fixed = ("workload.fixed_length=true", "workload.new_tokens=64", "data.limit=1")
        assert agree(model, model, *fixed).metrics["compared_tokens"] == 64
    assert 0 < sizes[0] == sizes[1] < 500e6 / 1000
