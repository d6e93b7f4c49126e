"""What a back end is: its config, what it can run, and how it loads a model.

Every worker imports this module and the default back end's, so they need no library.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from runner.backends import scheme_choice
from runner.backends.candidates import Setting, Target, Tried
from runner.backends.decoding import Decoding
from runner.errors import UnsupportedError
from runner.job import Job, Mode, Optimization, Precision
from runner.schema import build

if TYPE_CHECKING:
    from runner.backends.harness import Harness
    from runner.backends.loaded import LoadedModel
    from runner.models.files import Files
    from runner.tasks.task import Task

_OTHER_WAYS = {"int4": "optimization=onnx", "int10": "for text generation optimization=native"}
_WORK = {"forward": "forward pass", "generate": "generation loop", "train": "training step"}
_TEXT_KINDS = ("text", "pair", "chat", "search_text")
# The entries of a generation config that transformers' own loop applies. The others need code from
# the Hub, or change the prompt or the number of answers.
TRANSFORMERS_SETTINGS = (
    *("sequence_bias", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "remove_invalid_values"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "stop_strings", "max_time"),
    *("length_penalty", "early_stopping", "exponential_decay_length_penalty", "renormalize_logits"),
    *("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
)


@dataclass(frozen=True)
class Backend(Optimization, ABC):
    """A subclass's fields are the keys of its YAML file. Its module imports no heavy library."""

    modes: ClassVar[tuple[Mode, ...]] = ("forward",)
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "fp16", "bf16", "int8", "nf4", "fp4")
    media: ClassVar[tuple[str, ...]] = ()  # what it takes besides text: "image", "audio"
    is_pytorch: ClassVar[bool] = False  # whether attention kernels and autocast apply
    casts_at_load: ClassVar[bool] = True  # or else its files hold the job's precision
    is_served: ClassVar[bool] = False  # whether it is a `runner.backends.server.Server`
    tuning_order: ClassVar[int] = 50  # a tune tries a back end with a lower one first

    @property
    def decoding_settings(self) -> tuple[str, ...]:
        """The entries of `Decoding.settings` that it applies as transformers does."""
        return ()

    @property
    def takes_threads(self) -> bool:
        """Whether `hardware.threads` reaches it."""
        return True

    @abstractmethod
    def load(self, harness: Harness, head: str) -> LoadedModel:
        """`head` ends the name of a transformers auto class, such as CausalLM. "" is AutoModel."""

    def engine(self, mode: Mode) -> str | None:
        """The engine under which schemes list it. None if it quantizes by itself, or not at all."""
        return None

    def has_format(self, job: Job) -> bool:
        """Whether it runs the job's precision, by itself or through a scheme."""
        if job.precision.format in self.precisions:
            return True
        engine = self.engine(job.workload.mode)
        return bool(engine and scheme_choice.able(job, engine))

    def runs(self, task: Task) -> bool:
        """Whether it takes the task's kind of input."""
        return all(kind in (*_TEXT_KINDS, *self.media) for kind in task.takes)

    def suits(self, target: Target) -> bool:
        """Whether it can run what is being tuned."""
        return target.mode in self.modes and (not target.task or self.runs(target.task))

    def check(self, job: Job) -> None:
        """Raises UnsupportedError, before anything is fetched."""
        if job.model.is_gguf and not self.is_served:
            raise UnsupportedError(
                f"model.file is a GGUF file, which optimization={self.name} cannot run. "
                "Use optimization=llama_cpp."
            )
        if job.workload.mode not in self.modes:
            other_way = "workload=generation, or " if self.modes == ("generate",) else ""
            raise UnsupportedError(
                f"optimization={self.name} has no {_WORK[job.workload.mode]}. "
                f"Use {other_way}optimization=eager."
            )
        if not self.has_format(job):
            other = _OTHER_WAYS.get(job.precision.format, "optimization=eager")
            raise UnsupportedError(
                f"optimization={self.name} has no {job.precision.format}. "
                f"Use {', '.join(self.precisions)}, or {other}."
            )
        engine = self.engine(job.workload.mode)
        schemes = scheme_choice.possible(job, engine) if engine and not job.model.file else []
        scheme_choice.unused_keys(job, schemes)  # refuses some keys; `load` warns of the others
        if not self.is_pytorch and (self.attention != "auto" or job.precision.autocast):
            raise UnsupportedError(
                f"optimization={self.name} chooses its own attention, and has no autocast. "
                "Use optimization.attention=auto, and unset precision.autocast."
            )

    def check_files(self, job: Job, files: Files) -> None:
        """Raises UnsupportedError for what `files.saved_config` rules out. It needs no torch."""

    def check_decoding(self, decoding: Decoding) -> None:
        """Raises UnsupportedError where its text would not be that of transformers' `generate`."""
        names = [name for name in decoding.settings if name not in self.decoding_settings]
        if not names:
            return
        fix = "Set " + " ".join(f"model.generation_config.{name}=null" for name in names)
        if set(names) <= set(TRANSFORMERS_SETTINGS):
            fix += ", or use optimization=eager"
        raise UnsupportedError(
            f"optimization={self.name} cannot apply {' or '.join(names)}, which the model's "
            f"generation config sets. {fix}."
        )

    def requirements(self, job: Job, is_cuda: bool) -> list[str]:
        """What an export needs besides its scheme's packages. Without torch, it gets none."""
        return ["torch", "accelerate"] if is_cuda else ["torch"]

    def needs_vnni(self, harness: Harness) -> bool:
        """Whether the loaded model multiplies by full int8 weights, which needs VNNI on x86."""
        if harness.scheme:
            return harness.scheme.may_overflow and not harness.scheme.reduce_range
        # A ready-made file has a range of its own.
        return harness.job.precision.format == "int8" and bool(harness.job.model.file)

    def is_offered(self, job: Job) -> bool:
        """Whether a tune of `job` tries it without being told to."""
        return True

    def candidates(self, target: Target) -> list[Setting]:
        """What the tuner should try besides the schemes' settings, the likeliest first."""
        return [Setting("fp32")]

    def settings(self, job: Job, target: Target) -> list[Setting]:
        """Its own candidates and those of its schemes, the likeliest first."""
        settings = list(self.candidates(target))
        if scheme_choice.is_published(job):  # whose weights are not rounded again
            settings = [own for own in settings if not Precision(format=own.precision).quantized]
        if engine := self.engine(target.mode):
            for scheme in scheme_choice.installed(job, engine):
                if scheme.runs_on_cuda or not target.is_cuda:
                    settings += scheme.candidates(target)
        return sorted(settings, key=lambda setting: -setting.priority)

    def tuning_axes(self, target: Target) -> dict[str, list[Any]]:
        """Keys of this back end that the tuner may vary, each with the values to try."""
        return {}

    def outclassed(self, job: Job, target: Target, tried: list[Tried], leader: Tried) -> str | None:
        """Says why `job` is unlikely to beat the leader, given each setting's first trial."""
        return None

    def setup_cost(self, target: Target) -> float:
        """How long a first job takes to get ready, where loading the weights alone is 1."""
        return 2


def backend_of(job: Job) -> Backend:
    backend = job.optimization
    backend = backend if isinstance(backend, Backend) else build(Optimization, vars(backend))
    assert isinstance(backend, Backend), f"{backend._target_} must extend Backend"
    return backend
