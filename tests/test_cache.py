"""The cache's bound, and `runner cache`."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import runner
from runner.__main__ import main
from runner.system import cache

MB = 10**6


@pytest.fixture(autouse=True)
def root(own_folder, monkeypatch):
    monkeypatch.setenv("RUNNER_CACHE", str(Path("cache").absolute()))
    monkeypatch.setenv("RUNNER_CACHE_LIMIT", "3.5MB")
    return Path("cache")


def use(model, size_mb=1):
    """As a worker does, which then ends."""

    def make(folder):
        with (folder / "weights").open("wb") as file:
            file.truncate(size_mb * MB)

    folder = cache.entry("onnx", model, make, model)
    cache._held.pop(folder).close()
    for note in folder.parent.glob("*.used"):  # a second passes
        os.utime(note, (note.stat().st_mtime - 1,) * 2)
    return folder


def cached():
    return [entry.model for entry in cache.entries()]


@contextlib.contextmanager
def other_process(statement):
    script = f"from runner.system import cache\n{statement}\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline()
        yield
        process.kill()


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from("abcde"), max_size=12))
def test_the_cache_holds_the_most_recently_used_entries_that_fit(models):
    cache.trim(0)
    for model in models:
        assert use(model).joinpath("weights").stat().st_size == MB
    assert cached()[::-1] == list(dict.fromkeys(models[::-1]))[:3]


def test_an_entry_over_the_limit_serves_its_command_and_goes_at_the_end():
    with cache.bounded():
        use("small")
        assert use("large", 5).exists()
        assert cached() == ["large"]
    assert cached() == []


def test_what_a_live_process_holds_stays_and_goes_once_it_is_killed(root, capsys):
    use("held")
    holds = "cache.entry('onnx', 'held', None, 'held'); cache.claim(cache.root() / 'inductor')"
    with other_process(holds):
        use("large", 5)
        assert main(["cache", "--clear"]) == 0
        assert sorted(cached()) == ["", "held"]
        assert "in use" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert (cached(), (root / "inductor").exists()) == ([], False)


@pytest.mark.slow
def test_a_loaded_models_conversion_is_listed_and_outlasts_a_clear(bert, capsys):
    Path("best.yaml").write_text(
        "defaults: [{override /workload: encoder}, {override /optimization: onnx}]\n"
        f"model: {{name: {bert}}}"
    )
    with runner.load("best.yaml") as predict:
        before = predict(["Some text"])
        assert main(["cache", "--clear"]) == 0
        assert str(bert) in capsys.readouterr().out
        assert predict(["Some text"]) == before
    assert main(["cache", "--clear"]) == 0
    assert cached() == []


def test_what_a_running_job_has_used_stays_between_its_workers():
    use("before")
    with other_process("(job := cache.running_job()).__enter__()"):
        use("during").with_suffix(".used").touch()
        cache.trim(0)
        assert cached() == ["during"]
    cache.trim(0)
    assert cached() == []


def test_the_list_names_each_model_with_its_size_and_shows_no_control_character(capsys):
    use("someone/bert", 2), use("odd\x1b[2J")
    assert main(["cache"]) == 0
    _, newest, oldest, total = capsys.readouterr().out.splitlines()
    assert (oldest.split()[:2], oldest.split()[-2:]) == (["1.9", "MiB"], ["onnx", "someone/bert"])
    assert newest.isprintable()
    assert "holds 2.9 MiB" in total


def test_an_approval_counts_only_if_this_user_wrote_it(monkeypatch):
    cache.approve("named-stores", "http://ours")
    assert cache.is_approved("named-stores", "http://ours")
    other_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_user)
    cache.approve("named-stores", "http://planted")  # under their name, but the file is ours
    assert not cache.is_approved("named-stores", "http://planted")


def test_clearing_removes_only_what_runner_has_made(root):
    entry, theirs = use("ours"), Path("elsewhere/file").absolute()
    names = ["trusted/a", "named-stores/b", "notes.txt", "onnx/mine/model.onnx", "inductor/c"]
    names += [f"onnx/{'a' * 24}/key.json", f"onnx/{'b' * 24}/x", f"onnx/{'c' * 24}.partial/x"]
    kept = [theirs, *(root / name for name in names)]
    left_by_a_kill = root / "onnx" / f"{'d' * 24}.partial" / "weights"
    for path in (*kept, left_by_a_kill, root / "onnx" / f"{'d' * 24}.lock"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (entry / "link").symlink_to(theirs.parent)
    (root / "onnx" / ("e" * 24)).symlink_to(theirs.parent)
    assert main(["cache", "--clear"]) == 0
    assert [path for path in kept if not path.exists()] == []
    assert not entry.exists() and not left_by_a_kill.parent.exists()


@pytest.mark.parametrize("arguments", ["cache", "workload=sdpa"])
def test_a_limit_that_is_no_size_is_refused_before_any_job(arguments, monkeypatch, capsys):
    monkeypatch.setenv("RUNNER_CACHE_LIMIT", "20")
    assert main([arguments]) == 2
    assert "RUNNER_CACHE_LIMIT must be a size such as 2GiB" in capsys.readouterr().err
    assert not Path("outputs").exists()
