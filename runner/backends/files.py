"""A model's files, on the Hub or in a folder. All downloads happen here, outside any timing."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from runner.errors import JobError, one_line
from runner.job import Model

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_NOT_FOUND = (OSError, hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError)
_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Files:
    def __init__(self, model: Model, first: str = "config.json") -> None:
        """`first` is a file that will do where there is no config.json."""
        self.model, self.subfolder = model, (model.subfolder or "").strip("/")
        self.name = str(model.folder or model.name)
        self.commit: str | None = None
        try:
            path = (first != "config.json" and self.fetch_if_any(first)) or self.fetch(
                "config.json"
            )
        except (*_NOT_FOUND, ValueError) as error:
            raise JobError(self._not_found(error)) from error
        if not model.folder:
            # Later files come from the same commit, even if the branch moves meanwhile.
            self.commit = path.parents[len(Path(self.subfolder).parts)].name
        try:
            self.saved_config = dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError):
            raise JobError(f"{path} is damaged. Save or download the model again.") from None

    @property
    def generates(self) -> bool:
        """By what it was saved as. BERT has a causal head too, but was not trained to use it."""
        names = self.saved_config.get("architectures") or []
        own_code = any(
            name.endswith(("CausalLM", "SeqLM")) for name in self.saved_config.get("auto_map", {})
        )
        if own_code or names:
            return own_code or any(name.endswith(_GENERATIVE) for name in names)
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

        is_encoder = self.saved_config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return not is_encoder or any(
            map(self.saved_config.get, ("is_decoder", "is_encoder_decoder"))
        )

    @property
    def identity(self) -> Any:
        """Changes when the model does."""
        if not self.model.folder:
            return [self.name, self.commit, self.subfolder]
        folder = (self.model.folder / self.subfolder).resolve()
        files = sorted(path for path in folder.iterdir() if path.is_file())
        return [[str(path), path.stat().st_size, path.stat().st_ctime_ns] for path in files]

    @property
    def version(self) -> dict[str, str]:
        """For a result's environment: the commit, or a digest of a folder's sizes and times."""
        if self.commit:
            return {"model_commit": self.commit}
        assert self.model.folder
        folder = self.model.folder / self.subfolder
        paths = [*sorted(folder.iterdir()), folder / (self.model.file or "")]
        files = [[p.name, p.stat().st_size, p.stat().st_mtime_ns] for p in paths if p.is_file()]
        return {"model_files": hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]}

    def fetch(self, file: str) -> Path:
        name = f"{self.subfolder}/{file}".lstrip("/")
        if not self.model.folder:
            revision = self.commit or self.model.revision
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=revision))
        if not (self.model.folder / name).is_file():
            raise FileNotFoundError(f"it has no {name}")
        return self.model.folder / name

    def fetch_if_any(self, file: str) -> Path | None:
        with contextlib.suppress(*_NOT_FOUND):
            return self.fetch(file)
        return None

    def fetch_weights(self) -> None:
        self.fetch_if_any("generation_config.json")
        reasons = []
        for name in _WEIGHTS:
            try:
                path = self.fetch(name)
            except _NOT_FOUND as error:
                reasons.append(one_line(error, 200))
                continue
            if name.endswith(".json"):
                for shard in sorted(set(json.loads(path.read_text())["weight_map"].values())):
                    self.fetch(shard)
            return
        raise JobError(
            f"Found no PyTorch weights in '{self.name}'. Check its name and subfolder; for an ONNX "
            f"file, set model.file, and baseline.model.name to its source. ({reasons[0]})"
        )

    def _not_found(self, error: Exception) -> str:
        if self.model.folder:
            return f"'{self.name}' holds no model: {error}. Check model.name and model.subfolder."
        if isinstance(error, hub_errors.GatedRepoError):
            return f"'{self.name}' is gated. Accept its terms on the Hub, and run: hf auth login"
        place = f" at revision '{self.model.revision}'" if self.model.revision else ""
        place += f" in subfolder '{self.subfolder}'" if self.subfolder else ""
        return (
            f"Cannot find the model '{self.name}'{place}, as a folder or on the Hub. "
            "Check the name, your connection and, for a private model, your login."
        )
