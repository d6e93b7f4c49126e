"""Serves the MLflow UI on loopback, and prints a link that opens on the latest runs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import RefusedError, one_line
from runner.metric import BUILT_IN
from runner.system.progress import say, show
from runner.tracking import relocate, store

_HOST, _DEFAULT_PORT, _START_S = "127.0.0.1", 5000, 120
_VIEW, _MAX_RUNS, _CHARACTER_PX = "runner", 100, 7
_BATCH_SIZE, _THROUGHPUTS = "workload.batch_size", ("output_tokens_per_s", "items_per_s")
_COLUMNS = {
    "metrics": (
        *("latency_p50_ms", *_THROUGHPUTS, "peak_rss_bytes"),
        *("speedup", "top1_agreement", "max_batch_size", "loss_last"),
        *("score", "cost_per_million_output_tokens", "cost_per_thousand_items"),
    ),
    "params": ("precision.name", "optimization.name", _BATCH_SIZE),
    "tags": ("status",),
}


def serve(output_dir: Path, port: int | None, uri: str = "") -> int:
    """Serves the store of `uri` if that is a SQLite one, and else the embedded one."""
    database = store.database(output_dir, uri)
    if not database.is_file():
        raise RefusedError(
            f"There is no {database}. Run a job first, or pass --output-dir. "
            "Runs that went to a tracking server are in that server's UI."
        )
    with _reserved(port) as free:
        return _serve(database, free)


def _serve(database: Path, port: int) -> int:
    uri = store.sqlite_uri(database)
    say("Starting MLflow...")
    page, log = first_page(database), database.with_name("mlflow-ui.log")
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri]
    command += ["--host", _HOST, "--port", str(port), "--workers", "1"]
    command += ["--artifacts-destination", str(database.with_name(store.ARTIFACTS))]
    # Its job runners would take 2 GB, and serve nothing that is used here.
    variables = os.environ | store.NO_TELEMETRY | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=variables, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        if _wait_until_up(server, f"http://{_HOST}:{port}/health"):
            show(f"http://{_HOST}:{port}/{page}")
            say("Open that link. Ctrl-C stops the server.")
            server.wait()
        say(f"Error: MLflow has stopped. See {log}.")
        return 1
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def first_page(database: Path) -> str:
    """Returns the URL fragment of the latest experiment's runs, which MLflow's home page omits."""
    try:
        relocate.follow(database, database.with_name(store.ARTIFACTS))
        client = store.client(store.sqlite_uri(database))
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        runs = client.search_runs(experiments, order_by=["start_time DESC"], max_results=_MAX_RUNS)
        if not runs:
            return "#/experiments"
        experiment = runs[0].info.experiment_id
        runs = [run for run in runs if run.info.experiment_id == experiment]
        jobs = [run for run in runs if "folder" in run.data.tags]
        view = _table(jobs) | _charts(jobs)
        client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))
    except Exception as error:
        raise RefusedError(f"Cannot open {database}: {one_line(error, 200)}") from None
    query = f"workflowType=machine_learning&viewStateShareKey={_VIEW}"
    return f"#/experiments/{experiment}/runs?{query}"


def _table(runs: list[Any]) -> dict[str, Any]:
    """By default, the page shows no param or metric, and only the start of a run's name."""
    columns = [f"{kind}.`{name}`" for kind, names in _COLUMNS.items() for name in names]
    measured = {
        name.removesuffix("_low").removesuffix("_high") for r in runs for name in r.data.metrics
    }
    # A name with a dot belongs to one side of a comparison.
    custom = sorted(name for name in measured - BUILT_IN.keys() if "." not in name)
    columns += [f"metrics.`{name}`" for name in custom]
    present = {
        f"{kind}.`{name}`" for kind in _COLUMNS for r in runs for name in getattr(r.data, kind)
    }
    columns = [column for column in columns if column in present]
    longest = max((len(run.info.run_name) for run in runs), default=0)
    widths = {column: 30 + _CHARACTER_PX * len(column.split("`")[1]) for column in columns}
    widths = {"attributes.`Run Name`": min(70 + _CHARACTER_PX * longest, 600)} | widths
    return {"selectedColumns": columns, "columnOrder": list(widths), "columnWidths": widths}


def _charts(runs: list[Any]) -> dict[str, Any]:
    """Puts throughput against batch size above the bar chart that MLflow makes of each metric."""
    charts = [
        {
            "uuid": name,
            "type": "SCATTER",
            "metricSectionId": _VIEW,
            "xaxis": {"type": "PARAM", "key": _BATCH_SIZE},
            "yaxis": {"type": "METRIC", "key": name},
            "runsCountToCompare": _MAX_RUNS,
        }
        for name in _THROUGHPUTS
        if any(name in run.data.metrics and _BATCH_SIZE in run.data.params for run in runs)
    ]
    section = {"uuid": _VIEW, "name": "By batch size", "display": True, "isReordered": True}
    view: dict[str, Any] = {"compareRunCharts": charts, "compareRunSections": [section]}
    view["isAccordionReordered"] = True  # or the page drops its own section
    # By default, a chart has only the first ten runs.
    return (view if charts else {}) | {"runsHiddenMode": "SHOW_ALL"}


@contextlib.contextmanager
def _reserved(requested: int | None) -> Iterator[int]:
    """MLflow takes seconds to bind its port, in which another `runner ui` would choose it too."""
    for wanted in (_DEFAULT_PORT, 0) if requested is None else (requested,):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                with socket.create_server((_HOST, wanted)) as probe:
                    port = probe.getsockname()[1]
                    claim.bind(f"\0runner-ui-{port}")  # a name with no file, which ends with us
            except (OSError, OverflowError):
                continue
            yield port
            return
    raise RefusedError(f"Port {requested} is taken or not allowed. Choose another with --port.")


def _wait_until_up(server: subprocess.Popen[bytes], url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_S
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(url, timeout=2):
            return True
        time.sleep(0.2)
    return False
