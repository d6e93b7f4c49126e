"""A causal model whose matrices stay in its files, and are read each time that they are needed."""

import copy
import functools
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from runner.errors import JobError, one_line
from runner.models.checkpoint import Checkpoint

Read = Callable[[], torch.Tensor]  # gives a weight in the type that it was saved in

# Those whose files hold the weights as the model uses them, under names that are known here.
_MODEL_TYPES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "phi", "phi3"),
    *("olmo2", "olmoe", "gemma", "gemma2", "gemma3_text", "gpt2"),
    *("granite", "granitemoe", "granitemoehybrid"),
)
_FOR_IMAGES = re.compile("vision_tower|multi_modal_projector")  # which no text reaches
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_ALL_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
# How the files of Gemma 3, Mixtral and Granite spell what transformers has renamed.
_SAVED_SPELLINGS = (
    {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    {
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".down_proj.": ".w2.",
        ".up_proj.": ".w3.",
    },
    {
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "router.weight": "router.layer.weight",
    },
)


class Tensors(Mapping[str, torch.Tensor]):
    """Each access maps the tensor's file anew, so its pages leave this process along with it."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._reads: dict[str, Read] = {}
        for path in files:
            try:
                self._reads |= _reads_in(path)
            except (safetensors.SafetensorError, RuntimeError, EOFError) as error:
                raise JobError(
                    f"{path} is damaged. Save or download the model again. ({one_line(error, 200)})"
                ) from error

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._reads[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._reads

    def __iter__(self) -> Iterator[str]:
        return iter(self._reads)

    def __len__(self) -> int:
        return len(self._reads)


def _reads_in(path: Path) -> dict[str, Read]:
    if path.suffix == ".json":  # the shards' index
        return {}
    if path.suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
        return {name: functools.partial(_read_safetensor, path, name) for name in names}
    load: Any = functools.partial(torch.load, path, "cpu", weights_only=True, mmap=True)
    if not zipfile.is_zipfile(path):  # the format before PyTorch 1.6, which cannot be mapped
        load = functools.cache(functools.partial(load, mmap=False))
    return {name: functools.partial(lambda key: load()[key], name) for name in load()}


def _read_safetensor(path: Path, name: str) -> Any:
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(name)


def reads_all_of(checkpoint: Checkpoint) -> bool:
    """Whether `fill` gives every weight of this model as transformers would."""
    has_own_code = "auto_map" in checkpoint.saved_config and checkpoint.model.trust_remote_code
    is_known = checkpoint.head == "CausalLM" and checkpoint.config.model_type in _MODEL_TYPES
    return is_known and not has_own_code


def empty_model(checkpoint: Checkpoint, config: Any = None) -> Any:
    """In FP32, with parameters on the meta device, and real buffers such as rotary frequencies."""

    def to_meta(module: nn.Module, name: str, weight: Any) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), requires_grad=False)

    options = {"dtype": torch.float32, "trust_remote_code": checkpoint.model.trust_remote_code}
    config = copy.deepcopy(config or checkpoint.config)
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return checkpoint.auto_class(checkpoint.head).from_config(config, **options).eval()


def layers_of(model: Any) -> list[Any]:
    """The layers that a text passes through, in their order."""
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, GradientCheckpointingLayer) and not _FOR_IMAGES.search(name)
    ]


def fill(
    model: Any, tensors: Mapping[str, torch.Tensor], warn: Callable[[str], None]
) -> dict[str, Read]:
    """Loads an empty model's vectors, routers and embeddings, with any head that is tied to those.

    The matrices stay empty. Returns how to read each of them, by its name in the model.
    """
    saved = _Saved(tensors, model.base_model_prefix)
    names_by_weight = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if not _FOR_IMAGES.search(name):
            names_by_weight[weight].append(name)
    matrices: dict[str, Read] = {}
    missing = []
    for weight, names in names_by_weight.items():
        reads = {name: read for name in names if (read := saved.read_of(name, weight.shape))}
        if not reads:
            missing.append(names[0])
        elif len(names) == 1 and _is_matrix(model, names[0]):
            matrices |= reads
        else:
            _load_tied(model, names, reads)
    if missing:
        raise JobError(
            f"The checkpoint lacks {len(missing)} weights that this workload needs, such as "
            f"{min(missing)}; they would be random. Use a model that was trained for the task."
        )
    unused = [key for key in saved.unused if key.endswith("weight") and not _FOR_IMAGES.search(key)]
    if unused:
        warn(
            f"{type(model).__name__} leaves {len(unused)} of the checkpoint's weights unused, "
            f"such as {min(unused)}. If they are a head, set task to one that runs it."
        )
    return matrices


def put(model: Any, name: str, values: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    if not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, requires_grad=False)
    setattr(model.get_submodule(path), attribute, values)


def widened(values: torch.Tensor) -> torch.Tensor:
    """A copy in FP32, which keeps no file mapped."""
    return values.to(torch.float32, copy=True)


def _is_matrix(model: Any, name: str) -> bool:
    module = model.get_submodule(name.rpartition(".")[0])
    axes = model.get_parameter(name).ndim
    return axes == 3 or (axes == 2 and isinstance(module, nn.Linear | transformers.Conv1D))


def _load_tied(model: Any, names: list[str], reads: dict[str, Read]) -> None:
    """As in transformers 5, weights that were saved with different values are not tied."""
    first, *others = reads
    shared = nn.Parameter(widened(reads[first]()), requires_grad=False)
    for name in names:
        if name in others and not torch.equal(own := widened(reads[name]()), shared):
            put(model, name, own)
        else:
            put(model, name, shared)


class _Saved:
    """Finds a model's weights among the tensors of its files."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], prefix: str) -> None:
        self._tensors, self._prefix = tensors, prefix
        self.unused = set(tensors)

    def read_of(self, name: str, shape: torch.Size) -> Read | None:
        read = self._find(name) or self._one_expert(name) or self._all_experts(name, shape)
        return functools.partial(_with_shape, read, name, shape) if read else None

    def _find(self, name: str) -> Read | None:
        spellings = [name, name.removeprefix(f"{self._prefix}.")]
        for changes in _SAVED_SPELLINGS:
            spellings.append(name)
            for ours, saved in changes.items():
                spellings[-1] = spellings[-1].replace(ours, saved)
        for key in spellings:
            if key in self._tensors:
                self.unused.discard(key)
                return functools.partial(self._tensors.__getitem__, key)
        return None

    def _one_expert(self, name: str) -> Read | None:
        """From a tensor that holds all of a layer's experts."""
        if not (match := _ONE_EXPERT.fullmatch(name)):
            return None
        experts, number, part = match.groups()
        if part == "down":
            down = self._find(f"{experts}.down_proj")
            return (lambda: down()[int(number)]) if down else None
        both = self._find(f"{experts}.gate_up_proj")
        return (lambda: both()[int(number)].chunk(2)[part == "up"]) if both else None

    def _all_experts(self, name: str, shape: torch.Size) -> Read | None:
        """From a tensor for each expert."""
        if not (match := _ALL_EXPERTS.fullmatch(name)):
            return None
        experts, parts = match[1], match[2].split("_")
        names = [f"{experts}.{n}.{part}_proj.weight" for n in range(shape[0]) for part in parts]
        reads = [read for read in map(self._find, names) if read]
        if len(reads) < len(names):
            return None
        return lambda: torch.cat([read() for read in reads]).unflatten(0, (shape[0], -1))


def _with_shape(read: Read, name: str, shape: torch.Size) -> torch.Tensor:
    values = read()
    if values.shape != shape:
        raise JobError(
            f"The checkpoint's {name} has the shape {list(values.shape)}, and its config asks for "
            f"{list(shape)}. Check config.json and model.config."
        )
    return values
