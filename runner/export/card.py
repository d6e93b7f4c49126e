"""An export's README.md: what it is, what was measured, and how to run it."""

import json
from typing import Any

import numpy as np

from runner.backends.interface import backend_of
from runner.export.pyfunc import CONFIG_KEYS
from runner.job import Job
from runner.metric import figure
from runner.reporting import markdown, tables
from runner.reporting.naming import plural
from runner.reporting.tables import Table
from runner.reporting.view import View
from runner.reporting.what_ran import ran_as
from runner.result import Result
from runner.workloads.tune.space import describe

_USE = """\
## Use

```
pip install -r requirements.txt
```

```python
import mlflow.pyfunc

model = mlflow.pyfunc.load_model(".")
answers = model.predict(model.input_example)
```

```
mlflow models serve -m . --env-manager local
curl 127.0.0.1:5000/invocations -H 'Content-Type: application/json' -d @serving_input_example.json
```"""
_INPUTS = {
    "text": "a text",
    "pair": "a pair of texts",
    "chat": "a list of messages",
    "image": "an image (a path, bytes, a data URL or an image of Pillow's)",
    "audio": "a recording (a path, bytes or a data URL)",
}


def render(job: Job, tune: Result | None, saved: dict[str, Any], answers: list[Any]) -> str:
    """`job` is the config as it was measured, and `saved` what its worker has told."""
    title = f"# {markdown.escape(saved['source']['model']['name'])}: {saved['task']}"
    rows = [["setting", describe(job)], ["task", _task_keys(job, saved)]]
    rows += [*_sources(saved["source"]), *_measured(tune)]
    notes = [f"{tables.INTERVAL_NOTE} {tables.AGREEMENT_NOTE}"] if tune else []
    notes += [f"The tune warned: {warning}" for warning in (tune.warnings if tune else ())]
    notes += filter(None, [runs_past_the_end(job, saved)])
    notes.append(
        f"When it was made, this folder gave the answers of runner.load on {len(answers)} built-in "
        "inputs, in a fresh process with no network."
    )
    kinds = " or ".join(_INPUTS[kind] for kind in saved["takes"])
    keys = [key for key, group in CONFIG_KEYS.items() if key in vars(getattr(job, group))]
    use = f"`predict` takes a list, of which each item is {kinds}. "
    use += f"It returns a list with {_answer(answers)} for each. `load_model` takes a "
    use += f"`model_config` with {', '.join(f'`{key}`' for key in keys)}."
    if (workers := job.workload.worker_count) > 1:
        threads = max(1, saved["facts"]["threads"] // workers)
        use += (
            f" It runs in one process, and was measured with {workers}. To match that, serve it "
            f"with `--workers {workers}`, and set `threads: {threads}` in `MLmodel`."
        )
    table = markdown.render(Table(["", ""], rows, notes))
    return "\n\n".join([title, table, _USE, use, "## Files", _files(job, saved)]) + "\n"


def runs_past_the_end(job: Job, saved: dict[str, Any]) -> str | None:
    if not job.get("workload.fixed_length") or "audio" in saved["takes"]:
        return None
    return (
        f"Every text gets exactly {job.get('workload.new_tokens')} tokens, as it was measured, and "
        "runs past its end. To stop there, set workload.fixed_length=false before you export, or "
        "fixed_length in the model_config."
    )


def _task_keys(job: Job, saved: dict[str, Any]) -> str:
    names = ("new_tokens", "num_beams", "do_sample")
    keys = saved["task_keys"] | {name: job.get(f"workload.{name}") for name in names}
    keys |= {
        key: value for key, value in job.task.items() if key not in ("_target_", "name", *keys)
    }
    return ", ".join(f"{key}={value!r}" for key, value in keys.items() if value is not None)


def _answer(answers: list[Any]) -> str:
    answer = max(answers, key=bool) if isinstance(answers[0], list) else answers[0]
    if isinstance(answer, np.ndarray):
        return f"a vector of {len(answer)} float32 values"
    if isinstance(answer, list):
        return f"a list, each item {_answer(answer)}," if answer else "a list"
    if isinstance(answer, dict):
        return f"a dict of {markdown.escape(', '.join(answer))}"
    return "a text" if isinstance(answer, str) else "an answer"


def _sources(source: dict[str, Any]) -> list[list[str]]:
    rows = []
    for role, origin in source.items():
        commit = f"commit {origin['commit']}" if origin["commit"] else "a folder, with no commit"
        unknown = "its model card could not be read" if "is_unread" in origin else "not stated"
        licence = origin["licence"] or unknown
        files = "".join(f"; see model/{name}" for name in origin["licence_files"])
        text = licence if isinstance(licence, str) else json.dumps(licence, default=str)
        rows += [[f"source {role}", f"{origin['name']}, {commit}"], ["its licence", text + files]]
    return rows


def _measured(tune: Result | None) -> list[list[str]]:
    if not tune:
        return [
            ["speed and agreement", "not measured: no tune of this setting lay beside its file"]
        ]
    view, env = View(tune), tune.environment
    rows = [["ran as", ran_as(tune.observed)]]
    rows.append(["speed", f"{view.rate.show(view.metrics)} {view.rate.label}, in the model alone"])
    if "speedup" in tune.metrics:
        baseline = tune.observed["baseline_setting"]
        rows.append(["speedup", f"{figure(tune.metrics, 'speedup')} times {baseline}"])
    if "top1_agreement" in tune.metrics:
        share = f"{figure(tune.metrics, 'top1_agreement')} of {tune.observed['agreement_counts']}"
        own = "from the tune's data file" if tune.config["data"]["path"] else "built-in"
        inputs = f"{tune.metrics['compared_items']:,} held-out inputs ({own})"
        rows.append(["agreement", f"{share}, on {inputs}"])
        others = (metric for metric in view.shown("fidelity") if metric.name != "top1_agreement")
        rows += [[metric.label, metric.show(view.metrics)] for metric in others]
    elif "speedup" not in tune.metrics:
        rows.append(["agreement", "this setting is the tune's baseline"])
    cores = env["cpu_usable_cores"]
    machine = f"{env.get('cpu_model')}, {cores} {plural('core', cores)}"
    rows.append(["machine", f"{env['gpu']}; {machine}" if "gpu" in env else machine])
    return [*rows, ["measured", f"{tune.started_at[:10]}, by runner {env.get('runner_version')}"]]


def _files(job: Job, saved: dict[str, Any]) -> str:
    rows = [["model/", "The config, the tokenizer or processor, and any pooling or weights"]]
    if job.model.file:
        rows.append([f"model/{job.model.file}", "The ready-made graph"])
    rows += [
        [f"model/{name}/", f"The files that optimization={job.optimization.name} runs"]
        for name in saved["facts"]["conversions"]
    ]
    rows += [["settings.json", "The task's keys, the precision, the batching and the length limit"]]
    rows += [["code/", "The task's and the back end's code"]]
    notes = []
    if job.precision.format != "fp32" and backend_of(job).casts_at_load:
        notes.append(
            f"The weights are saved as they were, and become {job.precision.format} as they load."
        )
    return markdown.render(Table(["path", "holds"], rows, notes))
