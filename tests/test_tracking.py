import contextlib
import http.client
import http.server
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from conftest import command, mlflow_runs, one_job, results, start
from omegaconf import OmegaConf

import runner
from runner.__main__ import main
from runner.errors import RefusedError
from runner.job import Tracking
from runner.result import Result, write_whole
from runner.tracking import store
from runner.tracking.tracker import Tracker
from runner.tracking.ui import _reserved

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


@pytest.mark.slow
def test_four_commands_that_start_together_make_one_database_with_four_runs():
    processes = [start(*STUNT) for _ in range(4)]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert not [text for text in errors if "MLflow" in text]
    logged = {run.data.tags["result_id"] for run in mlflow_runs()[1]}
    assert logged == {result["id"] for result in results()}
    assert len(logged) == 4


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_output_folder_may_have_any_name():
    done = command(*STUNT, "output_dir=my März 100%?#")
    assert "MLflow" not in done.stderr
    assert Path("my März 100%?#/mlflow.db").stat().st_size
    assert list(Path("my März 100%?#/mlartifacts").rglob("report.md"))
    assert {path.name for path in Path().iterdir()} == {"conf", "my März 100%?#", "turns"}


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_two_uis_that_start_together_get_a_port_each():
    with _reserved(None) as first, _reserved(None) as second:
        assert first != second
        with pytest.raises(RefusedError, match="is taken"), _reserved(second):
            pass
    with _reserved(second) as again:
        assert again == second


@pytest.mark.slow
def test_the_ui_serves_on_loopback_and_takes_runs_as_a_real_server(capfd):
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
        # Each of these requests fails once: after it has got through, and then before.
        for is_passed_on in (True, False):
            failures = {"experiments/get-by-name": 429, "experiments/create": 502}
            failures |= {"runs/create": 502, "runs/log-batch": 503, "runs/update": 500}
            with proxy(uri, failures, is_passed_on) as (flaky, _):
                given = (f"tracking.uri={flaky}", f"tracking.experiment=flaky {is_passed_on}")
                runner.run(*STUNT, "output_dir=other", *given)
            assert ("MLflow" in capfd.readouterr().err, failures) == (False, {})
            experiment = client.get_experiment_by_name(f"flaky {is_passed_on}").experiment_id
            (run,) = client.search_runs([experiment])
            assert (run.info.status, run.data.params["workload.name"]) == ("FINISHED", "stunt")
    assert not Path("other/mlflow.db").exists()
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(port))) != 0


@pytest.mark.slow
def test_the_printed_link_tells_the_runs_apart_and_charts_them_by_batch_size(page):
    command(*STUNT)
    command("-m", "workload=sdpa", "workload.batch_size=1,2", "timing.runs=2", "timing.warmup=0")
    page.set_default_timeout(90_000)
    with ui() as link:
        page.goto(link)
        for words in ("3 matching runs", "stunt eager fp32", "latency_p50_ms"):
            page.get_by_text(words).first.wait_for()
        name = page.get_by_text("sdpa eager fp32 batch_size=2").first
        assert name.evaluate("e => e.scrollWidth <= e.clientWidth")
        page.get_by_test_id("search-box").fill("params.`workload.name` = 'sdpa'")
        page.keyboard.press("Enter")
        page.get_by_text("2 matching runs").wait_for()
        page.goto(f"{link}&compareRunsMode=CHART")
        for words in ("workload.batch_size vs. items_per_s", "Model metrics"):
            page.get_by_text(words).first.wait_for()
        page.locator(".scatterlayer .point").nth(1).wait_for()


@pytest.mark.slow
def test_a_run_is_named_for_its_model_workload_back_end_and_precision_or_by_the_user():
    runner.run(*STUNT, "model=gpt2", "optimization=onnx", "seed=1,2")
    tags = ("tracking.tags={team:search}", "tracking.tags.version=1.10")
    runner.run(*STUNT, "tracking.run_name=März (${precision.name})", *tags)
    runner.run(*STUNT)
    runs = mlflow_runs()[1]
    assert {run.info.run_name for run in runs} == {
        *("gpt2 stunt onnx fp32 seed=1", "gpt2 stunt onnx fp32 seed=2"),
        *("März (fp32)", "stunt eager fp32"),
    }
    (tagged,) = (run.data.tags for run in runs if "team" in run.data.tags)
    assert (tagged["team"], tagged["version"]) == ("search", "1.10")


@pytest.mark.slow
def test_mlflows_variables_choose_the_experiment_and_the_parent_unless_a_key_does(monkeypatch):
    def last_run(*overrides):
        (result,) = runner.run(*STUNT, *overrides).id
        client = store.client(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
        names = {each.experiment_id: each.name for each in client.search_experiments()}
        (run,) = client.search_runs(list(names), f"tags.result_id = '{result}'")
        return names[run.info.experiment_id], run

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "rag")
    name, parent = last_run()
    assert (name, last_run("tracking.experiment=runner")[0]) == ("rag", "runner")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", parent.info.experiment_id)
    monkeypatch.setenv("MLFLOW_RUN_ID", parent.info.run_id)
    monkeypatch.setenv("MLFLOW_RUN_CONTEXT", '{"pipeline": "nightly"}')
    name, run = last_run()
    assert (name, run.data.tags["pipeline"]) == ("rag", "nightly")
    assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    assert main(["sync"]) == 0
    assert len(mlflow_runs()[1]) == 1


def test_a_wrong_experiment_id_is_no_outage_and_default_keeps_artifacts_at_home(capsys):
    runner.run(*STUNT, "tracking.experiment_id=99")
    assert "cannot be used: it has no experiment with the id 99" in capsys.readouterr().err
    assert main(["sync", "--experiment", "Default"]) == 0
    assert list(Path("outputs/mlartifacts").rglob("report.md")) and not Path("mlruns").exists()


def test_a_parent_in_another_experiment_is_pointed_out(monkeypatch, capsys):
    runner.run(*STUNT)
    (parent,) = mlflow_runs()[1]
    monkeypatch.setenv("MLFLOW_RUN_ID", parent.info.run_id)
    Tracker(Tracking(experiment="other"), Path("outputs")).connect()
    assert f"tracking.experiment_id={parent.info.experiment_id}." in capsys.readouterr().err


def test_databricks_with_a_relative_experiment_name_is_told_before_any_request(monkeypatch, capsys):
    monkeypatch.delattr(store, "client")
    Tracker(Tracking("databricks"), Path()).connect()
    assert "tracking.experiment=/Users/" in capsys.readouterr().err


def test_metrics_whose_names_mlflow_would_merge_or_refuse_are_all_kept():
    metrics = {"p95 (ms)@8": 1, "p95 (ms)#8": 2, "p95 _ms__8": 3, "/a//b": 4, "a@b": 5}
    Result(config=one_job().config(), metrics=metrics).save(Path("outputs/a/b/result.json"))
    assert main(["sync"]) == 0
    logged = mlflow_runs()[1][0].data.metrics
    assert sorted(logged.values()) == [1, 2, 3, 4, 5]
    assert (logged["p95 _ms__8"], logged["a_b"]) == (3, 5)


def test_sync_uploads_a_jobs_own_files_and_none_that_a_link_leads_out_to(capsys):
    Result(config=one_job().config()).save(Path("outputs/a/b/result.json"))
    for name in ("private/notes", "outputs/a/results.csv", "outputs/a/b/profile/side/trace.json"):
        write_whole(Path(name), name)
    for name in ("report.html", "b/worker.log", "b/profile/operators.csv"):
        Path("outputs/a", name).symlink_to(Path("private/notes").absolute())
    assert main(["sync"]) == 0
    (artifacts,) = Path("outputs/mlartifacts").glob("*/artifacts")
    uploaded = [str(path.relative_to(artifacts)) for path in artifacts.glob("*/**/*.*")]
    assert sorted(uploaded) == ["profile/side/trace.json", "sweep/results.csv"]
    assert not (artifacts / "worker.log").exists()
    assert capsys.readouterr().err.count("leads out of its folder") == 3


def test_a_moved_output_dir_keeps_its_artifacts_old_and_new():
    runner.run(*STUNT, "output_dir=old März")
    Path("old März").rename("outputs")
    runner.run(*STUNT)
    client, runs = mlflow_runs()
    for run in runs:
        assert Path(client.download_artifacts(run.info.run_id, "report.md")).read_text()
        assert Path(run.data.tags["folder"], "result.json").exists()
    assert (len(runs), Path("old März").exists()) == (2, False)


@pytest.mark.slow
def test_sync_from_a_read_only_folder_logs_all():
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace for a read-only folder")
    runner.run(*STUNT)
    team = f"sqlite:///{Path('team/mlflow.db').absolute()}"
    script = f"mount -o bind,ro outputs outputs && {sys.executable} -m runner sync --uri {team}"
    subprocess.run(["unshare", "-rm", "sh", "-c", script], check=True)
    client, (run,) = mlflow_runs(team)
    assert Path(client.download_artifacts(run.info.run_id, "report.md")).read_text()


@contextlib.contextmanager
def proxy(target=None, failures=None, is_passed_on=True):
    """Yields its address and the Authorization of each request, which it passes to `target`.

    `failures` gives a route's first request another status.
    """
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            seen.append(self.headers["Authorization"])
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            status, content = 403, b"{}"
            route = self.path.partition("?")[0].removeprefix("/api/2.0/mlflow/")
            failure = failures.pop(route, None) if failures else None
            if target and (is_passed_on or not failure):
                connection = http.client.HTTPConnection(target.removeprefix("http://"))
                connection.request(
                    self.command, self.path, body, {"Content-Type": "application/json"}
                )
                status, content = (response := connection.getresponse()).status, response.read()
            self.send_response(failure or status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_sync_sends_credentials_only_to_a_store_that_this_user_has_named(monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "my-t0ken")
    with proxy() as (uri, seen):
        theirs = Result(config=one_job(f"tracking.uri={uri}").config())
        theirs.save(Path("outputs/a/b/result.json"))
        assert (main(["sync"]), seen) == (1, [])
        assert "--uri" in capsys.readouterr().out
        runner.run(*STUNT, f"tracking.uri={uri}", "output_dir=mine")
        seen.clear()
        main(["sync"])
        assert set(seen) == {"Bearer my-t0ken"}


def test_someone_elses_store_cannot_send_credentials_to_its_own_artifact_server(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "my-t0ken")
    Result(config=one_job().config()).save(Path("outputs/a/b/result.json"))
    with proxy() as (uri, seen):
        theirs = store.client(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
        theirs.create_experiment("runner", artifact_location=f"{uri}/artifacts")
        assert (main(["sync"]), seen) == (1, [])
