"""Compiles a decode step for the CPU into a shared library, with AOTInductor.

The library holds no weights and takes any cache length. A later process loads it without tracing
the model again, and a step is one call into C++.
"""

import contextlib
import hashlib
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runner.backends.compiled.step import State, Step
from runner.backends.pytorch import attention
from runner.system import cache, environment, machine

_LIBRARY = "step.so"
_SOURCES = (
    *("compiled/aot.py", "compiled/step.py"),
    *("pytorch/attention.py", "pytorch/linear.py", "pytorch/packed.py"),
)
# The wrapper only passes pointers on, and optimizing it is slow.
_OPTIONS = {
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
}
_WIDE_COPIES = ("-mmove-max=256", "-mstore-max=256")


class UntraceableError(Exception):
    """The step is not a single graph, for example if the model branches on tensor values."""


class Origin(NamedTuple):
    """What a job knows of its model. A model in the user's own hands has none of it."""

    name: str | None = None
    identity: Any = None  # its part of the cache's key. Without one, the step is traced to get one
    # Does `build` in a process of its own, given the state, the options and the folder.
    build: Callable[[State, dict[str, Any], Path], None] | None = None


class Library:
    built = 0  # for this process

    def __init__(self, step: Step, state: State, options: dict[str, Any], origin: Origin) -> None:
        tensors = _tensors(step)
        self._weights = [tensor.detach() for tensor in tensors.values()]
        options = options | _wide_copies()

        def make(folder: Path) -> None:
            if origin.build:
                origin.build(state, options, folder)
            else:
                build(step, state, options, folder)
            Library.built += 1

        code = b"".join((Path(__file__).parents[1] / name).read_bytes() for name in _SOURCES)
        key = {
            "model": origin.identity or _fingerprint(_trace(step, state)),
            "weights": [[name, w.shape, w.stride(), w.dtype] for name, w in tensors.items()],
            "state": [state.token.shape[0] == 1, [tensor.dtype for tensor in state.tensors()]],
            "kernels": [options, _is_fused(), torch.backends.cpu.get_cpu_capability()],
            "cpu": [machine.cpu_model(), machine.instruction_sets(), torch.get_num_threads()],
            "libraries": environment.library_versions(),
            "code": hashlib.sha256(code).hexdigest(),
        }
        path = cache.entry("steps", key, make, model=origin.name) / _LIBRARY
        self._runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)
        called = re.findall(rb"aoti_torch_\w+", path.read_bytes())
        self.kernels = attention.named_in(name.decode() for name in called if b"_for_cpu" in name)

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        with torch.profiler.record_function("compiled decode step"):
            return self._runner.run([*self._weights, *tensors])[0]


def build(step: Step, state: State, options: dict[str, Any], folder: Path) -> None:
    """Traces the step, and writes its library into `folder`."""
    program, known = _trace(step, state), torch._inductor.list_options()
    options = options | {key: value for key, value in _OPTIONS.items() if key in known}
    options["aot_inductor.output_path"] = str(folder / _LIBRARY)
    torch._inductor.aot_compile(program.module(), program.example_inputs[0], options=options)


def _trace(step: Step, state: State) -> Any:
    tensors = _tensors(step)
    arguments = ([tensor.detach() for tensor in tensors.values()], state.tensors())
    shapes = ([None] * len(tensors), state.dynamic_shapes(torch.export.Dim.AUTO))
    function = _FunctionalStep(step, list(tensors))
    try:
        with contextlib.nullcontext() if _is_fused() else attention.math_as_sums():
            program = torch.export.export(function, arguments, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise UntraceableError from error
    # A library cannot call an operator written in Python, as that for experts is.
    if any(getattr(node.target, "namespace", "") == "transformers" for node in program.graph.nodes):
        raise UntraceableError
    return program


def _tensors(step: Step) -> dict[str, torch.Tensor]:
    return dict([*step.named_parameters(), *step.named_buffers()])


def _is_fused() -> bool:
    return bool(torch.backends.cuda.flash_sdp_enabled())  # the CPU goes by this flag too


class _FunctionalStep(torch.nn.Module):
    def __init__(self, step: Step, names: list[str]) -> None:
        super().__init__()
        self._call = lambda weights, tensors: torch.func.functional_call(
            step, dict(zip(names, weights, strict=True)), tuple(tensors)
        )

    def forward(self, weights: list[torch.Tensor], tensors: list[torch.Tensor]) -> Any:
        return self._call(weights, tensors)


def _wide_copies() -> dict[str, str]:
    """On AVX2, ATen loads integers through a buffer, which GCC fills in two halves unless told.

    Reading it back as one vector then stalls, and int8 weights are read at a third of the speed.
    """
    from torch._inductor import config

    march = getattr(config.cpp, "march", "")  # None stands for native
    if march is not None or torch.backends.cpu.get_cpu_capability() != "AVX2":
        return {}
    probe = [os.environ.get("CXX", "g++"), *_WIDE_COPIES, "-E", "-x", "c++", os.devnull]
    if subprocess.run(probe, capture_output=True).returncode:  # only GCC has them, since 12
        return {}
    return {"cpp.march": " ".join(("native", *_WIDE_COPIES))}


def _fingerprint(traced: Any) -> str:
    constants = [value.tolist() for value in traced.constants.values()]
    graphs = [m.code for m in traced.graph_module.modules() if hasattr(m, "code")]
    return hashlib.sha256(repr([graphs, constants]).encode()).hexdigest()
