import contextlib
import re
import socket
import time
from pathlib import Path

import pytest
from conftest import command, mlflow_runs, results, start
from omegaconf import OmegaConf

from runner.job import Tracking
from runner.tracking.tracker import Tracker

pytestmark = pytest.mark.usefixtures("stunt")
STUNT = ("workload=stunt", "timing.runs=3")


@contextlib.contextmanager
def ui(*arguments):
    server = start("ui", *arguments)
    try:
        yield server.stdout.readline().strip()
    finally:
        server.terminate()
        server.communicate(timeout=30)


def test_four_commands_that_start_together_make_one_database_with_four_runs():
    processes = [start(*STUNT) for _ in range(4)]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert not [text for text in errors if "MLflow" in text]
    logged = {run.data.tags["result_id"] for run in mlflow_runs()[1]}
    assert logged == {result["id"] for result in results()}
    assert len(logged) == 4


def test_a_long_value_is_logged_and_whole_in_the_config_where_text_stays_text():
    note = "${oc.env:HOME}" + "x" * 7000
    assert command(*STUNT, f"workload.note='\\{note}'").returncode == 0
    client, (run,) = mlflow_runs()
    assert run.data.params["workload.note"] == note[:6000]
    assert run.data.metrics == pytest.approx(results()[0]["metrics"])
    folder = Path(client.download_artifacts(run.info.run_id, ""))
    assert OmegaConf.load(folder / "config.yaml").workload.note == note
    assert {"report.md", "outputs.json", "environment.json"} < {p.name for p in folder.iterdir()}
    assert {path.name for path in Path().iterdir()} == {"conf", "outputs", "turns"}


def test_an_output_folder_may_have_any_name():
    done = command(*STUNT, "output_dir=my März 100%?#")
    assert "MLflow" not in done.stderr
    assert Path("my März 100%?#/mlflow.db").stat().st_size
    assert list(Path("my März 100%?#/mlartifacts").rglob("report.md"))
    assert {path.name for path in Path().iterdir()} == {"conf", "my März 100%?#", "turns"}


def test_a_server_that_never_answers_gives_a_message_within_15_s(capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        began = time.monotonic()
        Tracker(Tracking(f"http://127.0.0.1:{silent.getsockname()[1]}"), Path()).connect()
    assert time.monotonic() - began < 15
    assert "is not available" in capsys.readouterr().err


def test_a_damaged_database_costs_no_measurement():
    Path("outputs").mkdir()
    Path("outputs/mlflow.db").write_text("not a database" * 100)
    done = command(*STUNT)
    assert (done.returncode, results()[0]["status"]) == (0, "ok")
    assert "MLflow" in done.stderr


def test_a_server_that_is_down_costs_no_measurement_and_secrets_are_nowhere():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:s3cret@pw@127.0.0.1:{closed.getsockname()[1]}/?token=query-s3cret"
        done = command(
            "-m", *STUNT, "workload.act=work,leak", f"tracking.uri={uri}", HF_TOKEN="hf_s3cret"
        )
    assert [result["status"] for result in results()] == ["ok", "failed"]
    assert done.stderr.count("is not available") == 1
    written = [path.read_text() for path in Path("outputs").rglob("*") if path.is_file()]
    assert "s3cret" not in "".join([done.stdout, done.stderr, *written])


def test_the_ui_serves_on_loopback_and_takes_runs_as_a_real_server():
    assert command("ui").returncode == 2
    command(*STUNT)
    with ui() as link:
        uri, port = re.match(r"(http://127\.0\.0\.1:(\d+))/#/experiments/1/runs", link).groups()
        assert "taken" in command("ui", "--port", port).stderr
        login = uri.replace("://", "://me:s3cret-word@")
        done = command(*STUNT, "output_dir=other", f"tracking.uri={login}")
        assert "MLflow" not in done.stderr
        client, runs = mlflow_runs(uri)
        assert len(runs) == 2
        assert "s3cret" not in str(runs)
        assert "report.md" in [file.path for file in client.list_artifacts(runs[1].info.run_id)]
    assert not Path("other/mlflow.db").exists()
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(port))) != 0


@pytest.mark.slow
def test_the_printed_link_opens_on_the_runs_in_a_browser(page):
    command("-m", *STUNT, "precision=fp32,bf16")
    with ui() as link:
        page.goto(link)
        for words in ("- fp32", "- bf16", "latency_p50_ms"):
            page.get_by_text(words).first.wait_for(timeout=90_000)
        assert page.get_by_text("2 matching runs").is_visible()
