"""What a back end is: its config, what it can run, and how it loads a model.

Every worker imports this module and the default back end's, so they need no library.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from runner.backends.decoding import Decoding
from runner.errors import UnsupportedError
from runner.job import Job, Mode, Optimization
from runner.schema import build

if TYPE_CHECKING:
    from runner.backends.harness import Harness
    from runner.backends.loaded import LoadedModel

_WORK = {"forward": "forward pass", "generate": "generation loop", "train": "training step"}
_DECODER_KEYS = ("block_size", "float_head")  # of `precision`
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
class Setting:
    """A precision that a back end offers to the tuner."""

    precision: str
    recipe: str | None = None
    # Why it is unlikely to be the fastest. The tuner then tries it only if nothing else helps.
    doubt: str | None = None
    block_size: int | None = None
    compute_dtype: str | None = None
    float_head: bool | None = None

    SAVES_MEMORY: ClassVar[str] = "it saves memory, and costs time"


@dataclass(frozen=True)
class Target:
    """What is being tuned, and on which device."""

    mode: Mode
    is_cuda: bool
    emulated: list[str]  # the precisions that the device has no arithmetic for
    medium: str | None = None  # "image" or "audio", where the inputs are no texts
    layers: int = 0  # the decoder's, where there is one; 0 where the config does not tell

    def settings(self, *precisions: str) -> list[Setting]:
        return [
            Setting(name, doubt=f"this device only emulates {name}")
            if name in self.emulated
            else Setting(name)
            for name in precisions
        ]


class Tried(NamedTuple):
    job: Job
    speedup: float


@dataclass(frozen=True)
class Backend(Optimization, ABC):
    """A subclass's fields are the keys of its YAML file. Its module imports no heavy library."""

    modes: ClassVar[tuple[Mode, ...]] = ("forward",)
    precisions: ClassVar[tuple[str, ...]] = ("fp32", "tf32", "fp16", "bf16", "int8", "nf4", "fp4")
    media: ClassVar[tuple[str, ...]] = ()  # what it takes besides text: "image", "audio"
    is_pytorch: ClassVar[bool] = False  # whether attention kernels and autocast apply
    # Whether a new batch size or thread count costs a new set-up, as a compile does.
    specializes: ClassVar[bool] = False
    casts_at_load: ClassVar[bool] = True  # or else its files hold the job's precision
    is_served: ClassVar[bool] = False  # whether it is a `runner.backends.served.ServedBackend`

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

    def check(self, job: Job) -> None:
        """Raises UnsupportedError, before anything is fetched."""
        if job.model.is_gguf and not self.is_served:
            raise UnsupportedError(
                f"model.file is a GGUF file, which optimization={self.name} cannot run. "
                "Use optimization=llama_cpp."
            )
        if job.workload.mode not in self.modes:
            other_way = "workload=generation, or " * (self.modes == ("generate",))
            raise UnsupportedError(
                f"optimization={self.name} has no {_WORK[job.workload.mode]}. "
                f"Use {other_way}optimization=eager."
            )
        if job.precision.format not in self.precisions:
            other = "onnx" if job.precision.format == "int4" else "eager"
            raise UnsupportedError(
                f"optimization={self.name} has no {job.precision.format}. "
                f"Use {', '.join(self.precisions)}, or optimization={other}."
            )
        for key in _DECODER_KEYS:
            if getattr(job.precision, key) and not self.has_blocks(job):
                raise UnsupportedError(
                    f"precision.{key} is for generation with optimization=onnx or openvino, "
                    "in int8 or int4. Unset it."
                )
        if not self.is_pytorch and (self.attention != "auto" or job.precision.autocast):
            raise UnsupportedError(
                f"optimization={self.name} chooses its own attention, and has no autocast. "
                "Use optimization.attention=auto, and unset precision.autocast."
            )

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
        """The packages that an export needs to run it. Without torch among them, it gets none."""
        uses_bitsandbytes = job.precision.quantized and job.precision.recipe != "weight_only"
        accelerate = ["accelerate"] * (is_cuda or uses_bitsandbytes)
        return ["torch", *accelerate, *["bitsandbytes"] * uses_bitsandbytes]

    def has_blocks(self, job: Job) -> bool:
        """Whether `precision.block_size` and `precision.float_head` apply."""
        return False

    def is_offered(self, job: Job) -> bool:
        """Whether a tune of `job` tries it without being told to."""
        return True

    def candidates(self, target: Target) -> list[Setting]:
        """What the tuner should try, the one that is likely the fastest first."""
        return [Setting("fp32")]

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
