"""The typed config of one job, which is sent to the worker as JSON."""

from __future__ import annotations

import dataclasses
import os
import shutil
import typing
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from runner.errors import RefusedError
from runner.result import Measurement, flatten
from runner.schema import Count, Index, Positive, Rule, Size, Text, hints, size_in_bytes

if TYPE_CHECKING:
    from runner.session import Session

Format = Literal["fp32", "tf32", "fp16", "bf16", "fp8", "int8", "int4", "nf4", "fp4"]
SERVED = "served"  # the precision of a job whose server has its own
BUILT_IN_FORMATS = (*typing.get_args(Format), "int10", SERVED)  # a scheme may bring others
# What torch, NumPy and most engines call the floats.
DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_UNQUANTIZED = ("fp32", "tf32", "fp16", "bf16", SERVED)
Attention = Literal["auto", "eager", "math", "flash", "efficient", "cudnn"]
Mode = Literal["forward", "generate", "train"]
DeviceKind = Literal["auto", "cpu", "cuda"]
# The fields of a Job that are not config keys.
DERIVED_KEYS = (
    *("reference", "task_options", "scheme_options", "probes", "calibrations"),
    *("has_pairs", "has_images"),
)
DEFAULT_EXPERIMENT = "runner"
OWN_TAGS = (
    "result_id",
    "status",
    "error",
    "warnings",
    "observed",
    "environment",
    "folder",
    "report",
)
Seed = Annotated[int, Rule("a whole number from 0 to 4294967295", lambda n: 0 <= n < 2**32)]
Off = Annotated[bool, Rule("false", lambda on: not on)]


def _is_codec(name: str) -> bool:
    try:
        return isinstance("".encode(name), bytes)
    except (LookupError, ValueError):
        return False


Encoding = Annotated[str, Rule("a codec's name, such as cp1251 or shift_jis", _is_codec)]


@dataclass(frozen=True)
class Model:
    name: Text | None = None
    revision: Text | None = None
    subfolder: str | None = None
    file: Text | None = None
    tokenizer: Text | None = None
    random_weights: bool = False
    config: dict[str, Any] | None = None
    trust_remote_code: bool = False
    preset: str | None = None  # the option that `config` comes from, as a label
    adapter: Text | None = None
    generation_config: dict[str, Any] | None = None

    @property
    def folder(self) -> Path | None:
        """The model's local folder, or None for a Hub id."""
        # Path raises for "~name" with no such user, and for a name that is too long.
        path = os.path.expanduser(self.name or "")  # noqa: PTH111
        return Path(path) if os.path.isdir(path) else None  # noqa: PTH112

    @property
    def is_gguf(self) -> bool:
        return (self.file or "").lower().endswith(".gguf")

    @property
    def local_file(self) -> Path | None:
        """A GGUF file may lie anywhere. Any other `file` is among the model's own."""
        path = Path(os.path.expanduser(self.file or ""))  # noqa: PTH111
        return path.absolute() if self.is_gguf and os.path.isfile(path) else None  # noqa: PTH113

    @property
    def gguf_version(self) -> str | None:
        """Changes when `local_file` does."""
        stat = self.local_file and self.local_file.stat()
        return f"{stat.st_size} bytes at {stat.st_mtime_ns}" if stat else None

    def check(self) -> None:
        if self.file and (self.random_weights or self.config):
            raise RefusedError("model.file is ready-made. Unset model.random_weights and .config.")
        if self.adapter and (self.file or self.random_weights):
            raise RefusedError(
                "model.adapter needs saved weights. Unset .file and .random_weights."
            )
        if self.revision and self.folder:
            raise RefusedError(f"'{self.name}' is a folder and has no revisions. Unset revision.")


@dataclass(frozen=True)
class Precision:
    name: str = "fp32"
    format: Text = "fp32"
    compute_dtype: Literal["fp32", "fp16", "bf16"] | None = None
    autocast: bool | None = None
    recipe: Text | None = None  # the name of a scheme
    # The schemes' keys that are set. In a config they stand beside the others.
    scheme_keys: dict[str, Any] = field(default_factory=dict, hash=False, metadata={"open": True})

    def __post_init__(self) -> None:
        given = {key: value for key, value in self.scheme_keys.items() if value is not None}
        object.__setattr__(self, "scheme_keys", given)

    @property
    def quantized(self) -> bool:
        return self.format not in _UNQUANTIZED

    def arithmetic(self, default: str) -> str:
        """The float format that it computes in. `default` is the back end's for integer weights."""
        return (self.compute_dtype or default) if self.quantized else self.format

    @property
    def keys_that_are_set(self) -> dict[str, Any]:
        """The keys that only a quantized model has a use for, unless they are null."""
        values = {"recipe": self.recipe, "compute_dtype": self.compute_dtype} | self.scheme_keys
        return {key: value for key, value in values.items() if value is not None}

    def check(self) -> None:
        if self.name in BUILT_IN_FORMATS and self.name != self.format:
            raise RefusedError(
                f"precision={self.name} cannot hold {self.format}. Use precision={self.format}."
            )


@dataclass(frozen=True)
class Optimization:
    """The keys that every back end has. `_target_` names a `runner.backends.base.Backend`."""

    _target_: str = "runner.backends.pytorch.Eager"
    name: str = "eager"
    python: Text | None = None
    attention: Attention = "auto"

    @property
    def is_default(self) -> bool:
        return self._target_ == Optimization._target_

    @property
    def interpreter(self) -> str | None:
        """The back end's own environment, if one was built here or beside the package."""
        if not self.python:
            return None
        paths = (root / self.python for root in (Path.cwd(), Path(__file__).parent.parent))
        return next((str(path) for path in paths if path.exists()), None)

    def check_config(self, job: Job) -> None:
        """Raises RefusedError for keys that make no sense, before any job starts."""


@dataclass(frozen=True)
class Hardware:
    name: str = "auto"
    device: DeviceKind = "auto"
    threads: Count | None = None
    device_index: Index | None = None
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | None = None
    memory_limit: Size | None = None
    trim_heap: bool | None = None
    python: Text | None = None
    price_per_hour: Positive | None = None

    @property
    def limit_bytes(self) -> int | None:
        return size_in_bytes(self.memory_limit) if self.memory_limit else None

    @property
    def trims_heap(self) -> bool:
        return bool(self.memory_limit) if self.trim_heap is None else self.trim_heap

    @property
    def interpreter(self) -> str | None:
        # Path would turn ./python into python, which `which` looks up on the PATH.
        return self.python and shutil.which(os.path.expanduser(self.python))  # noqa: PTH111

    def check(self) -> None:
        if self.name in ("cpu", "cuda") and self.name != self.device:
            raise RefusedError(
                f"hardware={self.name} cannot be {self.device}. Use hardware={self.device}."
            )
        if self.device_map and self.device_index is not None:
            raise RefusedError("Set hardware.device_map or hardware.device_index, not both.")
        if self.python and not self.interpreter:
            raise RefusedError(
                f"hardware.python: '{self.python}' is not a program. "
                "Name an interpreter, such as other-venv/bin/python."
            )


@dataclass(frozen=True)
class Workload(ABC):
    """What to measure. A subclass's fields are the keys of its YAML file."""

    _target_: str
    name: str

    uses_baseline: ClassVar[bool] = False
    mode: ClassVar[Mode] = "forward"
    takes_media: ClassVar[bool] = False  # whether `data.path` may hold images or recordings
    takes_server: ClassVar[bool] = False  # whether it can measure a served model
    takes_scorer: ClassVar[bool] = False  # whether `task.scorer` can score its answers
    # The metrics in a sweep's table. The first has its interval shown, and ranks the settings.
    columns: ClassVar[tuple[str, ...]] = ("items_per_s", "latency_p50_ms")
    # Keys that change only how the work is done. Jobs that differ in others are ranked separately.
    tuning_keys: ClassVar[tuple[str, ...]] = ("batch_size",)
    # What a worker imports before it starts.
    libraries: ClassVar[tuple[str, ...]] = ("torch", "transformers.modeling_utils")

    @classmethod
    def layout(cls) -> dict[str, list[str]]:
        """What reports need to know of this workload. Each result carries it."""
        return {"columns": list(cls.columns), "tuning_keys": list(cls.tuning_keys)}

    @property
    def default_model(self) -> str | None:
        """The model that `model=auto` resolves to. A subclass may set it as a constant."""
        return None

    @property
    def builtin_texts(self) -> str | None:
        """The built-in file used when `data.path` is unset, or None if no texts are read."""
        return None

    @property
    def text_kinds(self) -> tuple[str, ...]:
        """What it reads of `data.path` until a task is known. "turns" keeps a row's later turns."""
        return ("text", "chat")

    def trace_window(self, job: Job) -> tuple[float, float] | None:
        """The most rows and seconds that it replays, if `data.path` may be a trace."""
        return None

    @property
    def worker_count(self) -> int:
        """How many processes share the work of a run."""
        return 1

    @property
    def writes(self) -> Path | None:
        """A user's folder that the job writes to. It must be empty, and used by no other job."""
        return None

    def plan(self, job: Job, session: Session) -> Measurement:
        """Returns what `dry_run` can report without loading weights."""
        return Measurement()

    def in_command(self, job: Job, keys: Collection[str], job_count: int) -> Job:
        """Returns the job as it runs among so many. `keys` are the user's explicit overrides."""
        return job

    def given(self, job: Job, keys: Collection[str]) -> Workload:
        """Returns a copy that holds the user's explicit overrides, `keys`, fixed."""
        return self

    def check(self, job: Job) -> None:  # noqa: B027
        """Raises RefusedError for a job that makes no sense, before any job starts."""

    def check_before_imports(self, job: Job) -> None:  # noqa: B027
        """Runs in a worker before `libraries` are imported. Raises what needs none of them."""

    @abstractmethod
    def run(self, job: Job, session: Session) -> Measurement:
        """Runs in the parent: starts workers through `session`, and combines what they return."""


@dataclass(frozen=True)
class Baseline:
    model: dict[str, Any] = field(default_factory=dict)
    precision: str = "fp32"
    optimization: str = "eager"
    server: dict[str, Any] = field(default_factory=dict)  # keys of its `optimization`


@dataclass(frozen=True)
class Reference:
    """The resolved config of what `Baseline` names."""

    model: Model
    precision: Precision
    optimization: Optimization


@dataclass(frozen=True)
class Data:
    path: Text | None = None
    column: Index | Text | None = None
    label_column: Index | Text | None = None
    header: bool | None = None
    limit: Count | None = None
    min_chars: Index | None = None
    pair_column: Index | Text | Off | None = None
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Timing:
    warmup: Index | None = None
    runs: Count | None = None
    max_seconds: Positive = 30
    timeout: Positive | None = None
    processes: Count = 1


@dataclass(frozen=True)
class Tracking:
    uri: Text | None = None
    experiment: Text | None = DEFAULT_EXPERIMENT
    experiment_id: Index | Text | None = None
    run_name: Text | None = None
    tags: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def destination(self) -> Tracking:
        """The store and the experiment, without what belongs to one run."""
        return Tracking(self.uri, self.experiment, self.experiment_id)

    def with_experiment(self) -> Tracking:
        """Where none is set, takes the experiment from MLflow's environment variables."""
        if self.experiment or self.experiment_id is not None:
            return self
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or None
        number = os.environ.get("MLFLOW_EXPERIMENT_ID") or None
        if not (name or number):
            name = DEFAULT_EXPERIMENT
        return dataclasses.replace(self, experiment=name, experiment_id=number)

    def check(self) -> None:
        for key in flatten(self.tags):
            if key.partition(".")[0] in OWN_TAGS:
                raise RefusedError(f"tracking.tags: runner sets '{key}' itself. Use another name.")


@dataclass(frozen=True)
class Job:
    workload: Workload
    model: Model = Model()
    precision: Precision = Precision()
    optimization: Optimization = Optimization()
    hardware: Hardware = Hardware()
    baseline: Baseline = Baseline()
    data: Data = Data()
    timing: Timing = Timing()
    tracking: Tracking = Tracking()
    output_dir: Text = "outputs"
    seed: Seed = 42
    dry_run: bool = False
    reference: Reference | None = None
    resume: bool = False
    profile: bool = False
    # Its `name`, and the keys that the user has set. `runner.tasks.selection` makes it a Task.
    task: dict[str, Any] = field(default_factory=lambda: {"name": "auto"})
    # What task=auto chooses from: the YAML of each installed task.
    task_options: list[dict[str, Any]] = field(default_factory=list)
    # What `precision.recipe` chooses from: the YAML of each installed scheme.
    scheme_options: list[dict[str, Any]] = field(default_factory=list)
    probes: list[dict[str, Any]] = field(default_factory=list)  # the YAML of each installed probe
    # For each side's `precision.calibration`, the prompts that the parent has read from it.
    calibrations: dict[str, list[Any]] = field(default_factory=dict)
    has_pairs: bool = False  # whether the user's file holds pairs of texts
    has_images: bool = False  # whether the user's file cannot be read without its images

    def config(self) -> dict[str, Any]:
        """The resolved config, with the keys that users set."""
        config = {k: v for k, v in dataclasses.asdict(self).items() if k not in DERIVED_KEYS}
        precision = config["precision"]
        precision |= dict.fromkeys(self.all_scheme_keys) | precision.pop("scheme_keys")
        return config

    @property
    def all_scheme_keys(self) -> list[str]:
        """The keys that the installed schemes add to `precision`."""
        keys = dict.fromkeys(key for option in self.scheme_options for key in option)
        return [key for key in keys if key not in ("_target_", "name")]

    def get(self, key: str) -> Any:
        """Returns the value of a key such as `workload.workers`, or None if this job lacks it."""
        group, _, name = key.partition(".")
        if group == "precision" and name in self.precision.scheme_keys:
            return self.precision.scheme_keys[name]
        return getattr(getattr(self, group), name or "name", None)

    def updated(self, values: dict[str, Any]) -> Job:
        """Returns a copy with new values for keys such as `workload.workers`."""
        job = self
        for key, value in values.items():
            group, _, name = key.partition(".")
            change = {name: value}
            if group == "precision" and name not in hints(Precision):
                change = {"scheme_keys": job.precision.scheme_keys | change}
            section = dataclasses.replace(getattr(job, group), **change)
            job = dataclasses.replace(job, **{group: section})
        return job

    def narrowed(self, kind: type[Workload], **changes: Any) -> Job:
        """Returns this job with a workload of `kind`, which inherits the keys that they share."""
        values = {key.name: getattr(self.workload, key.name) for key in dataclasses.fields(kind)}
        values |= {"_target_": f"{kind.__module__}.{kind.__name__}", "name": kind.__name__.lower()}
        return dataclasses.replace(self, workload=kind(**values | changes))

    def as_baseline(self) -> Job:
        assert self.reference, "only a workload with uses_baseline has a baseline"
        return dataclasses.replace(self, **vars(self.reference))

    def check(self) -> None:
        for section in (self.model, self.precision, self.hardware, self.tracking):
            section.check()
        self.optimization.check_config(self)
        if self.reference:
            self.reference.model.check()
            try:
                self.reference.optimization.check_config(self.as_baseline())
            except RefusedError as error:
                reason = str(error).replace("optimization.", "baseline.server.")
                reason = reason.replace(" model.file", " baseline.model.file")
                raise RefusedError(f"For the baseline: {reason}") from None
        if self.data.path and not self.workload.builtin_texts:
            raise RefusedError(
                "This job makes its own inputs and would not read data.path. "
                "Unset it, or unset workload.input_tokens."
            )
        self.workload.check(self)
