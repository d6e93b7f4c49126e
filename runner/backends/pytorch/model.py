"""Loads a transformers model at the job's precision, and reads back what it holds."""

import contextlib
import mmap
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from runner.backends import scheme_choice
from runner.backends.harness import Harness
from runner.backends.pytorch import attention, last_eos, published, quantization
from runner.backends.scheme import EAGER, TorchScheme
from runner.backends.transformers_model import TransformersModel, decoder_bytes
from runner.errors import JobError, UnsupportedError, out_of_memory
from runner.models import memory
from runner.system import hub_kernels
from runner.system.device import DTYPES, dtype_name


class EagerModel(TransformersModel):
    uses_torch_memory = True
    kernels: set[str] | None = None  # the attention kernels that the first call ran

    def __init__(self, harness: Harness, head: str, engine: str = EAGER) -> None:
        super().__init__(harness)
        self.head, self.config, self.device = head, harness.config, harness.device
        self.scheme: TorchScheme | None = scheme_choice.choose(harness, engine, self._cannot_run)
        dtype = self.autocast_dtype or self.dtype
        attention.check(self.job.optimization.attention, self.device.name, dtype)
        harness.warn_if_emulated(dtype)
        loader = self._import_class()
        must_download = not (self.job.model.random_weights or self.checkpoint.has_weights)
        if self.job.dry_run or must_download:
            self._check_memory()
        harness.stop_if_dry_run()
        if self.job.model.random_weights:
            self._make_random(loader)
        else:
            files = self.checkpoint.merged or self.checkpoint
            files.fetch_weights()
            self._load(loader, files.name, files.where)
        if head == "SequenceClassification":
            last_eos.install(self.model)
        if hub_kernels.are_asked_for():
            harness.channel.stage("fetching kernels")
            hub_kernels.apply(self.model)
        if self.scheme:
            self._record_quantized()
        weights = (*self.model.parameters(), *self._scales(self.model))
        metrics, count = harness.measurement.metrics, quantization.count_parameters(self.model)[1]
        metrics["weights_bytes"] = _distinct_bytes(*weights, *self.model.buffers())
        metrics["bits_per_weight"] = 8 * _distinct_bytes(*weights) / count

    @property
    def is_sharded(self) -> bool:
        return bool(self.job.hardware.device_map) and self.device.is_cuda

    @property
    def dtype(self) -> torch.dtype:
        return memory.weights_dtype(self.job, self.device.compute_dtype)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return DTYPES[self.job.precision.format] if memory.uses_autocast(self.job) else None

    def place(self, inputs: dict[str, Any]) -> dict[str, Any]:
        placed = super().place(inputs).items()
        return {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in placed}

    @contextlib.contextmanager
    def arithmetic(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.autocast_dtype:
                kind = torch.device(self.device.name).type
                stack.enter_context(torch.autocast(kind, self.autocast_dtype))
            stack.enter_context(attention.only(self.job.optimization.attention))
            if self.kernels is None:
                stack.enter_context(self.watch_kernels())
            yield

    def watch_kernels(self) -> contextlib.AbstractContextManager[Any]:
        self.kernels = set()
        return attention.watch(self.kernels)

    def _cannot_run(self, scheme: TorchScheme) -> str | None:
        saved = self.checkpoint.saved_quantization
        fix = "Use optimization=eager, and unset precision.recipe."
        if self.checkpoint.published:
            fix = "Unset hardware.device_map, or use precision=bf16."
        elif saved and not scheme.saved_format(saved):
            return f"The recipe {scheme.name} takes float weights. {fix}"
        if self.is_sharded and not scheme.takes_device_map:
            return f"The recipe {scheme.name} takes weights on one device. {fix}"
        return None

    def _scales(self, module: torch.nn.Module) -> list[torch.Tensor]:
        return self.scheme.scales(module) if self.scheme else []

    def _record_quantized(self) -> None:
        quantized, total, embeddings = quantization.count_parameters(self.model)
        if not quantized:
            fix = "Use fp16 or bf16."
            if self.checkpoint.is_convolutional:
                fix += " For convolutions, use optimization=onnx precision=int8."
            raise JobError(f"{self.job.precision.format} converted no layer of this model. {fix}")
        self.harness.record_quantized(quantized, total, embeddings)

    def _check_memory(self) -> None:
        bytes_per_weight = self.scheme.bytes_per_weight if self.scheme else None
        needed = memory.weights_bytes(self.checkpoint, bytes_per_weight, self.dtype)
        available = self.device.limit or self.device.free_bytes()
        if needed > available and not self.is_sharded:
            raise out_of_memory(f"the weights take {needed >> 20:,} MiB, of {available >> 20:,}")

    def _count_and_quantize(self) -> None:
        """Counts first, since quantizing gives a tied head weights of its own."""
        parameters = sum(map(quantization.count_values, self.model.parameters()))
        self.harness.measurement.metrics["parameters"] = parameters
        if self.scheme:
            with torch.no_grad():
                self.scheme.convert(self.model, self.harness)

    def _load(self, loader: Any, name: str, where: dict[str, Any]) -> None:
        options = where | self._options() | {"local_files_only": True, "output_loading_info": True}
        self.harness.channel.stage("loading the model")
        with self.harness.timed("load_s"):
            if self.checkpoint.published:
                self.model, report = published.load(self.harness, loader, options)
            else:
                self.model, report = loader.from_pretrained(name, **options)
            self._count_and_quantize()
            _make_resident(self.model)
        task = self.harness.task
        if missing := sorted(k for k in report["missing_keys"] if task.needs_weight(k, self.head)):
            raise JobError(
                f"The checkpoint lacks {len(missing)} weights that this workload needs, such as "
                f"{missing[0]}; they would be random. Use a model that was trained for the task."
            )
        unused = [k for k in report["unexpected_keys"] if k.endswith("weight") and "pool" not in k]
        if unused and not self.checkpoint.unused_head:
            self.harness.warn(
                f"{type(self.model).__name__} leaves {len(unused)} of the checkpoint's weights "
                f"unused, such as {min(unused)}. If they are a head, set task to one that runs it."
            )

    def _make_random(self, loader: Any) -> None:
        """Initializes on the CPU, so that a seed gives the same weights on any device."""
        self.harness.channel.stage("making random weights")
        torch.manual_seed(self.job.seed)
        model = self.checkpoint.random_model(self.head, dtype=torch.float32, **self._attention())
        if not (self.job.precision.quantized or self.job.hardware.device_map):
            self.model = model.to(self.device.name, self.dtype).eval()
            self._count_and_quantize()
            return
        # transformers quantizes and shards over GPUs only while it loads from files.
        with tempfile.TemporaryDirectory(dir=self.harness.channel.scratch) as folder:
            model.save_pretrained(folder)
            del model
            self._load(loader, folder, {"trust_remote_code": self.job.model.trust_remote_code})

    def _import_class(self) -> Any:
        """Imports the model's code first, since that takes seconds and is not load time."""
        auto = self.checkpoint.auto_class(self.head)
        remote = getattr(self.config, "auto_map", {}).get(auto.__name__)
        if remote and self.job.model.trust_remote_code:
            get_class_from_dynamic_module(
                remote, self.checkpoint.name, revision=self.checkpoint.commit
            )
        elif not auto._model_mapping.get(type(self.config), None):
            raise UnsupportedError(
                f"transformers has no {auto.__name__} for a {self.config.model_type} model. "
                "Choose another model or workload."
            )
        elif self._attention().get("attn_implementation") == "sdpa":
            classes = auto._model_mapping[type(self.config)]
            if not getattr(classes, "_supports_sdpa", True):
                raise UnsupportedError(
                    f"A {self.config.model_type} model does not use PyTorch's attention kernels. "
                    "Use optimization.attention=auto."
                )
        if self.scheme:
            self.scheme.import_libraries()
        return auto

    def _attention(self) -> dict[str, Any]:
        name = attention.implementation(self.job.optimization.attention)
        return {"attn_implementation": name} if name else {}

    def _options(self) -> dict[str, Any]:
        options = {"dtype": self.dtype, "config": self.config, **self._attention()}
        options["use_kernels"] = False  # their download is not load time
        if self.scheme:
            options |= self.scheme.load_options(self.harness, self.dtype)
        if self.is_sharded:
            options["device_map"] = self.job.hardware.device_map
            options["max_memory"] = self.device.max_memory()
        elif self.device.is_cuda:
            options["device_map"] = {"": self.device.name}
        return options

    def decoder_bytes(self) -> tuple[int, int]:
        return decoder_bytes(self.model, self._scales)

    def observe(self) -> dict[str, Any]:
        sizes: Counter[str] = Counter()
        for parameter in self.model.parameters():
            sizes[dtype_name(parameter.dtype)] += parameter.nbytes
        floats = [name for name, _ in sizes.most_common() if "float" in name]
        devices = {str(parameter.device) for parameter in self.model.parameters()}
        observed = {
            "architecture": type(self.model).__name__,
            "device": ", ".join(sorted(devices)),
            # T5 keeps some layers in FP32 when it is asked for fp16.
            "dtype": dtype_name(self.dtype) if dtype_name(self.dtype) in floats else floats[0],
            "bytes_by_dtype": dict(sizes),
            "threads": torch.get_num_threads(),
            "attention_implementation": self.model.config._attn_implementation,
            "quantized_layers": 0,
        }
        if self.scheme:
            observed |= self.scheme.observe(self.model)
        if self.kernels is not None:
            requested = self.job.optimization.attention
            observed["attention"] = attention.describe(requested, self.kernels)
        if self.autocast_dtype:
            observed["autocast"] = dtype_name(self.autocast_dtype)
        if self.device.is_cuda:
            observed["tf32"] = torch.backends.cuda.matmul.allow_tf32
            is_offloaded = any(not name.startswith("cuda") for name in devices)
            observed["offloaded"] = is_offloaded
            if is_offloaded:
                self.harness.warn(
                    "Part of the model was offloaded to the CPU or the disk, which slows it."
                )
        else:
            observed["cpu_capability"] = torch.backends.cpu.get_cpu_capability()
        if self.scheme:
            self.harness.warn(*self.scheme.warnings(self.model))
        return observed


def _distinct_bytes(*tensors: torch.Tensor) -> int:
    return sum({id(tensor): tensor.nbytes for tensor in tensors}.values())


def _make_resident(model: torch.nn.Module) -> None:
    """Reads the weights that are still only mapped from their file.

    Otherwise the load time would leave out the reading. And where some weights were converted,
    the rest would keep the whole file mapped, so a quantized model would seem no smaller.
    """
    weights = [weight for weight in model.parameters() if weight.device.type == "cpu"]
    mapped = [weight for weight in weights if not weight.untyped_storage().resizable()]
    for weight in mapped:
        if len(mapped) < len(weights):
            weight.data = weight.data.clone()
        else:
            weight.data.reshape(-1)[:: mmap.PAGESIZE // weight.element_size()].sum()
