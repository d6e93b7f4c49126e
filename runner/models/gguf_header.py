"""What a GGUF file tells of its tensors, its model and its tokenizer.

The libraries take seconds over a vocabulary, so all that they find is cached.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import JobError, UnsupportedError, one_line
from runner.system import cache

# GGUF's key for each of transformers' own. {} stands for the architecture.
_CONFIG_KEYS = {
    "hidden_size": "{}.embedding_length",
    "num_hidden_layers": "{}.block_count",
    "max_position_embeddings": "{}.context_length",
    "bos_token_id": "tokenizer.ggml.bos_token_id",
    "eos_token_id": "tokenizer.ggml.eos_token_id",
}
_VOCABULARY_KEYS = ("model", "tokens", "token_type", "merges", "add_bos_token")


class Header(NamedTuple):
    parameters: dict[str, int]  # by tensor type, the most first
    weights_bytes: int
    file_type: str | None  # the name of the mix that it was made with, such as Q4_K_M
    config: dict[str, Any]  # as much of transformers' config as a server's client reads


def read(shards: list[Path]) -> Header:
    return Header(**_stored(shards, "header"))


def tokenizer_folder(shards: list[Path]) -> Path:
    """Returns a folder with the file's tokenizer and chat template, as transformers saves them."""

    def make(folder: Path) -> None:
        import transformers

        vocabulary = _stored(shards, "vocabulary")  # which also tells of a damaged file
        # Alone in a folder, since transformers would read any tokenizer's files beside it.
        with tempfile.TemporaryDirectory() as alone:
            Path(alone, "model.gguf").symlink_to(shards[0].resolve())
            try:
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
                    alone, gguf_file="model.gguf"
                )
            except (ValueError, LookupError) as error:
                raise UnsupportedError(
                    f"transformers cannot read the tokenizer in {shards[0].name}. Name the base "
                    f"model with model.tokenizer. ({one_line(error, 200)})"
                ) from error
        if vocabulary["model"] == "gpt2":
            tokenizer = _as_spelled(tokenizer, vocabulary)
        tokenizer.save_pretrained(folder)

    return _cached("tokenizer", shards, make)


def _as_spelled(tokenizer: Any, vocabulary: dict[str, Any]) -> Any:
    """Gives a byte-level tokenizer exactly the file's tokens.

    transformers adds GPT-2's end token, and gives DeepSeek's special ones ids that no model has.
    """
    import gguf
    import tokenizers

    tokens, converted = vocabulary["tokens"], tokenizer.backend_tokenizer
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in vocabulary["merges"]]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    core.pre_tokenizer, core.decoder = converted.pre_tokenizer, converted.decoder
    whole = [
        tokenizers.AddedToken(token, normalized=False, special=kind == gguf.TokenType.CONTROL)
        for token, kind in zip(tokens, vocabulary["token_type"] or (), strict=False)
        if kind in (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    ]
    core.add_tokens(whole)
    if vocabulary["add_bos_token"] and (start := tokenizer.bos_token):
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="start $A",
            special_tokens=[{"id": "start", "ids": [ids[start]], "tokens": [start]}],
        )
    named = {key: token for key, token in tokenizer.special_tokens_map.items() if str(token) in ids}
    return type(tokenizer)(tokenizer_object=core, chat_template=tokenizer.chat_template, **named)


def _stored(shards: list[Path], part: str) -> Any:
    def make(folder: Path) -> None:
        for name, values in _read(shards).items():
            (folder / f"{name}.json").write_text(json.dumps(values))

    return json.loads((_cached("header", shards, make) / f"{part}.json").read_bytes())


def _cached(part: str, shards: list[Path], make: Callable[[Path], None]) -> Path:
    stamps = [[str(p.resolve()), p.stat().st_size, p.stat().st_ctime_ns] for p in shards]
    return cache.entry("gguf", [part, stamps], make, model=shards[0].name)


def _read(shards: list[Path]) -> dict[str, Any]:
    """Returns the values of a Header, and those of the vocabulary."""
    import gguf

    parameters, size, fields = Counter[str](), 0, dict[str, Any]()
    for path in shards:
        try:
            reader = gguf.GGUFReader(path)
        except (ValueError, LookupError, OverflowError) as error:
            raise JobError(
                f"{path} is no whole GGUF file, or has types that the gguf package lacks. Download "
                f"it again, or upgrade that package. ({one_line(error, 100)})"
            ) from error
        for tensor in reader.tensors:
            parameters[tensor.tensor_type.name] += int(tensor.n_elements)
            size += int(tensor.n_bytes)
        fields = reader.fields | fields
    if not parameters:
        raise JobError(f"{shards[0]} holds no weights. Check model.file.")

    def value(key: str) -> Any:
        return fields[key].contents() if key in fields else None

    architecture = value("general.architecture")
    config = {name: value(key.format(architecture)) for name, key in _CONFIG_KEYS.items()}
    vocabulary = {key: value(f"tokenizer.ggml.{key}") for key in _VOCABULARY_KEYS}
    config["vocab_size"] = len(vocabulary["tokens"] or ())
    config["is_encoder_decoder"] = architecture == "t5"
    file_types = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
    file_type = file_types.get(value("general.file_type"))
    header = Header(dict(parameters.most_common()), size, file_type, config)
    return {"header": header._asdict(), "vocabulary": vocabulary}
