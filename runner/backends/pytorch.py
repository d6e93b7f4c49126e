"""A transformers model, run by PyTorch."""

import contextlib
import importlib
import mmap
import tempfile
from collections import Counter
from typing import Any

import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from runner.backends import quantization
from runner.backends.base import DTYPES, Backend, dtype_name
from runner.errors import JobError, UnsupportedError
from runner.job import Job


def uses_autocast(job: Job) -> bool:
    wanted = (
        job.workload.mode == "train" if job.precision.autocast is None else job.precision.autocast
    )
    return wanted and job.precision.format in ("fp16", "bf16")


def weights_dtype(job: Job, usual_compute_dtype: torch.dtype) -> torch.dtype:
    """Of the weights that are not quantized."""
    precision = job.precision
    if not precision.quantized:
        return torch.float32 if uses_autocast(job) else DTYPES[precision.format]
    if name := precision.compute_dtype:
        return DTYPES.get(name) or getattr(torch, name)
    return usual_compute_dtype


class Eager(Backend):
    @property
    def dtype(self) -> torch.dtype:
        return weights_dtype(self.job, self.device.compute_dtype)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return DTYPES[self.job.precision.format] if uses_autocast(self.job) else None

    def arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        if not self.autocast_dtype:
            return super().arithmetic()
        return torch.autocast(torch.device(self.device.name).type, self.autocast_dtype)

    def load(self, task: str) -> None:
        precision, checkpoint = self.job.precision, self.checkpoint
        if self.job.model.file:
            raise UnsupportedError("model.file is an ONNX file. Use optimization=onnx.")
        if precision.format == "int8" and precision.recipe not in (None, "bitsandbytes"):
            raise UnsupportedError(f"The recipe {precision.recipe} needs optimization=onnx.")
        quantization.check_saved(precision, checkpoint.saved_quantization)
        if self.device.emulates(dtype := self.autocast_dtype or self.dtype):
            self.warn(f"This device has no {dtype_name(dtype)} arithmetic, so it is emulated.")
        loader = self._import_class(task)
        if self.job.model.random_weights:
            self._make_random(loader, task)
        else:
            self.channel.stage(f"fetching the weights of {self.job.model.name}")
            checkpoint.fetch_weights()
            self._read(loader, task, checkpoint.name, checkpoint.where)
        if precision.quantized:
            quantization.bind(self.model, precision, self.dtype)
        tensors = [
            *self.model.parameters(),
            *self.model.buffers(),
            *quantization.scales(self.model),
        ]
        self.found.metrics |= {
            "parameters": sum(map(quantization.count_values, self.model.parameters())),
            "weights_bytes": sum(tensor.nbytes for tensor in tensors),
        }

    def _read(self, loader: Any, task: str, name: str, where: dict[str, Any]) -> None:
        options = where | self._options() | {"local_files_only": True, "output_loading_info": True}
        self.channel.stage("loading the model")
        with self.timed("load_s"):
            self.model, report = loader.from_pretrained(name, **options)
            _make_resident(self.model)
        # A plain encoder's pooler is not used, and a masked language model was saved without one.
        if missing := sorted(key for key in report["missing_keys"] if task or "pooler" not in key):
            raise JobError(
                f"The checkpoint lacks {len(missing)} weights that this workload needs, such as "
                f"{missing[0]}; they would be random. Use a model that was trained for the task."
            )

    def _make_random(self, loader: Any, task: str) -> None:
        """Made on the CPU, so that a seed gives the same weights on any device."""
        self.channel.stage("making random weights")
        torch.manual_seed(self.job.seed)
        model = self.checkpoint.random_model(task, dtype=torch.float32)
        if not (self.job.precision.quantized or self.job.hardware.device_map):
            self.model = model.to(self.device.name, self.dtype).eval()
            return
        # Quantizing and spreading over GPUs happen only as files are read.
        with tempfile.TemporaryDirectory(dir=self.channel.scratch) as folder:
            model.save_pretrained(folder)
            del model
            self._read(
                loader, task, folder, {"trust_remote_code": self.job.model.trust_remote_code}
            )

    def _import_class(self, task: str) -> Any:
        """Imports the model's code now: that takes seconds, and is no part of loading weights."""
        auto = self.checkpoint.auto_class(task)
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
        if self.job.precision.quantized:
            importlib.import_module("bitsandbytes")
            importlib.import_module("transformers.integrations.bitsandbytes")
        return auto

    def _options(self) -> dict[str, Any]:
        options = {"dtype": self.dtype, "config": self.config}
        precision, device_map = self.job.precision, self.job.hardware.device_map
        if self.device.is_cuda or precision.quantized:
            options["device_map"] = (self.device.is_cuda and device_map) or {"": self.device.name}
        if precision.quantized and not self.checkpoint.saved_quantization:
            options["quantization_config"] = quantization.settings(precision, self.dtype)
        return options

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
            **quantization.observe(self.model),
        }
        if self.autocast_dtype:
            observed["autocast"] = dtype_name(self.autocast_dtype)
        if self.device.is_cuda:
            observed["tf32"] = torch.backends.cuda.matmul.allow_tf32
            observed["offloaded"] = any(not name.startswith("cuda") for name in devices)
        if observed.get("offloaded"):
            self.warn("Part of the model was offloaded to the CPU or the disk, which slows it.")
        if observed.get("quantized_compute_dtype", observed["dtype"]) != observed["dtype"]:
            self.warn(
                "On this CPU, bitsandbytes computes 4-bit layers in bfloat16. To hold it to FP32, "
                "set precision.compute_dtype=fp32."
            )
        return observed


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
