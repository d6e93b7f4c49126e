import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import make_bert, make_gpt, make_llama, make_t5, mlflow_runs

import runner
from runner.backends.pytorch import attention

STUNT = ("workload=stunt", "timing.runs=3")
IDS = torch.tensor([[5, 6, 7, 8]])


def test_importing_and_timing_a_function_imports_no_torch():
    script = "import sys, runner; runner.run, runner.load, runner.profile"
    script += "; runner.benchmark(int, runs=2, warmup=0)"
    loaded = subprocess.check_output([sys.executable, "-c", f"{script}; print(*sys.modules)"])
    assert b"torch" not in loaded.split()


@pytest.mark.slow
def test_run_works_many_times_from_any_folder_and_leaves_the_process_as_it_was(stunt, monkeypatch):
    before = dict(os.environ)
    first = runner.run(*STUNT, "workload.act=work,segfault")
    assert list(first.status) == ["ok", "failed"]
    pd.testing.assert_frame_equal(runner.load_results("outputs"), first)
    Path("other").mkdir()
    monkeypatch.chdir("other")
    with pytest.raises(runner.RefusedError, match="Unknown workload 'stunt'"):
        runner.run(*STUNT)
    Path("conf").symlink_to("../conf")
    assert len(runner.run("-m", *STUNT)) == len(mlflow_runs()[1]) == 1
    shutil.rmtree("outputs")
    runner.run(*STUNT)
    assert len(mlflow_runs()[1]) == 1
    assert dict(os.environ) == before


@pytest.mark.parametrize("word", ["precision=fp23", "data.path=none.csv", "distilgpt2", 3])
def test_run_raises_where_the_command_would_exit_with_2(word):
    with pytest.raises(runner.RefusedError):
        runner.run(word)
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_frames_of_different_workloads_concatenate(gpt):
    tokens = runner.run(
        "workload=tokenizer", f"model.name={gpt}", "timing.runs=2", "timing.warmup=0"
    )
    own = runner.benchmark(lambda: time.sleep(0.01), runs=5, warmup=1, items=4, name="nap")
    assert 10 <= own.latency_p50_ms[0] == pytest.approx(4000 / own.items_per_s[0], rel=0.9)
    with warnings.catch_warnings(action="error"):
        both = pd.concat([tokens, own], ignore_index=True)
    assert list(both["workload.name"]) == ["tokenizer", "callable"]
    assert both["observed.device"].notna().all()
    assert both["environment.libraries.torch"].nunique() == 1
    assert both["optimization.name"].dtype == tokens["optimization.name"].dtype
    assert both.latency_p50_ms.dtype == both.bytes_per_s.dtype == float
    assert both.columns.is_unique


def test_a_timed_function_that_forks_leaves_no_lock_held():
    script = (
        "import concurrent.futures as c, runner; pool = c.ProcessPoolExecutor(1)\n"
        "for _ in 'ab': runner.benchmark(lambda: pool.submit(int).result(), runs=2, warmup=0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("arguments", [{"function": 3}, {"runs": 0}, {"items": -1}])
def test_benchmark_refuses_bad_arguments(arguments):
    with pytest.raises(runner.RefusedError):
        runner.benchmark(**{"function": int} | arguments)


def state_of(model):
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    kinds = [type(module) for module in model.modules()]
    return weights, (
        kinds,
        model.training,
        model.config.to_dict(),
        model.config._attn_implementation,
        set(vars(model)),
    )


def settings():
    cuda = torch.backends.cuda
    flags = (cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), cuda.matmul.allow_tf32)
    variables = {k: v for k, v in os.environ.items() if not k.startswith("_TORCH")}
    return *flags, torch.is_grad_enabled(), torch._dynamo.config.recompile_limit, variables


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8", "nf4"])
@pytest.mark.parametrize("kernel", ["math", "eager"])
def test_optimize_changes_the_twin_and_neither_the_model_nor_the_settings(precision, kernel):
    model = make_gpt(initializer_range=0.02).train()
    (weights, rest), before = state_of(model), settings()
    with runner.optimize(model, precision=precision, attention=kernel) as fast:
        with runner.profile() as profiler:
            logits, ids = fast(IDS).logits, fast.generate(IDS, min_new_tokens=3, max_new_tokens=3)
        assert settings() == before
    assert attention.named_in(profiler.table().operator) == {kernel} - {"eager"}
    assert (logits.dtype == torch.bfloat16, ids.shape) == (precision == "bf16", (1, 7))
    assert state_of(model)[1] == rest
    torch.testing.assert_close(state_of(model)[0], weights, rtol=0, atol=0)
    error = (logits - model.eval()(IDS).logits).abs().max()
    assert (error < 1e-5) == (precision == "fp32")
    assert error < 0.2


def test_optimize_keeps_what_a_checkpoint_would_keep_in_fp32():
    with runner.optimize(make_llama(), precision="bf16") as fast:
        assert fast.model.rotary_emb.inv_freq.dtype == torch.float32
    with runner.optimize(make_t5(), precision="fp16") as fast:
        layer = fast.encoder.block[0].layer[1].DenseReluDense
        assert (layer.wi.weight.dtype, layer.wo.weight.dtype) == (torch.float16, torch.float32)
        assert fast.lm_head.weight is fast.shared.weight


def test_optimize_takes_any_module_and_refuses_what_cannot_run():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    with runner.optimize(model, precision="bf16") as fast:
        assert fast(torch.ones(2, 4)).dtype == torch.bfloat16
        with pytest.raises(runner.RefusedError, match="plain one"), runner.optimize(fast):
            pass
    for kind, arguments in (
        (runner.UnsupportedError, {"attention": "cudnn"}),
        (runner.UnsupportedError, {"precision": "tf32"}),
        (runner.RefusedError, {"precision": "bfloat16"}),
    ):
        with pytest.raises(kind), runner.optimize(model, **arguments):
            pass


@pytest.mark.slow
def test_optimize_compiles_both_the_call_and_generate():
    model, before = make_gpt(n_layer=1).eval(), settings()
    options = {"max_new_tokens": 6, "min_new_tokens": 6}
    with runner.optimize(model, attention="flash", compile=True) as fast:
        torch.testing.assert_close(fast(IDS).logits, model(IDS).logits, atol=1e-3, rtol=1e-3)
        assert fast.generate(IDS, **options).tolist() == model.generate(IDS, **options).tolist()
        with runner.profile() as profiler:
            fast(IDS), fast.generate(IDS, **options)
    calls = dict(zip(profiler.table().operator, profiler.table().calls, strict=True))
    assert calls["compiled decode step"] == 5
    assert any(name.startswith("Torch-Compiled Region") for name in calls)
    assert settings() == before
    other = make_gpt(seed=1, n_layer=1).eval()
    with runner.optimize(other, attention="flash", compile=True) as fast:
        torch.testing.assert_close(fast(IDS).logits, other(IDS).logits, atol=1e-3, rtol=1e-3)
        assert fast.generate(IDS, **options).tolist() == other.generate(IDS, **options).tolist()


def test_a_profile_is_saved_as_often_as_asked():
    with runner.profile("first") as profiler:
        make_bert()(IDS)
    assert profiler.save("second").read_bytes() == Path("first/trace.json").read_bytes()
    assert profiler.table().self_ms.is_monotonic_decreasing
