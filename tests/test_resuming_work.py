"""A resume hands a job the work that an interrupted one left, and the messages say what is kept."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from conftest import one_job, results

from runner.__main__ import main
from runner.execution import scratch
from runner.job import Workload
from runner.models.files import Files
from runner.result import Measurement, Result, write_whole
from runner.sweep.resume import Matcher
from runner.system import environment


@dataclass(frozen=True)
class Steps(Workload):
    """Stores each of its three steps, and is interrupted after the one that STOP names."""

    note: str

    libraries = ()

    def run(self, job, session):
        path = session.folder / "unfinished" / "steps.json"
        done = json.loads(path.read_text()) if path.exists() else 0
        for step in range(done + 1, 4):
            if os.environ.get("STOP") == f"{self.note} {step - 1}":
                raise KeyboardInterrupt
            write_whole(path, json.dumps(step))
            write_whole(session.folder / "best.yaml", f"seed: {step}")
        session.result.environment |= environment.of_interpreter()  # as a worker would
        return Measurement(metrics={"trials": 3 - done})


@pytest.fixture
def run(monkeypatch, capsys):
    write_whole(Path("conf/workload/steps.yaml"), f"_target_: {__name__}.Steps\nnote: a")
    monkeypatch.setattr("runner.tracking.tracker.Tracker.connect", lambda _: None)

    def run(*overrides, stop=""):
        monkeypatch.setenv("STOP", stop)
        assert main(["-m", "workload=steps", *overrides]) == (130 if stop else 0)
        return capsys.readouterr().err.splitlines()[-1]

    return run


def steps_taken():
    return sorted(result["metrics"]["trials"] for result in results())


@pytest.mark.slow
def test_a_resume_goes_on_from_the_stored_steps_as_the_message_says(run):
    notes = "workload.note=a,b"
    assert run(notes, stop="a 0") == "Interrupted. No job had finished."
    said = run(notes, stop="b 1")
    (best,) = Path("outputs").glob("*/002-*/best.yaml")
    assert said == (
        "Interrupted. Finished results are kept: 1 of 2. What job 2 has measured so far is kept. "
        f"Its best setting so far is {best}. To go on, add resume=true."
    )
    run(notes, "resume=true", stop="b 2")
    run(notes, "resume=true")
    assert (steps_taken(), best.read_text()) == ([1, 3], "seed: 1")


def test_an_adapter_with_a_tokenizer_beside_it_is_resumed_until_its_base_changes():
    write_whole(Path("base/config.json"), "{}")
    write_whole(Path("lora/tokenizer_config.json"), "{}")
    write_whole(Path("lora/adapter_config.json"), '{"base_model_name_or_path": "base"}')
    job = one_job("model.name=lora")
    then = environment.of_machine() | environment.of_interpreter() | Files(job.model).version
    result = Result(config=job.config(), environment=then)
    assert Matcher().changes(job, result) == {}
    write_whole(Path("base/config.json"), '{"n_layer": 2}')
    assert list(Matcher().changes(job, result)) == ["model_files"]


def test_a_report_that_cannot_be_written_still_tells_what_is_kept(run, capsys):
    Path("here/results.csv").mkdir(parents=True)
    assert main(["workload=steps", "hydra.run.dir=here"]) == 1
    assert "Finished results are kept: 1 of 1." in capsys.readouterr().err.splitlines()[-1]


def test_work_goes_only_to_a_resume_of_the_same_job_once_its_own_has_ended(run):
    note = r"workload.note='\${a}'"
    run(note, stop="${a} 2")
    (work,) = Path("outputs").rglob("unfinished")
    run(note, "seed=1", "resume=true")
    run(note, stop="${a} 0")
    with scratch.within(work.parent):
        run(note, "resume=true", stop="${a} 0")
    assert (steps_taken(), work.exists()) == ([3], True)
    run(note, "resume=true")
    assert (steps_taken(), work.exists()) == ([1, 3], False)
