"""What differs on a GPU, with stand-ins for the device. test_cuda.py needs a real one."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from conftest import PROMPTS, QUICK, call, make_llama, one_job, run_here, save

from runner.backends import harness
from runner.backends.pytorch.model import EagerModel
from runner.bench import Bench
from runner.errors import JobError
from runner.execution import locks, process
from runner.job import Hardware, Timing
from runner.result import Result
from runner.sweep import resume
from runner.system import device, environment, gpus
from runner.workloads import inference

GIB = 2**30
NVIDIA_SMI = """\
#!/bin/sh
case "$1" in
  -L) echo 'GPU 0: T4 (UUID: GPU-aa)'; echo 'GPU 1: H100 (UUID: GPU-bb)'
      echo '  MIG 3g.40gb     Device  0: (UUID: MIG-cc)'
      echo '  MIG 1g.10gb     Device  1: (UUID: MIG-dd)';;
  *driver*) echo "${DRIVER:-580.1}";;
  *) echo 'GPU-aa, T4'; echo 'GPU-bb, H100';;
esac
"""
# As CUDA does, it puts the faster card first, though that is the second on the bus.
LIBCUDA = """\
#include <stdlib.h>
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int i) { *device = atoi(getenv("CUDA_VISIBLE_DEVICES")); return 0; }
int cuDeviceGetUuid_v2(char *id, int device) { memset(id, device ? 0xaa : 0xbb, 16); return 0; }
int cuDeviceGetName(char *name, int size, int id) { strcpy(name, id ? "T4" : "H100"); return 0; }
"""
pytestmark = pytest.mark.skipif(bool(gpus.visible()), reason="needs a machine with no GPU")


@pytest.fixture
def two_cards(monkeypatch):
    Path("nvidia-smi").write_text(NVIDIA_SMI)
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def quick(model, *overrides):
    return one_job(f"model.name={model}", "data.limit=2", *QUICK, *overrides)


def test_the_driver_tells_which_card_an_index_means(two_cards, monkeypatch):
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-olibcuda.so.1"],
        input=LIBCUDA.encode(),
        check=True,
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path.cwd()), prepend=os.pathsep)
    for index, name, digit in (("0", "H100", "b"), ("1", "T4", "a")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", index)
        assert environment.of_machine()["gpus"] == name
        uuid = "-".join(digit * count for count in (8, 4, 4, 4, 12))
        taken = [lock for lock in locks.required(Hardware(device="cuda")) if "gpu" in lock]
        assert taken == [f"gpu-GPU-{uuid}"]


def test_with_no_driver_each_card_and_slice_still_has_its_own_name(two_cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0,MIG-dd,MIG-cc,7,0")
    names = [gpu.name for gpu in gpus.visible()]
    assert names == ["H100", "T4", "H100 MIG 1g.10gb", "H100 MIG 3g.40gb"]


@pytest.mark.slow
def test_a_resume_needs_the_same_card_driver_and_kernels(two_cards, monkeypatch):
    job = one_job("workload=sdpa")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    then = environment.of_machine() | environment.of_interpreter() | {"gpu": "T4"}

    def is_reused(stored=then, **variables):
        Result(config=job.config(), environment=stored).save(Path("result.json"))
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return bool(resume.Matcher().match(job, [Path("result.json")]))

    assert is_reused()
    assert not is_reused(CUDA_VISIBLE_DEVICES="1")
    assert not is_reused(DRIVER="590.2")
    assert not is_reused(USE_HUB_KERNELS="1")
    assert not is_reused(then | {"gpu": "H100"})  # an earlier release listed the wrong card


@pytest.fixture
def cuda_build(monkeypatch):
    """Takes the error that starting CUDA raises."""

    def fail_with(message, at="init"):
        def fail(*_, **__):
            raise RuntimeError(message)

        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.cuda, "init", fail if at == "init" else lambda: None)
        monkeypatch.setattr(torch.cuda, "_lazy_init", fail)

    return fail_with


@pytest.mark.parametrize(
    ("reason", "at"),
    [
        ("this PyTorch build has no CUDA", None),
        ("The NVIDIA driver on your system is too old", "init"),
        ("CUDA error: no kernel image is available for execution on the device", "kernel"),
    ],
)
def test_a_gpu_that_pytorch_cannot_use_leaves_the_cpu_and_a_warning(
    two_cards, cuda_build, monkeypatch, reason, at
):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    if at:
        cuda_build(f"{reason}\nAdvice on debugging.", at)
    given = ("workload=sdpa", "workload.input_tokens=8", "timing.runs=2", "timing.warmup=0")
    result = run_here(one_job(*given))
    assert (result.status, result.observed["device"]) == ("ok", "cpu")
    assert any("ran on the CPU" in warning and reason in warning for warning in result.warnings)
    asked = run_here(one_job(*given, "hardware=cuda"))
    assert (asked.status, reason in asked.error) == ("unsupported", True)
    assert not device.open_device(Hardware(device="cpu")).warnings


def test_no_gpu_is_no_warning_and_a_full_one_is_no_job_on_the_cpu(cuda_build, request):
    cuda_build("CUDA error: out of memory", "kernel")
    assert not device.open_device(Hardware()).warnings
    request.getfixturevalue("two_cards")
    with pytest.raises(JobError, match="Another program") as raised:
        device.open_device(Hardware())
    assert raised.value.status == "failed"


def test_the_limit_its_peak_and_a_device_map_count_the_same_memory(gpt, monkeypatch):
    fractions, free = {}, [70 * GIB, 2 * GIB]
    answers = {
        "mem_get_info": lambda index: (free[index], 80 * GIB),
        "memory_allocated": lambda index: GIB * (index == 0),
        "memory_reserved": lambda index: GIB * (index == 0),
        "max_memory_allocated": lambda _: 2 * GIB,
        "max_memory_reserved": lambda _: 3 * GIB,
        "set_per_process_memory_fraction": lambda share, index: fractions.update({index: share}),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    cuda = object.__new__(device.Cuda)
    cuda.indices, cuda.name = [0, 1], "cuda:0"
    job = quick(gpt, "hardware.device_map=auto")
    model = object.__new__(EagerModel)
    model.job, model.device, model.config, model.scheme = job, cuda, None, None
    monkeypatch.setattr(device.Cuda, "compute_dtype", torch.float16)
    assert model._options()["max_memory"] is None
    cuda.limit_memory(8 * GIB)
    assert fractions == {0: 0.05, 1: 0.05}
    assert cuda.peaks()["peak_limited_bytes"] == cuda.peaks()["peak_cuda_reserved_bytes"] == 6 * GIB
    # Of 4 GiB each, a resident model holds 1 on the first, and the second has only 2 free.
    planned = model._options()["max_memory"]
    assert (planned[0], planned[1]) == (int(0.9 * 3 * GIB), int(0.9 * 2 * GIB))
    assert planned["cpu"] > 0


@pytest.mark.parametrize(("at_least", "calls"), [("", "a"), ("cb", "cb")])
def test_a_warm_up_covers_its_shapes_however_long_they_take(at_least, calls):
    seen = []
    bench = Bench(Timing(), seen.append, dict, clock=lambda: 5.0 * len(seen))
    bench.warm_up("abc", at_least=at_least)
    assert "".join(seen) == calls


@pytest.mark.parametrize(
    ("overrides", "warm"),
    [
        ("workload=encoder workload.batch_size=1", 2),
        ("workload.new_tokens=2", 2),
        ("workload.new_tokens=2 workload.fixed_length=false", 3),
    ],
)
def test_on_cuda_every_shape_is_warm(gpt, bert, monkeypatch, overrides, warm):
    Path("texts.txt").write_text("\n".join([PROMPTS[0], PROMPTS[0], "Hello"]))
    calls, time_call = [], Bench._time
    monkeypatch.setattr("runner.bench.WARMUP_S", 0)
    monkeypatch.setattr(Bench, "_time", lambda *a: calls.append(a) or time_call(*a))
    # The weights stay on the CPU, and only the steps after loading take it for a GPU.
    load = harness.Harness.load

    def load_then_pose(self):
        load(self)
        monkeypatch.setattr(device.Device, "is_cuda", True)

    monkeypatch.setattr(harness.Harness, "load", load_then_pose)
    monkeypatch.setattr("runner.workloads.bandwidth.figures", lambda *_: {})
    model = bert if "encoder" in overrides else gpt
    given = (f"model.name={model}", "hardware=cpu", "data.path=texts.txt", "timing.runs=1")
    call(inference.measure, one_job(*given, *overrides.split()))
    assert len(calls) == warm + 3


def test_int8_warns_once_of_its_cast(gpt):
    records, logger = [], logging.getLogger("bitsandbytes.autograd._functions")
    logger.addHandler(handler := logging.Handler())
    handler.emit = records.append
    try:
        call(inference.measure, quick(gpt, "precision=int8"))
    finally:
        logger.removeHandler(handler)
    assert ["will be cast" in record.getMessage() for record in records] == [True]


@pytest.mark.parametrize(("given", "passed"), [(None, "NO"), ("0", "NO"), ("true", "YES")])
def test_workers_get_hub_kernels_only_where_the_user_asks(monkeypatch, given, passed):
    if given:
        monkeypatch.setenv("USE_HUB_KERNELS", given)
    assert process._environment(Hardware())["USE_HUB_KERNELS"] == passed


def test_hub_kernels_are_fetched_only_if_asked_for_and_outside_the_load_time(monkeypatch):
    import kernels

    fetched, timed = [], harness.DeviceHarness.timed
    origin = SimpleNamespace(repo_id="kernels-community/activation", revision="abc")

    def kernelize(*_, **__):
        """Stands for what it does on CUDA."""
        fetched.append(SimpleNamespace(repo_info=origin))
        assert "load_s" in harnesses[-1].measurement.metrics

    harnesses = []
    monkeypatch.setattr(
        harness.DeviceHarness, "timed", lambda self, m: harnesses.append(self) or timed(self, m)
    )
    monkeypatch.setattr(transformers.integrations.hub_kernels, "_kernels_kernelize", kernelize)
    monkeypatch.setattr(kernels, "get_loaded_kernels", lambda: fetched)
    job = quick(save("model", make_llama()))
    assert "hub_kernels" not in call(inference.measure, job).observed
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    found = call(inference.measure, job)
    assert found.observed["hub_kernels"] == "kernels-community/activation@abc"


def test_hub_kernels_that_do_not_come_are_reported(gpt, monkeypatch):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert any("loaded no kernel" in warning for warning in run_here(quick(gpt)).warnings)
    monkeypatch.setattr(transformers.integrations.hub_kernels, "_kernels_kernelize", offline)
    result = run_here(quick(gpt))
    assert (result.status, "Unset USE_HUB_KERNELS" in result.error) == ("failed", True)


@pytest.mark.slow
@pytest.mark.parametrize(("variable", "requests"), [("NO", 0), ("YES", 1)])
def test_bitsandbytes_asks_the_hub_for_its_cpu_kernel_only_if_asked_to(variable, requests):
    # It goes by the CPU's flags when it is imported, so this needs a process of its own.
    script = """
import importlib.machinery, kernels
from unittest import mock
from runner.schemes import bnb

run = importlib.machinery.SourceFileLoader.exec_module
def with_avx512_bf16(loader, module):
    run(loader, module)
    if module.__name__ == "bitsandbytes.functional":
        module.has_avx512bf16 = lambda: True
importlib.machinery.SourceFileLoader.exec_module = with_avx512_bf16
kernels.get_kernel = mock.Mock()
bnb.import_bitsandbytes()
print(kernels.get_kernel.call_count)
"""
    variables = os.environ | {"USE_HUB_KERNELS": variable}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=variables)) == requests


def tf32_switches():
    backends = torch.backends
    new = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    old = []
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            old.append(read())
        except RuntimeError:
            old.append("mixed")
    return [operator.fp32_precision for operator in new] + old


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize(
    "choice",
    [
        "pass",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_tf32_is_switched_and_restored_however_the_user_had_set_it(choice, enabled, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    cuda, original = torch.device("cuda"), tf32_switches()
    with device.tf32_arithmetic(cuda, False):  # undoes the choice
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cuda.matmul.fp32_precision = "none"
        exec(choice)
        before = tf32_switches()
        with device.tf32_arithmetic(cuda, enabled):
            assert tf32_switches()[:3] == ["tf32" if enabled else "ieee"] * 3
            assert torch.backends.cuda.matmul.allow_tf32 == enabled
            assert torch.backends.cudnn.allow_tf32 == enabled
        after = tf32_switches()
        torch.backends.fp32_precision = "none"
    assert (after, tf32_switches()) == (before, original)
