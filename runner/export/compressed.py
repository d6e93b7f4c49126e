"""export --format compressed-tensors: our own integers, as a checkpoint for transformers and vLLM.

Two checks join the measured model to the library. The written files must give the measured
answers in the same engine, and transformers must give what those files give here in floats.
"""

import contextlib
import dataclasses
import shlex
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.api.predictor import Workers
from runner.backends import scheme_choice
from runner.backends.candidates import PUBLISHED
from runner.backends.decoder.model import DecoderModel
from runner.backends.harness import open_backend
from runner.backends.interface import backend_of
from runner.channel import Channel
from runner.errors import RefusedError
from runner.export import check, library, model_files, samples
from runner.inputs.batches import chunks
from runner.job import Job, Model, Optimization, Precision
from runner.reporting import markdown
from runner.reporting.tables import Table
from runner.runtime.engine import Engine
from runner.system.progress import Progress, say
from runner.workloads.tune.space import describe, engine_of

_FOLDER = "export"
_CALL = "transformers' generate with compressed-tensors"
_LARGEST_GROUP = 128  # of vLLM's Marlin kernels
_CALLERS_KEYS = (
    *("workload.num_beams", "workload.do_sample", "workload.new_tokens"),
    *("optimization.draft", "optimization.prefix_cache"),
)
_USE = """\
## Use

```python
from transformers import AutoModelForCausalLM  # with the package compressed-tensors

model = AutoModelForCausalLM.from_pretrained(".", dtype="float32")
```

```
vllm serve .
```"""


@dataclass
class Written:
    """What the worker tells of the checkpoint that it has written."""

    name: str
    recipe: str
    origin: dict[str, str]
    rounds_activations: bool  # whether the measured engine does
    source: library.Source
    inputs: list[Any]
    new_tokens: int | None
    measured: list[Any]  # the answers of the job's own model
    in_floats: list[Any]  # and of the written files in eager FP32


def check_job(job: Job, config: Path, registered_name: str | None) -> None:
    """Raises RefusedError for what the config alone rules out."""
    if registered_name is not None:
        raise RefusedError("--register takes an MLflow model. Go without it, or without --format.")
    if scheme_choice.is_published(job):
        raise RefusedError("This checkpoint was published quantized. Load it as it is.")
    scheme = scheme_choice.of_decoder(job, backend_of(job).engine(job.workload.mode))
    if not scheme:
        raise RefusedError(
            "--format compressed-tensors takes int4 or int8 for generation with "
            f"optimization=native, onnx or openvino, and this is {engine_of(job)}. Tune with "
            "precision=int4 or int8, and precision.recipe=smooth."
        )
    if "int10" in (scheme.format, *(scheme.layers or {}).values()):
        raise RefusedError(
            "compressed-tensors has no int10, which this job's layers hold. Export it without "
            "--format, or tune with optimization=onnx and precision.recipe=smooth."
        )
    if scheme.name == "rotated":
        again = ["python", "-m", "runner", f"+experiment={config}", "precision.recipe=smooth"]
        raise RefusedError(
            "The recipe rotated mixes the activations at each call, which transformers would not. "
            "Export it without --format, or use the recipe smooth, whose answers differ a little: "
            f"run `{shlex.join(again)}`, and export that job's config.yaml. A tune keeps to smooth "
            "with precision.recipe=smooth."
        )
    if scheme.weights_per_block > _LARGEST_GROUP:
        raise RefusedError(
            f"vLLM takes groups of up to {_LARGEST_GROUP} weights. Lower precision.block_size."
        )
    if not (job.hardware.interpreter or find_spec("compressed_tensors")):
        raise RefusedError(
            "The checkpoint is checked with its makers' package. Run pip install "
            "compressed-tensors."
        )


def make(measured: Job, work: Path) -> Path:
    """Returns the checked folder. Raises JobError."""
    job = check.without_sampling(measured)
    if job.get("optimization.draft"):  # which changes no answer
        job = job.updated({"optimization.draft": None, "optimization.draft_tokens": None})
    say(f"Loading {describe(job)}")
    folder = work / _FOLDER
    with contextlib.closing(Workers(job, Progress().show)) as workers:
        (written,) = workers.call(write, folder=str(folder))
    checked = _check(_on_folder(job, folder), written, work)
    say(checked)
    card = _card(measured, written, checked)
    (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
    return folder


def write(job: Job, channel: Channel, folder: str) -> Written:
    """Runs in a worker, and holds one model at a time."""
    from runner.export import compressed_files

    target, engine = Path(folder), Engine(open_backend(job, channel))
    harness, chosen = engine.harness, samples.choose(engine)
    loaded = harness.loaded
    assert isinstance(loaded, DecoderModel)
    scheme = loaded.scheme
    assert scheme

    def answers(engine: Engine, who: str) -> list[Any]:
        texts: list[Any] = []
        batches = chunks(chosen.inputs, job.get("workload.batch_size"))
        for batch in channel.steps(f"check: {who} answers", batches):
            by_index = engine.predict(batch, chosen.new_tokens).answers
            texts += [by_index[index] for index in range(len(batch))]
        engine.harness.unload()
        return texts

    converted = loaded.export(compressed_files.write)
    del loaded
    measured = answers(engine, "the measured model")
    target.mkdir()
    model_files.copy_settings(harness, target)
    for name in compressed_files.NAMES:
        shutil.copyfile(converted / name, target / name)

    keys = {"float_activations": not scheme.int8_activations, "block_size": scheme.block_size}
    precision = dataclasses.replace(job.precision, recipe=PUBLISHED, scheme_keys=keys)
    reopened = dataclasses.replace(_on_folder(job, target), precision=precision)
    again = answers(Engine(open_backend(reopened, channel)), "the checkpoint")
    check.compare(chosen.inputs, measured, again, "the measured model's")
    plain = dataclasses.replace(reopened, precision=Precision(), optimization=Optimization())
    engine = Engine(open_backend(plain, channel))
    return Written(
        name=model_files.name_of(harness.checkpoint),
        recipe=scheme.name,
        origin=model_files.origin(harness, target, shown_as=""),
        rounds_activations=scheme.int8_activations,
        source=library.as_saved(engine.harness),
        inputs=chosen.inputs,
        new_tokens=chosen.new_tokens,
        measured=measured,
        in_floats=answers(engine, "the checkpoint in FP32"),
    )


def _on_folder(job: Job, folder: Path) -> Job:
    model = Model(str(folder), trust_remote_code=job.model.trust_remote_code)
    return dataclasses.replace(job, model=model)


def _check(job: Job, written: Written, work: Path) -> str:
    count = len(written.inputs)
    shown = f"Read back into optimization={job.optimization.name}, it gave the measured answers "
    shown += f"to {count} built-in prompts."
    request = library.request(job, written.source, written.inputs, written.new_tokens)
    found = check.ask_library(job, request, work, _CALL, "The checkpoint")
    check.compare(written.inputs, written.in_floats, found, "runner's", f"The answers of {_CALL}")
    distance = check.distance(written.measured, found)
    return (
        f"{shown} In FP32, {_CALL} gave all the answers of its weights in runner. Against the "
        f"measured model, {distance}."
    )


def _card(job: Job, written: Written, checked: str) -> str:
    made_as = engine_of(job.updated({"precision.recipe": written.recipe}))
    rows = [["made as", made_as], *map(list, written.origin.items()), ["check", checked]]
    notes = [
        "No speed or agreement was measured for this checkpoint in transformers or vLLM, and it "
        "has not run in vLLM. transformers turns the weights into floats.",
        "The scales, and any norms that smoothing changed, are saved in FP32. Loading in 16 bits, "
        "as both do by default, rounds them.",
    ]
    if written.rounds_activations:
        notes.append(
            "The measured engine also rounds the activations to int8, in blocks. This checkpoint "
            "leaves them in floats, so a text can differ from the measured one."
        )
    given = [key for key, value in job.task.items() if value and key not in ("_target_", "name")]
    keys = [f"task.{key}" for key in given]
    keys += [key for key in _CALLERS_KEYS if job.get(key)]
    if keys:
        notes.append(f"A checkpoint cannot hold {', '.join(keys)}. Give the like to its server.")
    table = markdown.render(Table(["", ""], rows, notes))
    title = f"# {markdown.escape(written.name)} in {job.precision.format}"
    return f"{title}\n\n{table}\n\n{_USE}\n"
