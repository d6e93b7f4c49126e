"""`make test-cuda`: runs the tests marked `cuda`, and ends with a table of them.

It needs no installed copy of runner and no network.
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
# Each module that every job needs, and its package.
NEEDED = {
    **{name: name for name in ("pytest", "torch", "transformers", "accelerate")},
    **{name: name for name in ("filelock", "jinja2", "psutil")},
    "hydra": "hydra-core",
}
# A test process and its worker each hold a CUDA context.
MAX_PROCESSES = 8
PROBE = """\
from runner.errors import JobError
from runner.job import Hardware
from runner.system.device import open_device
try:
    print(open_device(Hardware(device="cuda")).environment()["gpu"])
except JobError as error:
    raise SystemExit(str(error).replace("hardware=cpu", "DEVICE=cpu to rehearse the tests"))
"""


class Table:
    """A pytest plug-in that keeps a row for each test."""

    def __init__(self):
        self.rows = {}

    def pytest_runtest_logreport(self, report):
        outcome, seconds, note = self.rows.get(report.nodeid, ("unfinished", 0, ""))
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            outcome, note = "FAILED", crash.message if crash else report.longreprtext
        elif report.skipped:
            outcome, note = "skipped", report.longrepr[2].removeprefix("Skipped: ")
        elif report.when == "call":
            outcome = "passed"
        seconds += getattr(report, "duration", 0)
        self.rows[report.nodeid] = outcome, seconds, note.partition("\n")[0][:80]

    def pytest_collectreport(self, report):
        if report.failed:
            self.rows[report.nodeid] = "FAILED", 0, report.longreprtext.splitlines()[-1][:80]

    @property
    def counts(self):
        return Counter(outcome.lower() for outcome, _, _ in self.rows.values())

    def lines(self):
        order = ["passed", "skipped", "unfinished", "FAILED"]
        rows = sorted(self.rows.items(), key=lambda row: (order.index(row[1][0]), row[0]))
        yield f"{'outcome':10} {'s':>4}  test"
        for test, (outcome, seconds, note) in rows:
            name = test.rpartition("::test_")[2]
            yield f"{outcome:10} {seconds:4.0f}  {name}{f': {note}' if note else ''}"


def stop(reason):
    print(f"Error: no test ran. {reason}", file=sys.stderr)
    sys.exit(2)


def name_of(device):
    if device == "cpu":
        return "the CPU"
    # In a process of its own, so that this one holds no memory on the GPU.
    probe = subprocess.run([sys.executable, "-c", PROBE], capture_output=True, text=True)
    if probe.returncode:
        stop(probe.stderr.strip().rpartition("\n")[2])
    return probe.stdout.strip().rpartition("\n")[2]


def main(device, *options):
    start = time.monotonic()
    if device not in ("cuda", "cpu"):
        stop(f"DEVICE is cuda or cpu, not '{device}'.")
    if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
        stop(
            f"{sys.executable} lacks {', '.join(missing)}. Run 'make install', or "
            f"'pip install {' '.join(missing)}', or name another interpreter with PYTHON=."
        )
    os.chdir(ROOT)
    sys.path[0] = str(ROOT)
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(ROOT), *(str(Path(p).absolute()) for p in inherited)]
    )
    os.environ |= {"RUNNER_TEST_DEVICE": device, "HF_HUB_OFFLINE": "1"}
    # Other plug-ins on the machine cost seconds, and may change how tests run.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    where = name_of(device)

    import pytest

    from runner.system import machine

    # Other files import libraries that this machine may lack.
    files = [p for p in sorted(ROOT.glob("tests/test_*.py")) if "mark.cuda" in p.read_text()]
    arguments = [
        "-m",
        "cuda",
        "-v",
        "--tb=short",
        "--show-capture=no",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
    ]
    if find_spec("xdist"):
        processes = min(MAX_PROCESSES, machine.usable_cores())
        arguments += ["-p", "xdist.plugin", "-n", str(processes), "--maxschedchunk=1"]
    table = Table()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_HOME"] = folder
        status = pytest.main([*arguments, *options, *map(str, files)], plugins=[table])

    counts = table.counts
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    print("", *table.lines(), "", sep="\n")
    print(f"On {where}, with Python {platform.python_version()}, {versions}.")
    summary = ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped"))
    print(f"{summary}, in {time.monotonic() - start:.0f} s.")
    if device == "cpu":
        print("This was a rehearsal: nothing ran on a GPU.")
    return int(status) or int(not counts["passed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
