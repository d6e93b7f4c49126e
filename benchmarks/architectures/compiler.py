"""Makes the compile column cheap. The traced graphs and the C++ that is generated stay the same."""

import gc
import os
import shlex
from pathlib import Path

import torch

from runner.backends.compiled import aot, compilation

# The last -O counts. Inductor tells GCC by the program's name, and precompiles headers only for it.
_SCRIPT = '#!/bin/sh\nexec {compiler} "$@" -O0 -g0\n'


class _Toy(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x @ x).softmax(-1)


def prepare(folder: Path) -> None:
    """Also does once what each first compile does: it probes the CPU, and traces its patterns."""
    script = folder / "unoptimized/g++"
    if not script.exists():  # another sweep in this folder may be running it
        script.parent.mkdir(exist_ok=True)
        script.write_text(_SCRIPT.format(compiler=shlex.quote(os.environ.get("CXX", "g++"))))
        script.chmod(0o755)
    torch._inductor.config.cpp.cxx = (None, str(script))
    aot._OPTIONS["aot_inductor.precompile_headers"] = True
    os.environ["RUNNER_CACHE"] = str(folder / "compiled")  # the cells share many kernels
    inputs = (torch.ones(4, 4),)
    uncached = torch._inductor.config.patch(fx_graph_cache=False)
    with compilation.settings(), torch.no_grad(), uncached:
        torch.compile(_Toy(), dynamic=True)(*inputs)
        traced = torch.export.export(_Toy(), inputs, strict=False).module()
        torch._inductor.aot_compile(traced, inputs, options=dict(aot._OPTIONS))
    torch.compiler.reset()
    gc.disable()  # tracing makes millions of objects, and a cell's process is short-lived
