"""Everything that differs between the CPU and CUDA: selection, synchronization and memory."""

import contextlib
import functools
import os
from typing import Any

import torch

from runner.errors import JobError, UnsupportedError, is_out_of_memory, one_line
from runner.job import Hardware
from runner.system import gpus, machine, tf32

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
# The share that a device map fills with weights. transformers leaves room only if given no limit.
_WEIGHTS_SHARE = 0.9
_NATIVE_ON_CPU = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "asimdhp"},
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Device:
    """The CPU."""

    name = "cpu"
    limit: int | None = None
    threads = 1  # of this worker
    warnings: tuple[str, ...] = ()

    @property
    def is_cuda(self) -> bool:
        return self.name.startswith("cuda")

    @property
    def compute_dtype(self) -> torch.dtype:
        """The default dtype of a quantized model's arithmetic and unquantized layers."""
        return torch.float32

    def synchronize(self) -> None:
        pass

    def rest_torch(self) -> None:
        """For another engine, on whose cores PyTorch's threads would spin."""
        torch.set_num_threads(1)

    def emulates(self, dtype: torch.dtype) -> bool:
        needed = _NATIVE_ON_CPU.get(dtype)
        return needed is not None and not needed.intersection(machine.instruction_sets())

    def use_tf32(self, enabled: bool) -> None:
        if enabled:
            raise UnsupportedError("TF32 needs an NVIDIA GPU, Ampere or newer. Use precision=fp32.")

    def free_bytes(self) -> int:
        """The most memory that this process can use."""
        return machine.data_bytes() + int(machine.FREE_SHARE * machine.available_bytes())

    def limit_memory(self, limit: int) -> None:
        if (used := machine.data_bytes()) >= limit:
            reason = f"The libraries alone take {used / 2**20:.0f} MiB."
            raise JobError(f"{reason} Raise hardware.memory_limit.", "oom")
        self.limit = limit
        machine.limit_data(limit)

    def max_memory(self) -> dict[int | str, int] | None:
        """What a device map may fill under the memory limit, as transformers takes it."""
        return None

    def lift_limit(self) -> None:
        """Removes the memory limit, for work after the measurement that it should not cover."""
        machine.limit_data(None)

    def stay_within_free_memory(self) -> None:
        machine.limit_data(self.free_bytes())

    def reset_peaks(self) -> None:
        machine.reset_peak_rss()

    def peaks(self) -> dict[str, float]:
        peak = machine.peak_rss_bytes()
        peaks: dict[str, float] = {"peak_rss_bytes": peak} if peak else {}
        if self.limit:
            peaks["peak_limited_bytes"] = self._peak_limited()
        return peaks

    def _peak_limited(self) -> int:
        return machine.peak_data_bytes()

    def environment(self) -> dict[str, Any]:
        return {}


class Cuda(Device):
    """One GPU, or all the visible ones under a device map. An index counts visible GPUs."""

    def __init__(self, indices: list[int]) -> None:
        self.indices, self.name = indices, f"cuda:{indices[0]}"
        torch.cuda.set_device(indices[0])
        for index in indices:
            # Starts CUDA outside the load time, and fails on a card that the build has no code for.
            torch.ones(1, device=f"cuda:{index}").add_(1).item()

    @property
    def _is_ampere(self) -> bool:
        return all(torch.cuda.get_device_capability(index)[0] >= 8 for index in self.indices)

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._is_ampere else torch.float16

    def synchronize(self) -> None:
        for index in self.indices:
            torch.cuda.synchronize(index)

    def emulates(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and not self._is_ampere

    def use_tf32(self, enabled: bool) -> None:
        if not self._is_ampere or (enabled and os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"):
            super().use_tf32(enabled)
        tf32.switch(enabled)  # cuDNN uses TF32 unless told not to

    def free_bytes(self) -> int:
        # Kernels that load later, and cuBLAS, take memory outside PyTorch's allocator.
        return sum(torch.cuda.mem_get_info(index)[0] - 2**29 for index in self.indices)

    def limit_memory(self, limit: int) -> None:
        self.limit = limit
        for index in self.indices:
            total = torch.cuda.mem_get_info(index)[1]
            share = min(1.0, limit / len(self.indices) / total)
            torch.cuda.set_per_process_memory_fraction(share, index)

    def max_memory(self) -> dict[int | str, int] | None:
        if not self.limit:
            return None
        room: dict[int | str, int] = {"cpu": machine.available_bytes()}
        for index in self.indices:
            usable = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index)
            share = min(self.limit // len(self.indices), usable)
            room[index] = max(0, share - torch.cuda.memory_allocated(index))  # by resident models
        return {place: int(_WEIGHTS_SHARE * size) for place, size in room.items()}

    def lift_limit(self) -> None:
        for index in self.indices:
            torch.cuda.set_per_process_memory_fraction(1.0, index)

    def stay_within_free_memory(self) -> None:
        pass  # a GPU has no swap

    def _peak_limited(self) -> int:
        return sum(map(torch.cuda.max_memory_reserved, self.indices))

    def reset_peaks(self) -> None:
        super().reset_peaks()
        torch.cuda.empty_cache()
        for index in self.indices:
            torch.cuda.reset_peak_memory_stats(index)

    def peaks(self) -> dict[str, float]:
        return super().peaks() | {
            "peak_cuda_allocated_bytes": sum(map(torch.cuda.max_memory_allocated, self.indices)),
            "peak_cuda_reserved_bytes": sum(map(torch.cuda.max_memory_reserved, self.indices)),
        }

    def environment(self) -> dict[str, Any]:
        # Names come from CUDA, since nvidia-smi numbers the hidden GPUs too.
        cards = [torch.cuda.get_device_properties(index) for index in self.indices]
        info = {
            "gpu": ", ".join(card.name for card in cards),
            "gpu_memory_bytes": sum(card.total_memory for card in cards),
            "gpu_free_bytes": sum(torch.cuda.mem_get_info(index)[0] for index in self.indices),
            "gpu_capability": f"{cards[0].major}.{cards[0].minor}",
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
        return {name: value for name, value in info.items() if value}


@functools.cache
def _default_threads() -> int:
    """PyTorch's default, cached before a job in this process changes it."""
    return torch.get_num_threads()


def open_device(hardware: Hardware, workers: int = 1) -> Device:
    """Opens the job's device, with this worker's share of the threads and the memory limit."""
    share = min(_default_threads(), machine.usable_cores()) // workers
    device = _choose(hardware)
    device.threads = hardware.threads or max(1, share)
    torch.set_num_threads(device.threads)
    if hardware.trims_heap and not device.is_cuda:
        machine.return_freed_blocks()
    if hardware.limit_bytes:
        device.limit_memory(hardware.limit_bytes // workers)
    return device


def tf32_arithmetic(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Switches TF32 on or off within the block."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        return tf32.switched(enabled)
    Device().use_tf32(enabled)
    return contextlib.nullcontext()


class _NoCudaError(Exception):
    """Says why this PyTorch cannot use a GPU."""


def _choose(hardware: Hardware) -> Device:
    if hardware.device == "cpu":
        return Device()
    try:
        return _open_cuda(hardware)
    except _NoCudaError as cause:
        hint = "Install a PyTorch build that suits the GPU and its driver"
        if hardware.device == "cuda" or hardware.device_index is not None:
            fix = f"{hint}, or use" if gpus.visible() else "Use"
            raise UnsupportedError(
                f"CUDA was asked for, but {cause}. {fix} hardware=cpu."
            ) from None
        device = Device()
        if gpus.visible() or torch.cuda.is_available():
            device.warnings = (
                f"The job ran on the CPU, since {cause}. {hint}, or set hardware=cpu.",
            )
        return device


def _open_cuda(hardware: Hardware) -> Cuda:
    if not torch.backends.cuda.is_built():
        raise _NoCudaError("this PyTorch build has no CUDA")
    if not (torch.cuda.is_available() or gpus.visible()):
        raise _NoCudaError("PyTorch sees no GPU")
    try:
        torch.cuda.init()  # unlike `is_available`, it raises the reason
        count, index = torch.cuda.device_count(), hardware.device_index or 0
        if index >= count:
            hint = f"Set hardware.device_index below {count}."
            raise UnsupportedError(f"There is no GPU {index}: {count} visible. {hint}")
        return Cuda(list(range(count)) if hardware.device_map else [index])
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        reason = one_line(Exception(str(error).strip().partition("\n")[0]), 200)
        if is_out_of_memory(reason) or "busy" in reason:
            # This will pass, so neither a figure from the CPU nor a final status may stand for it.
            raise JobError("Another program holds the GPU. Wait, or use another.") from None
        raise _NoCudaError(f"PyTorch cannot use the GPU ({reason})") from error
