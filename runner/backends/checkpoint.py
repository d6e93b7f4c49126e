"""A model's config and tokenizer, as transformers reads them."""

from pathlib import Path
from typing import Any

import transformers

from runner.backends.files import Files
from runner.errors import JobError, UnsupportedError, one_line, suggest
from runner.job import Model

# These count positions from after the pad id, so RoBERTa's 514 hold 512 tokens.
_POSITIONS_AFTER_PAD = ("roberta", "camembert", "mpnet", "longformer", "data2vec", "luke", "xmod")
_NO_TASK_HEAD = ("Model", "ForMaskedLM", "ForPreTraining")


class Checkpoint(Files):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        try:
            self.config = transformers.AutoConfig.from_pretrained(self.name, **self.where)
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise UnsupportedError(f"Cannot read '{self.name}': {one_line(error)}") from error
            raise UnsupportedError(
                f"'{self.name}' runs its own code. To allow it, set model.trust_remote_code=true."
            ) from error
        for key, value in (model.config or {}).items():
            if not hasattr(self.config, key):
                cure = suggest(key, self.config.to_dict())
                raise JobError(f"model.config: this model has no '{key}'. {cure}")
            setattr(self.config, key, value)

    @property
    def task(self) -> str:
        """What the model was saved for, as the end of an auto class's name."""
        if self.generates:
            return "Seq2SeqLM" if self.config.is_encoder_decoder else "CausalLM"
        heads = self.config.architectures or []
        classifies = any(name.endswith("ForSequenceClassification") for name in heads)
        if not classifies and (others := [n for n in heads if not n.endswith(_NO_TASK_HEAD)]):
            raise UnsupportedError(
                f"No task runs the head of {others[0]}. Use a classifier, an embedding model "
                "or a generative model."
            )
        return "SequenceClassification" if classifies else ""

    @staticmethod
    def auto_class(task: str) -> Any:
        return getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")

    def random_model(self, task: str, **options: Any) -> Any:
        trusted = self.model.trust_remote_code
        return self.auto_class(task).from_config(self.config, trust_remote_code=trusted, **options)

    @property
    def where(self) -> dict[str, Any]:
        """The arguments of `from_pretrained` that go with `name`."""
        return {
            "revision": self.commit,
            "subfolder": self.subfolder,
            "trust_remote_code": self.model.trust_remote_code,
        }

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
                tokenizer = _read_tokenizer(name, place)
            except MemoryError:
                raise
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
    def vocabulary(self) -> int:
        return int(self.config.get_text_config().vocab_size)

    @property
    def positions(self) -> int | None:
        """The longest sequence that the model takes, or None where it states no limit."""
        config = self.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        # T5 lists 512, and takes any length.
        if not limit or limit < 0 or hasattr(config, "relative_attention_max_distance"):
            return None
        after_pad = any(kind in config.model_type for kind in _POSITIONS_AFTER_PAD)
        return int(limit - config.pad_token_id - 1 if after_pad else limit)

    def need_positions(self, needed: int, asked: str) -> None:
        """With random weights, the positions grow to what is asked."""
        limit = self.positions
        if not limit or needed <= limit:
            return
        if not self.model.random_weights:
            raise UnsupportedError(
                f"{asked} pass the model's limit of {limit:,}. Use fewer tokens."
            )
        self.config.get_text_config().max_position_embeddings += needed - limit

    def check_ids(self, largest: int) -> None:
        if largest >= self.vocabulary:
            raise JobError("The tokenizer has ids that the model lacks. Check model.tokenizer.")


def _read_tokenizer(name: str, place: dict[str, Any]) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(name, **place)
    except ValueError as error:
        if "TokenizersBackend" not in str(error):
            raise
    # transformers 5 saved it, under its new name for this class, and version 4 is reading it.
    return transformers.PreTrainedTokenizerFast.from_pretrained(name, **place)
