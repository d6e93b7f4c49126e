"""The half of an export that needs the loaded model, and so runs in a worker."""

import dataclasses
import json
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.api.predict_worker import Answered
from runner.backends import scheme_choice
from runner.backends.harness import Harness, open_backend
from runner.channel import Channel
from runner.export import library, model_files, samples
from runner.inputs.examples import FORMS
from runner.inputs.records import Kind
from runner.job import Baseline, Data, Job, Model
from runner.runtime import answers, replay
from runner.runtime.engine import Engine, Signature
from runner.runtime.exported import DRAFT, EXAMPLES, MODEL, Setup
from runner.runtime.generation import Generating
from runner.system import machine
from runner.tasks.forward import ForwardTask
from runner.workloads import predictions


@dataclasses.dataclass
class Prepared:
    """What the worker tells of the model whose files it has written."""

    job: Job  # as the export runs it
    setup: Setup
    signature: Signature  # with only the kinds that this model takes
    requirements: list[str]
    python: str
    input_example: list[Any]
    # For the check: built-in inputs, and the `predictions.dumps` of `runner.load`'s answers.
    inputs: list[Any]
    new_tokens: int | None
    answers: str
    source: library.Source
    # For the card.
    task: str
    task_keys: dict[str, Any]
    name: str
    origin: dict[str, str]
    version: dict[str, str]  # as `Files.version`
    revision: str | None
    model_digest: str | None
    published: str | None  # the method of a checkpoint that was published quantized
    generation_settings: list[str]  # the entries of the generation config that change a token


def prepare(job: Job, channel: Channel, folder: str) -> Prepared:
    """Writes the model's files and its examples into `folder`."""
    harness = open_backend(job, channel)
    engine, target = Engine(harness), Path(folder)
    chosen = samples.choose(engine)
    by_index = engine.predict(chosen.inputs, chosen.new_tokens).answers
    examples = replay.record(engine, chosen.for_replay())
    (target / EXAMPLES).write_text(json.dumps(examples, default=answers.plain) + "\n")
    # Only now, since some files are read at the first prediction.
    conversions = model_files.copy(harness, target / MODEL)
    draft = _copy_draft(harness, target / MODEL)
    packages = _packages(harness, list(chosen.by_kind), target / MODEL)
    decoding, generation_settings = _decoding(engine)
    max_length = getattr(harness.task, "max_length", None)
    quantization = harness.checkpoint.published
    return Prepared(
        job=_portable(harness),
        setup=_setup(engine, conversions, draft, "torch" in packages),
        signature=dataclasses.replace(engine.signature, takes=list(chosen.by_kind)),
        requirements=[_pinned(name) for name in packages],
        python=sys.executable,
        input_example=examples["inputs"][:2],
        inputs=chosen.inputs,
        new_tokens=chosen.new_tokens,
        answers=predictions.dumps([by_index[index] for index in range(len(by_index))]),
        source=library.source(harness, target / "floats"),
        task=harness.task.name,
        task_keys=harness.task.observe() | {"max_length": max_length} | decoding,
        name=model_files.name_of(harness.checkpoint),
        origin=model_files.origin(harness, target / MODEL),
        version=harness.checkpoint.version,
        revision=harness.checkpoint.revision,
        model_digest=harness.measurement.facts.model_digest,
        published=quantization.method if quantization else None,
        generation_settings=generation_settings,
    )


def answer_in_fp32(
    job: Job, channel: Channel, folder: str, inputs: list[Any], new_tokens: int | None
) -> Answered:
    """Answers the check's inputs, and sets how far the export's examples may move as it loads."""
    engine, path = Engine(open_backend(job, channel)), Path(folder, EXAMPLES)
    examples = json.loads(path.read_bytes())
    examples["allowance"] = replay.allowance(engine, examples)
    path.write_text(json.dumps(examples) + "\n")
    return Answered.of(engine.predict(inputs, new_tokens))


def _portable(harness: Harness) -> Job:
    """The job with its own task and scheme alone, and nothing that names this machine's files."""
    job = scheme_choice.pinned(harness.job, harness.scheme)
    tasks = {task.name for task in (harness.task, harness.pair_task) if task}
    job = dataclasses.replace(
        job,
        model=Model(MODEL, file=job.model.file, trust_remote_code=job.model.trust_remote_code),
        baseline=Baseline(),
        data=Data(),
        probes=[],
        output_dir="outputs",
        task_options=[option for option in job.task_options if option["name"] in tasks],
    )
    if model_files.other_draft(harness):
        job = job.updated({"optimization.draft": DRAFT})
    device = harness.device.name.partition(":")[0]
    return job.updated(
        {"hardware.device": device, "hardware.python": None, "optimization.python": None}
    )


def _copy_draft(harness: Harness, target: Path) -> dict[str, Any] | None:
    """Returns `Setup.draft`. A copy of the model itself reads the files that are there."""
    if not (draft := harness.draft):
        return None
    if model_files.other_draft(harness):
        conversions = model_files.copy(draft, target / DRAFT)
    else:
        names = model_files.copy_conversions(draft, target / DRAFT)
        conversions = [f"{DRAFT}/{name}" for name in names]
    job = dataclasses.asdict(scheme_choice.pinned(draft.job, draft.scheme))
    return {key: job[key] for key in ("precision", "scheme_options")} | {"conversions": conversions}


def _setup(
    engine: Engine, conversions: list[str], draft: dict[str, Any] | None, needs_torch: bool
) -> Setup:
    harness = engine.harness
    device, task = harness.device, harness.task
    # Weights that were checked where sums overflow are right on any CPU.
    was_checked_with_vnni = not (machine.int8_overflows() or device.is_cuda)
    # Of a model that was trained on pairs, one column of several is never read alone.
    needs_pairs = isinstance(task, ForwardTask) and "pair" in task.takes and task.doubts("text")
    return Setup(
        device=device.name,
        compute_dtype=str(device.compute_dtype).removeprefix("torch."),
        threads=device.threads,
        needs_torch=needs_torch,
        takes_token_types=task.has_tokenizer and harness.checkpoint.takes_token_types,
        needs_vnni=was_checked_with_vnni and harness.backend.needs_vnni(harness),
        conversions=conversions,
        frame_kinds=["pair"] if needs_pairs else engine.signature.takes,
        draft=draft,
    )


def _decoding(engine: Engine) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `generate` for a call with no `new_tokens`, and the names of `settings`."""
    keys, checkpoint = engine.workload, engine.harness.checkpoint
    if not (isinstance(keys, Generating) and engine.signature.takes_new_tokens):
        return {}, []
    decoding = engine.harness.decoding(keys, keys.measured_tokens)
    arguments = decoding.describe()
    if checkpoint.saved_limit(0) and not keys.new_tokens:
        saved = checkpoint.generation_config
        name = "max_new_tokens" if saved.get("max_new_tokens") else "max_length"
        del arguments["max_new_tokens"]
        arguments[name] = saved[name]
    del arguments["do_sample"]  # which is off in this worker
    return arguments, list(decoding.settings)


def _packages(harness: Harness, takes: list[Kind], model_folder: Path) -> list[str]:
    names = list(harness.backend.requirements(harness.job, harness.device.is_cuda))
    for own in (harness, harness.draft):
        if own and own.scheme:
            names += own.scheme.packages
    names += ["transformers", "numpy", *harness.task.packages()]
    for kind in takes:
        names += FORMS[kind].packages
    if (model_folder / "tokenizer.json").exists():
        names.append("tokenizers")
    elif any(path.suffix in (".model", ".spm") for path in model_folder.iterdir()):
        names.append("sentencepiece")
    return list(dict.fromkeys(names))


def _pinned(requirement: str) -> str:
    """Without a local version such as +cpu, which only one index has."""
    name = requirement.partition("[")[0]
    for installed in (name, f"{name}-gpu"):
        try:
            return f"{requirement}=={metadata.version(installed).partition('+')[0]}"
        except metadata.PackageNotFoundError:
            continue
    return requirement
