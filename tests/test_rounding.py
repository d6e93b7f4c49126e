"""GPTQ, its calibration and mixed precision, in the decoders that onnx and openvino build."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from conftest import PROMPTS, ROOT, agree, make_gpt, make_llama, one_job, run_here, save, trained
from exporting import prepared_here
from test_graph_generation import ONNX, OPENVINO, ROWS, job_for, loaded, logits_of, rounded

from runner.api.job_file import job_of
from runner.backends import layer_types
from runner.backends.decoder import gptq, rotation
from runner.backends.decoder.blocks import to_blocks
from runner.backends.layer_types import Step
from runner.errors import RefusedError
from runner.export import command
from runner.inputs import calibration
from runner.reporting import naming
from runner.system import cache
from runner.workloads.tune import space

pytestmark = pytest.mark.usefixtures("exports_here")
INT4, NEAREST = "precision=int4", "precision.rounding=nearest"
MINE = [f"Zebra {number} asks: {prompt[:40].strip()}" for number, prompt in enumerate(PROMPTS)]


def written(name, prompts):
    Path(name).write_text("\n".join(prompts))
    return name


def correlated(tokens, inputs):
    torch.manual_seed(0)
    return (
        torch.randn(tokens, inputs) @ (torch.randn(inputs, inputs) / torch.arange(1, inputs + 1)).T
    )


def test_gptq_gives_the_levels_of_the_papers_own_steps():
    x, weight = correlated(400, 150), torch.randn(7, 150)
    hessian, weight, scales = (x.T @ x).double(), weight.double(), torch.full((7, 1), 0.4).double()
    found = gptq.Gptq(hessian).levels(weight, scales, (torch.tensor(-8), torch.tensor(7)))
    order = hessian.diagonal().argsort(descending=True)
    hessian.diagonal().copy_(gptq.damped_diagonal(hessian))
    inverse, left = hessian.inverse(), weight.clone()
    for i in order:  # equations 2 and 3 of Frantar et al.
        level = (left[:, i] / 0.4).round().clamp(-8, 7)
        assert torch.equal(found[:, i], level)
        left -= torch.outer((left[:, i] - 0.4 * level) / inverse[i, i], inverse[i])
        inverse -= torch.outer(inverse[:, i], inverse[i]) / inverse[i, i]


@pytest.mark.parametrize(
    "quantize",
    [
        lambda weight, hessian: to_blocks(weight, 4, 32, hessian),
        lambda weight, hessian: to_blocks(weight, 8, 64, hessian),
        lambda weight, hessian: rotation.quantize(weight, 4, 32, hessian),
        lambda weight, hessian: rotation.quantize(weight, 7, None, hessian),
    ],
)
def test_gptq_errs_less_on_new_inputs_in_as_many_bytes(quantize):
    x, weight = correlated(2000, 80), torch.randn(24, 80)
    x[:1000, 5] = weight[3] = weight[4, :32] = 0  # a silent input, a row and a block of zeros
    seen, new = x[:1000], x[1000:]
    nearest, ours = quantize(weight, None), quantize(weight, seen.T @ seen)
    errors = [(own.times(new, False) - new @ weight.T).norm() for own in (nearest, ours)]
    assert errors[1] < 0.75 * errors[0]
    assert ours.nbytes == nearest.nbytes
    assert not ours.times(new, False)[:, 3].any()


def with_alike_channels(model):
    """As a trained model has them. In a random one, no input can stand in for another."""
    for weight in model.parameters():
        if weight.ndim == 2:
            u, s, v = torch.linalg.svd(weight.data, full_matrices=False)
            weight.data = u * (s / torch.arange(1, len(s) + 1)) @ v
    return trained(model)


@torch.no_grad()
def kl_of(engine, model):
    prompts = engine.harness.tokenizer(PROMPTS[:8])["input_ids"]
    targets = torch.randint(2, 320, (8, 96), generator=torch.Generator().manual_seed(0)).tolist()
    theirs = np.stack([logits_of(model, *row) for row in zip(prompts, targets, strict=True)])
    ours = np.stack(engine.teacher_force(prompts, targets))
    p, q = (torch.tensor(logits).log_softmax(-1) for logits in (theirs, ours))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(
    ("make", "given"),
    [
        (make_llama, ONNX),
        (make_gpt, f"{OPENVINO} precision.recipe=weight_only"),
        (make_llama, f"{ONNX} precision.recipe=rotated"),
    ],
)
def test_int4_is_rounded_by_gptq_which_keeps_more_in_the_same_layout(make, given):
    folder = save("model", model := with_alike_channels(make()))
    ours, nearest = (loaded(folder, INT4, *given.split(), *more) for more in ((), [NEAREST]))
    assert kl_of(ours, model) < 0.7 * kl_of(nearest, model)
    assert ours.observe() == nearest.observe()
    assert ours.harness.measurement.observed["rounding"] == "gptq"


@pytest.mark.parametrize("backend", [ONNX, OPENVINO])
def test_named_layers_get_their_wider_types(backend):
    folder = save("model", model := trained(make_llama()))
    layers = "precision.layers={down: int8, 1: int8, 1.up: float, head: float}"
    engine = loaded(folder, backend, INT4, NEAREST, "precision.recipe=weight_only", layers)
    for name, layer in model.model.named_modules():
        is_float = name in ("layers.1.mlp.gate_proj", "layers.1.mlp.up_proj")
        if isinstance(layer, torch.nn.Linear) and not is_float:
            rounded(layer.weight, 8 if "down" in name or "layers.1" in name else 4, 32)
    (actual,) = engine.teacher_force(ROWS[:1], [ROWS[2]])
    np.testing.assert_allclose(actual, logits_of(model, ROWS[0], ROWS[2]), atol=2e-3)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("precision.layers={2.down:int8}", "has no '2.down'. Name a layer from 0 to 1"),
        (
            "precision.layers={down:int4}",
            "cannot be 'int4'. Use a type that is wider than int4 and that this back end has: "
            "int8 or float",
        ),
        ("precision.layers={down:{a:1}}", "back end has: int8 or float"),
        ("precision.layers={down:int8} precision=int8", "wider than int8"),
        ("precision.layers={0:int8,1:float}", "leaves no layer in int4"),
        ("precision.rounding=gptq precision=int8 optimization=eager", "is for generation with"),
    ],
)
def test_what_cannot_be_made_gets_one_message(gpt, given, reason):
    result = run_here(job_for(gpt, ONNX, INT4, "data.limit=1", *given.split()))
    assert (result.status, reason in result.error) == ("unsupported", True), result.error


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("precision.rounding=awq", "must be one of gptq, nearest"),
        ("precision.layers=down", "must be a mapping"),
        ("precision.calibration=März.txt", "precision.calibration: Cannot read"),
        ("precision.calibration='data:application/gzip;base64,H4sI'", "cut short or damaged"),
    ],
)
def test_a_bad_value_is_refused_before_any_job(given, message):
    with pytest.raises(RefusedError, match=message):
        one_job(ONNX, INT4, given)


def test_the_measured_harm_adds_up_to_the_kl_in_all_and_for_one_matrix():
    model = trained(make_llama())
    for weight in model.parameters():  # so that the errors are small beside the logits
        weight.data /= 3 if weight.ndim == 2 else 1
    model.model.layers[1].mlp.down_proj.weight.data *= 8
    engine = loaded(save("model", model), ONNX, INT4, NEAREST)
    harms = {name: steps[0][1] for name, steps in engine.layer_harms().items()}
    assert sum(harms.values()) == pytest.approx(kl_of(engine, model), rel=0.35)
    others = harms.keys() - {"1.down"}
    layers = "precision.layers={" + ",".join(f"{name}:float" for name in others) + "}"
    alone = kl_of(loaded("model", ONNX, INT4, NEAREST, layers), model)
    assert harms["1.down"] == pytest.approx(alone, rel=0.35)


@pytest.mark.parametrize(
    ("start", "share", "growth", "expected"),
    [
        ({}, 0.6, 9, {"0.out": "int8"}),
        ({}, 0.3, 9, {"0.out": "int8", "0.up": "int8"}),
        ({"out": "int8"}, 0.8, 9, {"0.out": "int8", "0.up": "int8"}),
        ({}, 0.3, 1.5, None),
        ({}, 0.1, 9, None),
    ],
)
def test_the_most_harm_for_its_bytes_is_widened_first(start, share, growth, expected):
    matrices = {"0.qkv": (1, 2), "0.out": (4, 1), "0.up": (4, 4)}
    steps = {
        name: [Step("int4", harm, size), Step("int8", 0.01, 2 * size), Step("float", 0, 8 * size)]
        for name, (harm, size) in matrices.items()
    }
    assert layer_types.widened(steps, start, share, growth) == expected


def test_an_agreement_leaves_out_what_calibrated_it(gpt):
    chats = [{"messages": [{"role": "user", "content": f" {text}"}]} for text in MINE[:2]]
    chat_file = written("chats.jsonl", map(json.dumps, chats))
    given = (gpt, gpt, ONNX, "workload.new_tokens=2", f"data.path={written('a.txt', MINE[:5])}")
    result = agree(*given, f"precision.calibration={chat_file}")
    assert [row["prompt"] for row in result.outputs] == MINE[2:5]
    assert "2 of the 5 inputs calibrate the model, so they were not compared." in result.warnings
    assert "Every input also calibrates" in agree(*given, "precision.calibration=a.txt").error
    own = f"data.path={ROOT / 'runner/inputs/calibration_prompts.txt'}"
    assert "Every input also calibrates" in agree(*given, INT4, own).error


def test_an_export_holds_none_of_the_calibrations_prompts(gpt):
    packed = calibration.packed(MINE)
    for source in (written("secret.txt", MINE), f"'{packed}'"):
        job = job_for(gpt, ONNX, INT4, f"precision.calibration={source}")
        command.write(Path("made"), job, prepared_here(job), Path("work"))
        for path in filter(Path.is_file, Path("made").rglob("*")):
            for word in ("Zebra", "secret.txt", packed[30:70], '"calibration": ['):
                assert path.suffix == ".py" or word.encode() not in path.read_bytes(), path
        for folder in ("made", "work"):
            shutil.rmtree(folder)


def test_a_best_yaml_of_an_earlier_release_is_still_rounded_to_nearest(gpt):
    precision = {"format": "int4", "recipe": "smooth", "block_size": 32, "float_head": None}
    groups = {"precision": "int4", "optimization": "onnx", "workload": "generation"}
    stored = {
        "defaults": [{f"override /{group}": name} for group, name in groups.items()],
        "model": {"name": str(gpt)},
        "precision": precision,
        "workload": {"num_beams": 1},
    }
    Path("by_hand.yaml").write_text(yaml.safe_dump(stored))
    stored["optimization"] = {"_target_": "runner.backends.ort.runtime.Onnx"}
    Path("best.yaml").write_text(yaml.safe_dump(stored))
    assert space.engine_of(job_of("best.yaml")) == "onnx int4 smooth in blocks of 32"
    assert space.engine_of(job_of("by_hand.yaml")) == "onnx int4 smooth in blocks of 32 by GPTQ"


def test_a_label_tells_layers_and_prompts_apart_in_few_words():
    given = ["precision.layers={down:int8}", f"precision.calibration='{calibration.packed(MINE)}'"]
    labels = naming.labels([one_job(INT4, own).config() for own in ("seed=42", *given)])
    assert len(set(labels)) == 3
    assert max(map(len, labels)) < 120


@pytest.mark.slow
def test_a_tune_widens_layers_to_pass_and_its_winner_needs_no_file(monkeypatch):
    folder = save("model", trained(make_llama()))
    prompts = [f"{number} {text}" for number in range(3) for text in MINE]
    given = (f"model.name={folder}", "workload=tune", "hardware=cpu", ONNX, INT4)
    given += ("workload.batch_size=4", "workload.new_tokens=16", "workload.min_agreement=0.8")
    given += ("timing.processes=1", "timing.runs=1", "timing.warmup=0")
    result = run_here(one_job(*given, f"data.path={written('mine.txt', prompts)}"))
    assert result.metrics["gate_passed"] == 1, result.trials
    assert 0.8 <= result.metrics["top1_agreement"] < 0.93
    tuned = {path.read_bytes() for path in cache.root().rglob("model.onnx.data")}

    Path("job/best.yaml").rename("best.yaml")
    Path("mine.txt").unlink()
    shutil.rmtree("job")
    job = job_of("best.yaml")
    assert space.describe(job) == result.observed["winner"]
    assert 0 < len(job.get("precision.layers")) < 8
    seen = set(calibration.given(job))
    assert seen and seen <= set(prompts) - {row["prompt"] for row in result.outputs}
    monkeypatch.setenv("RUNNER_CACHE", str(Path("empty").absolute()))
    prepared_here(job)
    assert Path("work/model/onnx/model.onnx.data").read_bytes() in tuned
