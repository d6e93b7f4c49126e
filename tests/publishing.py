"""Writes tiny checkpoints as their makers do, with arithmetic that shares nothing with runner's."""

import copy
import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the output in each of a word's places


def words(levels, bits, order=None):
    """Packs along the last axis, the first level into the lowest bits."""
    grouped = levels.numpy().astype(np.uint32).reshape(len(levels), -1, 32 // bits)
    packed = np.zeros(grouped.shape[:2], np.uint32)
    for place, index in enumerate(order or range(32 // bits)):
        packed |= grouped[..., index] << np.uint32(bits * place)
    return torch.from_numpy(packed.view(np.int32))


def rounded(weight, bits, groups, sym):
    """Returns the levels, and outputs x groups of fp16 scales and zeros. `groups` is by input."""
    parts = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([part.amin(1).clamp(max=0) for part in parts], 1)
    high = torch.stack([part.amax(1).clamp(min=0) for part in parts], 1)
    if sym:
        high = high.maximum(-low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round()
    zeros = zeros.clamp(0, 2**bits - 1)
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return levels, scales, zeros


def in_integers(method, weight, bits, group, sym, seed, version):
    inputs = weight.shape[1]
    groups = torch.arange(inputs) // (inputs if group == -1 else group)
    if seed is not None:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]
    levels, scales, zeros = rounded(weight, bits, groups, sym)
    if method == "gptq":
        saved_zeros = (zeros - int(version == "gptq")) % 2**bits
        tensors = {"qweight": words(levels, bits).T, "qzeros": words(saved_zeros.T, bits)}
        tensors |= {"scales": scales.T, "g_idx": groups.int()}
    elif method == "awq":
        tensors = {"qweight": words(levels.T, 4, AWQ_ORDER), "qzeros": words(zeros.T, 4, AWQ_ORDER)}
        tensors["scales"] = scales.T
    else:
        tensors = {"weight_packed": words(levels, bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        if not sym:
            tensors["weight_zero_point"] = words(zeros.T, bits).T
        if seed is not None:
            tensors["weight_g_idx"] = groups.int()
    return tensors, (levels - zeros[:, groups]) * scales[:, groups].float()


def in_fp8(weight, size):
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
    whole = torch.kron(scales, torch.ones(size, size))[: len(weight), : weight.shape[1]]
    levels = (weight / whole).to(torch.float8_e4m3fn)
    return {"weight": levels, "weight_scale_inv": scales}, levels.float() * whole


def config_of(method, bits, group, sym, act_order, version):
    if method == "gptq":
        config = {"bits": bits, "group_size": group, "sym": sym, "desc_act": bool(act_order)}
        config["checkpoint_format"] = version
    elif method == "awq":
        config = {"bits": 4, "group_size": group, "zero_point": True, "version": "GEMM"}
    elif method == "fp8":
        config = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [group] * 2}
    else:
        weights = {"num_bits": bits, "type": "int", "symmetric": sym, "strategy": "channel"}
        if group != -1:
            weights |= {"strategy": "group", "group_size": group}
        config = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
        config |= {"format": "pack-quantized", "quantization_status": "compressed"}
        config["ignore"] = ["lm_head"]
    return {"quant_method": method} | config


def publish(
    folder, model, method, bits=4, group=32, sym=False, act_order=False, version="gptq", layers=None
):
    """Saves a quantized copy with no tokenizer, and returns the float model that it stands for.

    `act_order="each"` gives q, k and v different orders. `layers` maps a part of a layer's name
    to its own bits and group, or to None for floats.
    """
    folder = Path(folder)
    copy.deepcopy(model).save_pretrained(folder)
    file = folder / "model.safetensors"
    saved = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    floats = dict(saved)
    own = {"embed": None, "wte": None, "wpe": None, "lm_head": None, ".gate.": None}
    own |= {"classifier": None} | (layers or {})
    for number, (key, weight) in enumerate(floats.items()):
        sizes = next((sizes for part, sizes in own.items() if part in key), (bits, group))
        if weight.ndim != 2 or not sizes:
            continue
        turn = torch.t if ".c_" in key else torch.clone  # GPT-2's layers
        seed = {False: None, True: 0, "each": number}[act_order]
        if method == "fp8":
            tensors, stands_for = in_fp8(turn(weight), group)
        else:
            tensors, stands_for = in_integers(method, turn(weight), *sizes, sym, seed, version)
        floats[key] = turn(stands_for).contiguous()
        del saved[key]
        saved |= {key.removesuffix("weight") + part: t.contiguous() for part, t in tensors.items()}
    safetensors.torch.save_file(floats, file, {"format": "pt"})
    expected = copy.deepcopy(getattr(transformers, type(model).__name__).from_pretrained(folder))
    file.unlink()
    safetensors.torch.save_file(saved, file, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config_of(method, bits, group, sym, act_order, version)
    (folder / "config.json").write_text(json.dumps(config))
    return expected
