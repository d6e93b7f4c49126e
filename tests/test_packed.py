"""The layers on PyTorch's int8, int4 and FP8 kernels, on the CPU's and on a GPU's."""

import pytest
import torch
from conftest import DEVICE, QUICK, agree, make_bert, make_llama, make_t5, one_job, run_here, save
from torch._subclasses import FakeTensorMode

from runner.backends.compiled import compilation
from runner.backends.pytorch import linear, packed, quantization
from runner.errors import UnsupportedError

DEVICES = ["cpu", pytest.param(DEVICE, marks=pytest.mark.cuda, id="device")]
LAYERS = {
    "int8": packed.Int8,
    "int4": lambda weight, bias: packed.Int4(weight, bias, 32),
    "fp8": packed.Fp8,
}
# The error of a product of Gaussians, as a share of its size.
ERRORS = {"int8": 0.015, "int4": 0.11, "fp8": 0.05}


def require_kernel(name, device):
    reason = packed.missing_kernel(name, torch.device(device))
    if reason and device == "cuda":
        pytest.skip(reason)


def error(found, expected):
    return float((found.cpu().double() - expected).norm() / expected.norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [((1, 1), 256, 256), ((2, 9), 50, 70), ((40,), 3, 1100)]
)
def test_a_layer_of_any_size_gives_the_float_product(name, device, rows, outputs, inputs):
    require_kernel(name, device)
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs) * torch.rand(outputs, 1)
    bias, x = torch.randn(outputs), torch.randn(*rows, inputs)
    layer = LAYERS[name](weight.to(device, torch.bfloat16), bias.to(device, torch.bfloat16))
    found = layer(x.to(device, torch.bfloat16))
    assert (found.dtype, found.is_contiguous()) == (torch.bfloat16, True)
    assert error(found, (x @ weight.T + bias).double()) < ERRORS[name]
    assert quantization.count_values(layer.packed) == outputs * inputs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block_size", [32, 64, 128, 256])
def test_int4_holds_weights_that_lie_on_its_levels_exactly(device, block_size):
    require_kernel("int4", device)
    torch.manual_seed(0)
    levels = torch.randint(16, (24, 512 // block_size, block_size))
    levels[..., :2] = torch.tensor([0, 15])
    scales = 2.0 ** torch.randint(-3, 3, (*levels.shape[:2], 1))
    weight = ((levels - torch.randint(16, scales.shape)) * scales).flatten(1).bfloat16()
    layer = packed.Int4(weight.to(device), None, block_size)
    assert torch.equal(layer(torch.eye(512, dtype=torch.bfloat16, device=device)).T.cpu(), weight)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_compiling", [False, True])
def test_int8_gives_the_cpus_answer_in_spite_of_an_outlier(device, is_compiling, monkeypatch):
    require_kernel("int8", device)
    torch.manual_seed(0)
    weight, x = torch.randn(40, 200), torch.randn(1, 200)
    weight[:, 0], x[:, 0] = torch.eye(40)[0] * 6, 50  # which reaches only the first output
    expected = linear.Int8(weight, None)(x).double()
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    found = packed.Int8(weight.to(device), None)(x.to(device))
    assert error(found[:, 1:], expected[:, 1:]) < (1e-5 if is_compiling else 1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_other_rows_change_no_answer_even_if_they_are_huge_zero_or_nan(name, device):
    require_kernel(name, device)
    torch.manual_seed(0)
    layer = LAYERS[name](torch.randn(32, 128, device=device), None)
    x = torch.randn(4, 128) * torch.tensor([1, 1e6, 0, torch.nan])[:, None]
    found = layer(x.to(device))
    torch.testing.assert_close(found[:1], layer(x[:1].to(device)), rtol=0.01, atol=1e-3)
    assert found[1].isfinite().all()
    assert (found[2] == 0).all()
    assert found[3].isnan().all()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_traces_whole_and_once_for_any_number_of_rows_above_one(name):
    torch.manual_seed(0)
    layer, graphs = LAYERS[name](torch.randn(50, 70), torch.randn(50)), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    traced = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for x in (torch.randn(rows, 1, 70) for rows in (1, 3, 16, 41)):
        torch.testing.assert_close(traced(x), layer(x), atol=0.01, rtol=0)
    assert ["_mm" in code for code in graphs] == [name != "int8", True]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("rows", [1, 5, 16])
def test_the_cuda_operators_get_the_shapes_and_types_that_they_ask_for(name, rows, monkeypatch):
    """Their meta kernels check most of it. The rest is from the checks in their CUDA source."""
    seen = []

    def watch(operator):
        def call(*arguments, **options):
            seen.append(arguments)
            return operator(*arguments, **options)

        return call

    for kernel in ("_int_mm", "_weight_int4pack_mm", "_scaled_mm"):
        monkeypatch.setattr(torch, kernel, watch(getattr(torch, kernel)))
    with FakeTensorMode():
        weight, x = (torch.empty(n, 70, dtype=torch.bfloat16, device="meta") for n in (50, rows))
        assert LAYERS[name](weight, None)(x).shape == (rows, 50)
    ((left, right, *rest),) = seen
    assert left.is_contiguous()
    if name == "int4":
        assert (left.shape, right.shape, rest[1].shape) == ((rows, 128), (8, 1, 32, 4), (4, 64, 2))
        assert (left.dtype, rest[1].dtype, rest[1].is_contiguous()) == (*[torch.bfloat16] * 2, True)
    else:
        assert (right.shape, right.stride()) == ((80, 64), (1, 80))
        assert len(left) == (32 if name == "int8" else rows)


@pytest.mark.parametrize("name", ["int4", "fp8"])
@pytest.mark.parametrize(
    ("make", "head"), [(make_llama, "lm_head"), (make_t5, "lm_head"), (make_bert, "classifier")]
)
def test_a_model_stays_near_its_logits_and_only_its_head_is_int8(name, make, head, monkeypatch):
    monkeypatch.setattr(packed, "missing_kernel", lambda *_: None)  # the CPU emulates FP8
    model, ids = make().eval(), torch.arange(5, 29).view(8, 3)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if make is make_t5 else {})
    with torch.no_grad():
        expected = model(**inputs).logits
        packed.convert(model, name)
        found = model(**inputs).logits
    assert 0.7 < torch.cosine_similarity(found.flatten(), expected.flatten(), dim=0) < 1
    kinds = linear.Int8 | torch.nn.Linear
    assert [n for n, layer in model.named_modules() if isinstance(layer, kinds)] == [head]
    assert isinstance(model.get_submodule(head), linear.Int8)


@pytest.mark.parametrize(
    ("name", "capability", "reason"),
    [
        ("int8", (6, 1), "7.0 (Volta) or higher, and this one has 6.1"),
        ("int8", (7, 5), None),
        ("int4", (7, 5), "8.0 (Ampere) or higher"),
        ("int4", (8, 0), None),
        ("fp8", (8, 6), "8.9 (Ada) or higher"),
        ("fp8", (8, 9), None),
        ("fp8", (12, 0), None),
    ],
)
def test_a_gpu_that_lacks_the_kernel_is_told_why(name, capability, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    found = packed.missing_kernel(name, torch.device("cuda:0"))
    assert reason in found if reason else found is None


def test_fp8_is_unsupported_on_the_cpu(gpt):
    result = run_here(one_job(f"model.name={gpt}", "hardware=cpu", "precision=fp8", *QUICK))
    assert (result.status, "On the CPU, use int8" in result.error) == ("unsupported", True)
    with pytest.raises(UnsupportedError, match="fp8 needs a GPU"):
        packed.convert(make_llama(), "fp8")


def test_int4_refuses_to_compute_in_another_type_than_bf16(gpt):
    given = ("hardware=cpu", "precision=int4", "precision.compute_dtype=fp32", *QUICK)
    result = run_here(one_job(f"model.name={gpt}", *given))
    assert (result.status, "computes in bf16" in result.error) == ("unsupported", True)


@pytest.mark.slow
def test_the_cpus_compiled_int4_step_gives_eagers_tokens():
    model, ids = make_llama(num_hidden_layers=1).eval(), torch.tensor([[5, 6, 7, 8]])
    packed.convert(model, "int4")
    expected = model.generate(ids, max_new_tokens=6).tolist()
    with compilation.settings():
        compiled = compilation.Compilation(model, "auto")
        assert model.generate(ids, max_new_tokens=6).tolist() == expected
    assert compiled.loop == "runner"


def test_an_int4_job_reports_what_it_holds():
    model = make_llama(hidden_size=128)
    in_layers = sum(w.numel() for w in model.model.layers.parameters() if w.ndim == 2)
    folder, head = save("model", model), model.lm_head.weight.numel()
    given = ("precision=int4", "precision.block_size=64", "data.limit=2", "workload.new_tokens=4")
    result = agree(folder, folder, *given)
    assert result.error is None
    expected = {"recipe": "tinygemm", "quantization": "int4", "quantized_layers": 15}
    assert result.observed.items() >= expected.items()
    assert 0 < result.metrics["kl_mean"] < 3
    metrics = {name.removeprefix("candidate."): value for name, value in result.metrics.items()}
    assert metrics["quantized_share"] == (in_layers + head) / model.num_parameters()
    floats = model.num_parameters() - in_layers - head
    least = in_layers * (0.5 + 2 * 2 / 64) + head + 4 * floats
    assert metrics["weights_bytes"] == pytest.approx(least, rel=0.01)
