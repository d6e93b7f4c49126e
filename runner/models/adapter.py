"""Merges a PEFT adapter into its base model's weights. Runs in a process of its own."""

import contextlib
import copy
import gc
import importlib
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from runner.errors import JobError, UnsupportedError, one_line
from runner.models import mapped, memory
from runner.models.checkpoint import Checkpoint
from runner.models.files import ADAPTER_CONFIG
from runner.models.unread_layers import Steps, UnreadLayers
from runner.system import room

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MERGE_YOURSELF = "Merge it with peft, save the model, and name that folder."


def attach(checkpoint: Checkpoint, base: Any, is_trainable: bool = False) -> Any:
    """Returns `base` as a `peft.PeftModel` with the checkpoint's adapter, if that fits it."""
    import peft  # takes seconds, and a cached merge needs none

    source = _fetch(checkpoint)
    weights = peft.load_peft_weights(source, "cpu")
    _check_vocabulary(base, weights)
    with _as_misfit(checkpoint):
        model = peft.PeftModel.from_pretrained(base, source, is_trainable=is_trainable)
        if model.active_peft_config.is_prompt_learning:
            raise UnsupportedError(
                "This adapter learns a prompt, which no weights can hold. Use LoRA."
            )
        _check_keys(model, weights, peft, type(base).__name__)
    return model


def _fetch(checkpoint: Checkpoint) -> str:
    """Returns the adapter's folder."""
    adapter = checkpoint.adapter
    assert adapter
    if not adapter.first_of(*_WEIGHTS):
        raise JobError(f"'{adapter.name}' has no {_WEIGHTS[0]}. Check model.adapter.")
    return str(adapter.fetch(ADAPTER_CONFIG).parent)


@contextlib.contextmanager
def _as_misfit(checkpoint: Checkpoint) -> Iterator[None]:
    assert checkpoint.adapter
    try:
        yield
    except (ValueError, RuntimeError, TypeError, AttributeError, KeyError) as error:
        raise JobError(
            f"The adapter '{checkpoint.adapter.name}' does not fit '{checkpoint.name}'. Check that "
            f"this is its base model. ({one_line(error, 200)})"
        ) from error


def merge(checkpoint: Checkpoint, folder: Path, steps: Steps) -> float:
    """Saves the merged model, and returns the seconds that it took without downloads."""
    importlib.import_module("peft")  # before the clock starts
    _fetch(checkpoint)
    assert checkpoint.adapter
    settings = checkpoint.adapter.read_json(ADAPTER_CONFIG)
    is_by_layer = mapped.reads_all_of(checkpoint) and _only_adds_to_weights(settings)
    if not is_by_layer:
        whole_bytes = 4 * sum(memory.parameter_counts(checkpoint))
        room.need_memory(whole_bytes, "Merging this adapter in FP32", _MERGE_YOURSELF)
        room.need_disk(folder, whole_bytes, "The merged model", room.CACHE_FIX)
    files = checkpoint.fetch_weights()
    start = time.perf_counter()
    config = copy.deepcopy(checkpoint.config)
    if checkpoint.added_tokens:
        config.get_text_config().vocab_size -= checkpoint.added_tokens
    layers = None
    if is_by_layer:  # peft copies the modules that an adapter replaces
        layers = UnreadLayers(checkpoint, config, files, settings.get("modules_to_save") or ())
    base = layers.model if layers else _load(checkpoint, config, files)
    if checkpoint.added_tokens:
        torch.manual_seed(0)  # for new rows that the adapter does not hold
        base.resize_token_embeddings(checkpoint.vocabulary)
    model = attach(checkpoint, base).eval()
    with _as_misfit(checkpoint):
        expected = _output(model.get_base_model())
        _untie(base)
        if layers:
            layers.save_merged(model, folder, steps)
        else:
            model.merge_and_unload(safe_merge=True)
    if not layers:
        base.save_pretrained(folder)
    del base, model, layers
    gc.collect()  # hooks tie a model into cycles
    saved = [path for path in folder.iterdir() if "model" in path.name]
    config = copy.deepcopy(checkpoint.config)
    if is_by_layer:
        actual = _output(UnreadLayers(checkpoint, config, saved).model)
    else:
        actual = _output(_load(checkpoint, config, saved))
    if not torch.allclose(actual, expected, atol=1e-3 * expected.abs().max().item()):
        raise UnsupportedError(
            "Merged and loaded again, this adapter gives other answers. If it changes tied "
            "weights, untie and merge them with peft, and name that folder."
        )
    return time.perf_counter() - start


def _only_adds_to_weights(settings: dict[str, Any]) -> bool:
    """PiSSA and its like change the base model's weights when they are loaded."""
    is_plain = settings.get("init_lora_weights", True) in (True, False, "gaussian")
    return (
        settings.get("peft_type") == "LORA" and is_plain and not settings.get("layer_replication")
    )


def _load(checkpoint: Checkpoint, config: Any, files: list[Path]) -> Any:
    """From links to the weights alone: transformers would load an adapter that lies beside them."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for file in files:
            Path(folder, file.name).symlink_to(file.resolve())
        model, report = checkpoint.auto_class(checkpoint.head).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=checkpoint.model.trust_remote_code,
            output_loading_info=True,
        )
    unread = ("pooler", "masked_spec_embed")
    missing = sorted(key for key in report["missing_keys"] if not any(n in key for n in unread))
    if missing:
        raise UnsupportedError(f"The base model lacks {missing[0]}. {_MERGE_YOURSELF}")
    return model.eval()


def _untie(model: Any) -> None:
    """Merged into weights that the head and the embeddings share, an update would change both."""
    if model.get_output_embeddings() is None:
        return
    layers = (model.get_output_embeddings(), model.get_input_embeddings())
    head, embeddings = (getattr(layer, "base_layer", layer) for layer in layers)
    if (head, embeddings) != layers and head and head.weight is embeddings.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False


def _check_vocabulary(base: Any, saved: dict[str, Any]) -> None:
    """peft's own error for other embeddings reads as if the base model were the wrong one."""
    for name, layer in base.named_modules():
        if isinstance(layer, torch.nn.Embedding):
            for kept in ("weight", "base_layer.weight"):
                table = saved.get(f"base_model.model.{name}.{kept}", layer.weight)
                if len(table) != len(layer.weight):
                    raise UnsupportedError(
                        f"The adapter has {len(table):,} embeddings, and its base model with its "
                        f"tokenizer {len(layer.weight):,}. Save its tokenizer beside it. Or resize "
                        f"the base model, and then: {_MERGE_YOURSELF}"
                    )


def _check_keys(model: Any, saved: dict[str, Any], peft: Any, name: str) -> None:
    """peft drops the weights that it finds no layer for, and leaves others as they start."""
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    # With resized embeddings, it saves their wrappers' copies too.
    known = loaded.keys() | {key.replace(".default", "") for key in model.state_dict()}
    if strays := (saved.keys() - known) | (loaded.keys() - saved.keys()):
        raise UnsupportedError(
            f"The adapter was not made for a {name}: only one of them has {min(strays)}. "
            f"If it brings a head of its own: {_MERGE_YOURSELF}"
        )


def _waves(*shape: int) -> torch.Tensor:
    return torch.arange(math.prod(shape)).sin().reshape(1, *shape)


def _pixels(config: Any) -> torch.Tensor:
    side = getattr(config, "image_size", 224)
    return _waves(getattr(config, "num_channels", 3), side, side)


@torch.no_grad()
def _output(model: Any) -> torch.Tensor:
    ids = torch.tensor([[5, 9, 7, 11, 6]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    config, name = model.config, model.main_input_name
    if name == "pixel_values":
        inputs = {name: _pixels(config)}
    elif hasattr(model, "logit_scale"):  # it matches a text with an image
        inputs["pixel_values"] = _pixels(config.vision_config)
    elif name == "input_values":
        inputs = {name: _waves(16_000)}
    elif name == "input_features":
        features = _waves(config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {name: features, "decoder_input_ids": ids}
    elif model.config.is_encoder_decoder:
        ids[0, -1] = model.config.eos_token_id
        inputs["decoder_input_ids"] = ids
    return model(**inputs)[0]
