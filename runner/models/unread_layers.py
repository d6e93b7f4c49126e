"""Lets peft work on a model of which only one layer's matrices are in memory at a time."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from runner.models import mapped
from runner.models.checkpoint import Checkpoint
from runner.system import room

Steps = Callable[[str, list[Any]], Iterator[Any]]  # shows a loop's progress


class UnreadLayers:
    """An unread matrix has its shape and type, but a single zero for all of its values."""

    def __init__(
        self, checkpoint: Checkpoint, config: Any, files: list[Path], read_now: Iterable[str] = ()
    ) -> None:
        """Matrices whose names contain one of `read_now` stay in memory."""
        model = self.model = mapped.empty_model(checkpoint, config)
        self._layers = mapped.layers_of(model)
        in_layers = {weight for layer in self._layers for weight in layer.parameters()}
        self._unread: dict[torch.Tensor, tuple[str, mapped.Read]] = {}
        for name, read in mapped.fill(model, mapped.Tensors(files), warn=lambda _: None).items():
            empty = model.get_parameter(name)
            if empty not in in_layers or any(part in name for part in read_now):
                mapped.put(model, name, mapped.widened(read()))
            else:
                mapped.put(model, name, torch.zeros(()).expand(empty.shape))
                self._unread[model.get_parameter(name)] = name, read
        for layer in self._layers:
            layer.register_forward_pre_hook(self._read)
            layer.register_forward_hook(self._forget)

    def _unread_in(self, module: Any) -> list[torch.Tensor]:
        return [weight for weight in module.parameters() if weight in self._unread]

    def _read(self, layer: Any, *_: Any) -> None:
        for weight in self._unread_in(layer):
            weight.data = mapped.widened(self._unread[weight][1]())

    def _forget(self, layer: Any, *_: Any) -> None:
        for weight in self._unread_in(layer):
            weight.data = torch.zeros(()).expand(weight.shape)

    def save_merged(self, adapted: Any, folder: Path, steps: Steps) -> None:
        """Merges and saves each layer in turn, and then the rest. `adapted` wraps `model`.

        What the adapter has changed is saved in FP32, and the other matrices as they were.
        """
        from peft.tuners.tuners_utils import BaseTunerLayer

        def tuners_in(module: Any) -> list[Any]:
            return [one for one in module.modules() if isinstance(one, BaseTunerLayer)]

        changed = {weight for tuner in tuners_in(adapted) for weight in self._unread_in(tuner)}
        needed = sum(weight.numel() * (4 if weight in changed else 2) for weight in self._unread)
        room.need_disk(folder, needed, "The merged model", room.CACHE_FIX)
        files: dict[str, str] = {}  # by each weight's name

        def save(weights: dict[str, torch.Tensor]) -> None:
            file = f"model-{len(set(files.values())) + 1:05}.safetensors"
            weights = {name: values.contiguous() for name, values in weights.items()}
            safetensors.torch.save_file(weights, folder / file, {"format": "pt"})
            files.update(dict.fromkeys(weights, file))

        for layer in steps("merging the adapter", self._layers):
            self._read(layer)
            for tuner in tuners_in(layer):
                tuner.merge(safe_merge=True)
            own = {weight: self._unread[weight] for weight in self._unread_in(layer)}
            save({name: w.data if w in changed else read() for w, (name, read) in own.items()})
            self._forget(layer)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All adapters are already merged")
            merged = adapted.merge_and_unload(safe_merge=True)
        save({name: w.data for name, w in merged.named_parameters() if name not in files})
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        merged.config.save_pretrained(folder)
