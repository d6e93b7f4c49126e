"""A model's files, on the Hub or in a folder. All downloads happen here, outside any timing."""

import contextlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors

from runner.errors import JobError, UnsupportedError, one_line
from runner.job import Model

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_NOT_FOUND = (OSError, hub_errors.EntryNotFoundError, hub_errors.HfHubHTTPError)


class Checkpoint:
    def __init__(self, model: Model) -> None:
        self.model, self.subfolder = model, (model.subfolder or "").strip("/")
        self.name = str(model.folder or model.name)
        self.commit: str | None = None
        try:
            path = self.fetch("config.json")
        except (*_NOT_FOUND, ValueError) as error:
            raise JobError(self._not_found(error)) from error
        if not model.folder:
            # Later files come from the same commit, even if the branch moves meanwhile.
            self.commit = path.parents[len(Path(self.subfolder).parts)].name
        try:
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self.where)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise UnsupportedError(f"Cannot read '{self.name}': {one_line(error)}") from error
            raise UnsupportedError(
                f"'{self.name}' runs its own code. To allow it, set model.trust_remote_code=true."
            ) from error

    @property
    def where(self) -> dict[str, Any]:
        """The arguments of `from_pretrained` that go with `name`."""
        return {
            "revision": self.commit,
            "subfolder": self.subfolder,
            "trust_remote_code": self.model.trust_remote_code,
        }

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
            f"Found no PyTorch weights for '{self.name}'. Check model.subfolder. ({reasons[0]})"
        )

    def load_tokenizer(self) -> Any:
        """From `model.tokenizer`; else from beside the weights; else from the top folder."""
        places = [self.where, self.where | {"subfolder": ""}][: 2 if self.subfolder else 1]
        name = self.name
        if self.model.tokenizer:
            name = str(Path(self.model.tokenizer).expanduser())
            places = [{"trust_remote_code": self.model.trust_remote_code}]
        reason = "it has no vocabulary"
        for place in places:
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, **place)
            except Exception as error:
                reason = one_line(error, 200)
                continue
            # With no files to read, transformers 5 makes a tokenizer of special tokens alone.
            if len(tokenizer) > len(set(tokenizer.all_special_ids)) + 1:
                return tokenizer
        raise JobError(f"Found no tokenizer in '{name}'. Name one with model.tokenizer. ({reason})")

    @property
    def saved_quantization(self) -> dict[str, Any]:
        saved = getattr(self.config, "quantization_config", None) or {}
        return saved if isinstance(saved, dict) else dict(saved.to_dict())

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model takes, or None where it states no limit."""
        config = self.config.get_text_config()
        if hasattr(config, "relative_attention_max_distance"):  # T5 lists 512, and takes any length
            return None
        limit = getattr(config, "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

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
