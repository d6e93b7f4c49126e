"""A worker's model and task, on its device."""

import contextlib
import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from runner.backends import scheme_choice
from runner.backends.decoding import Decoding, DecodingKeys, resolve
from runner.backends.device_harness import DeviceHarness
from runner.backends.interface import backend_of
from runner.backends.loaded import LoadedModel
from runner.backends.scheme import Scheme
from runner.channel import Channel
from runner.errors import JobError, UnsupportedError
from runner.execution import workers
from runner.inputs.records import noun
from runner.inputs.texts import CALIBRATION_TEXTS, Texts
from runner.inputs.tokens import Row
from runner.job import Data, Hardware, Job, Model, Optimization, Precision
from runner.result import Measurement
from runner.schema import locate, path_of
from runner.system import cache, environment, hub_kernels
from runner.tasks import selection
from runner.tasks.encoding import EncoderTask
from runner.tasks.task import Task

if TYPE_CHECKING:
    from runner.models.checkpoint import Checkpoint

WARNINGS = "warnings.json"


class Harness(DeviceHarness):
    """Made in two steps, so that a workload can refuse its inputs before any weights load."""

    loaded: LoadedModel
    scheme: Scheme | None = None  # what the loaded model was quantized with
    pair_task: Task | None = None  # that serves the pairs given to `runner.load`, once one came
    # In an exported model: the folder of the back end's files, which it opens with no checks.
    exported: Path | None = None

    def __init__(self, job: Job, channel: Channel) -> None:
        self.backend = backend_of(job)
        if not self.exported:
            self.backend.check(job)
        super().__init__(job, channel)
        self.resident: list[Any] = []
        self.conversions: list[Path] = []  # what `export` has returned
        channel.stage(f"fetching {job.model.name}")
        self.checkpoint = self._open_checkpoint()
        self.task = selection.task_for(job, self.checkpoint)
        self.checkpoint.head = self.task.head_for(self.checkpoint)
        self.config, medium = self.checkpoint.config, self.task.medium
        if medium and medium not in self.backend.media:
            name = job.optimization.name
            raise UnsupportedError(
                f"optimization={name} takes no {noun(medium)}s. Use optimization=eager."
            )
        self.tokenizer = cast(Any, None if medium == "image" else self.checkpoint.tokenizer)
        has_pad = getattr(self.config, "pad_token_id", None) is not None
        if job.workload.mode == "forward" and not (medium or has_pad):
            # A classifier built on a decoder finds each row's last token by this id.
            pads = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
            self.config.pad_token_id = next(i for i in pads if i is not None)
        self.warn(*self.checkpoint.warnings)

    def _open_checkpoint(self) -> "Checkpoint":
        from runner.models.checkpoint import Checkpoint  # imports transformers

        return Checkpoint(self.job.model)

    def _own_hardware(self) -> Hardware:
        """A server's client leaves the GPU to the server."""
        return Hardware(device="cpu") if self.backend.is_served else self.job.hardware

    def load(self, head: str | None = None) -> None:
        """Loads the weights, once. By default, with the head that the task needs."""
        if not hasattr(self, "loaded"):
            self._head = self.checkpoint.head if head is None else head
            self.merge_adapter()
            self.loaded = self.backend.load(self, self._head)
            self.warn(*scheme_choice.unused_keys(self.job, [self.scheme] if self.scheme else []))

    def merge_adapter(self) -> None:
        """Merges once, in a process of its own, so that every back end gets plain weights."""
        checkpoint = self.checkpoint
        if not checkpoint.adapter or checkpoint.merged or self.job.dry_run:
            return
        from runner.models import adapter  # imports torch
        from runner.models.files import Files

        if checkpoint.saved_quantization:
            raise UnsupportedError("An adapter merges into float weights. Name such a base model.")

        def make(folder: Path) -> None:
            answer = workers.call_from_worker(self.job, self.channel, _merge, folder=str(folder))
            self.measurement.metrics |= answer["metrics"]

        key = [checkpoint.identity, checkpoint.head, self.job.model.config]
        key.append(_code_digest(Path(adapter.__file__)))
        folder = cache.entry("adapter", [*key, environment.library_versions()], make)
        trusted = self.job.model.trust_remote_code
        checkpoint.merged = Files(Model(str(folder), trust_remote_code=trusted))

    @property
    def model(self) -> Any:
        return self.loaded.module

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.loaded.place(inputs)

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        return self.loaded.arithmetic()

    def decoding(self, keys: DecodingKeys, new_tokens: int | None = None) -> Decoding:
        """As `decoding.resolve`. Raises UnsupportedError where the back end cannot honour it."""
        decoding = resolve(keys, self.checkpoint.generation_config, new_tokens)
        self.backend.check_decoding(decoding)
        return decoding

    def calibration(self) -> list[Row]:
        """Inputs for quantizing, of the task's own kind where the workload has loaded one."""
        if isinstance(self.task, EncoderTask) and hasattr(self.task, "max_length"):
            return self.task.calibration(self.job.has_pairs)
        texts = [record.text for record in Texts(Data(), CALIBRATION_TEXTS)]
        encoded = self.tokenizer(
            texts, truncation=True, max_length=self.checkpoint.positions or 512
        )
        return list(map(Row, encoded["input_ids"]))

    def not_finite(self) -> JobError:
        precision = self.job.precision
        wider = {"fp32": "", "fp16": "bf16 or fp32"}.get(precision.format, "fp32")
        fix = f"Use {wider}. If that fails too, check" if wider else "Check"
        return JobError(f"The model gives NaN or infinity in {precision.name}. {fix} its weights.")

    def record_quantized(self, quantized: int, total: int, embeddings: int) -> None:
        """Takes numbers of parameters. `embeddings` are those that were left unquantized."""
        self.measurement.metrics["quantized_share"] = quantized / total
        if quantized < (total - embeddings) / 2:
            self.warn(
                f"Only {quantized / (total - embeddings):.0%} of the layers' weights are stored in "
                f"{self.job.precision.format}. The rest, such as fused experts or the head, "
                "stay as they were."
            )

    def export(self, convert: Callable[..., None], *sources: Path, **settings: Any) -> Path:
        """Returns the cached folder that `convert(source, folder, **settings)` fills.

        `source` is a harness of this model in eager FP32 on the CPU, yet to be loaded. It lives in
        a process of its own, so that it is in no peak of this one. A change to `convert`'s module,
        or to the files in `sources`, makes a new export.
        """
        self.stop_if_dry_run()
        arguments = {"positions": self.checkpoint.positions, "settings": settings}

        def make(folder: Path) -> None:
            where = {"convert": path_of(convert), "folder": str(folder)}
            answer = workers.call_from_worker(self.job, self.channel, _export, **where, **arguments)
            self.measurement.metrics["export_s"] = answer["metrics"]["export_s"]
            (folder / WARNINGS).write_text(json.dumps(answer["warnings"]))

        seed = self.job.seed if self.job.model.random_weights else None
        module = Path(inspect.getfile(convert))
        entries = (self.job.model.generation_config or {}).items()
        # A conversion may hold the special tokens, and those that Whisper suppresses.
        tokens = {key: ids for key, ids in entries if key.endswith(("_id", "suppress_tokens"))}
        key = arguments | {
            "model": self.checkpoint.identity,
            "changes": [self.config.to_dict(), self.job.model.tokenizer, seed, tokens],
            "libraries": environment.library_versions(),
            "code": _code_digest(module, *sources),
        }
        folder = cache.entry(module.stem, key, make)
        self.warn(*json.loads((folder / WARNINGS).read_text()))
        self.conversions.append(folder)
        return folder

    def finish(self, samples: dict[str, list[float]]) -> Measurement:
        self.warn(*self.checkpoint.warnings)  # a task adds to them while it tokenizes
        observed = super().finish(samples).observed
        if self._head == self.checkpoint.head:
            observed["task"] = self.task.name
            if unused := self.checkpoint.unused_head:
                observed["unused_head"] = unused
        observed |= self.loaded.observe()
        if self.task.medium and not self.checkpoint.has_attention:  # a convolutional network
            observed.pop("attention", None)
        if kernels := hub_kernels.loaded():
            observed["hub_kernels"] = kernels
        elif hub_kernels.are_asked_for():
            self.warn(f"{hub_kernels.VARIABLE} is set, but this job loaded no kernel from the Hub.")
        if self.job.model.random_weights:
            observed["random_weights"] = True
        if self.checkpoint.revision:
            key = "tokenizer_revision" if self.backend.is_served else "revision"
            observed[key] = self.checkpoint.revision
        if adapter := self.checkpoint.adapter:
            observed["adapter"] = adapter.name
        return self.measurement

    def _prime(self, calls: list[Callable[[], Any]]) -> None:
        self.loaded.prime(calls)

    def _peaks(self) -> dict[str, float]:
        if self.backend.is_served:  # its `observe` adds those of the client and the server
            return {}
        peaks = super()._peaks()
        if self.device.is_cuda and not self.loaded.uses_torch_memory:
            return {name: peak for name, peak in peaks.items() if name == "peak_rss_bytes"}
        return peaks


def open_backend(job: Job, channel: Channel) -> Harness:
    """Opens the job's device, config, tokenizer and task. `load` then loads the weights."""
    harness = Harness(job, channel)
    prefix = "baseline_" * (channel.name == "baseline")
    channel.send(environment={prefix + k: v for k, v in harness.checkpoint.version.items()})
    if not (job.dry_run or harness.backend.is_served):
        from runner.models import digest  # imports the Hub's client

        harness.measurement.observed |= digest.observe(harness.checkpoint)
    return harness


def _code_digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _merge(job: Job, channel: Channel, folder: str) -> Measurement:
    from runner.models import adapter
    from runner.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(job.model)
    checkpoint.head = selection.task_for(job, checkpoint).head_for(checkpoint)
    channel.stage("merging the adapter")
    return Measurement(metrics={"merge_s": adapter.merge(checkpoint, Path(folder))})


def _export(
    job: Job, channel: Channel, convert: str, folder: str, positions: int | None, settings: Any
) -> Measurement:
    job = dataclasses.replace(job, precision=Precision(), optimization=Optimization())
    source = Harness(dataclasses.replace(job, hardware=Hardware(device="cpu")), channel)
    source.checkpoint.need_positions(positions or 0, "The texts")
    source.measurement = Measurement()  # only what loading and converting warn of is kept
    function = locate(convert)
    if not job.model.random_weights:
        channel.stage(f"fetching the weights of {job.model.name}")
        source.checkpoint.fetch_weights()
        source.merge_adapter()
    with source.timed("export_s"):
        function(source, Path(folder), **settings)
    source.measurement.metrics["export_s"] -= source.measurement.metrics.get("load_s", 0)
    return source.measurement
