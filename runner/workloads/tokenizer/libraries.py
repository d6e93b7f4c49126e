"""Two libraries that do the same work: texts to lists of ids, with no special token."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tokenizers

from runner.errors import JobError, UnsupportedError, one_line, suggest
from runner.inputs.batches import chunks
from runner.job import Model
from runner.models.files import Files

# How a ByteLevel step splits a text before the merges: GPT-2's rule.
_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The same after each digit has been split off, which ends the run of spaces before it.
_WORDS_AND_DIGITS = _WORDS.replace(r" ?\p{N}+", r"\p{N}").replace(r"(?!\S)", r"(?![^\s\p{N}])")


class Source:
    """A model's tokenizer, as the text of its tokenizer.json."""

    def __init__(self, model: Model) -> None:
        self.files = Files(model, first="tokenizer_config.json")
        if path := self.files.find("tokenizer.json"):
            self.text = path.read_text(encoding="utf-8")
            return
        from runner.models.checkpoint import Checkpoint

        converted = Checkpoint(model).tokenizer
        if not hasattr(converted, "backend_tokenizer"):
            raise UnsupportedError("This tokenizer is written in Python. Choose another model.")
        self.text = converted.backend_tokenizer.to_str()


class HuggingFace:
    def __init__(self, source: Source) -> None:
        self._core = tokenizers.Tokenizer.from_str(source.text)
        self._core.no_padding()
        self._core.no_truncation()
        self._core.encode_special_tokens = True  # tokenizes special tokens as ordinary text

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [row.ids for row in self._core.encode_batch_fast(texts, add_special_tokens=False)]

    def observe(self) -> dict[str, Any]:
        return {"library": "huggingface", "vocabulary": self._core.get_vocab_size()}


class Tiktoken:
    def __init__(self, encoding: Any, threads: int) -> None:
        self._encoding, self._threads = encoding, threads
        self._pool = ThreadPoolExecutor(threads)

    @classmethod
    def named(cls, name: str, threads: int) -> "Tiktoken":
        import tiktoken

        if name not in (known := tiktoken.list_encoding_names()):
            raise JobError(f"tiktoken has no encoding '{name}'. {suggest(name, known)}")
        try:
            return cls(tiktoken.get_encoding(name), threads)
        except OSError as error:
            raise JobError(
                f"Cannot download the encoding '{name}'. Check your connection, or unset "
                f"workload.encoding to use a model's vocabulary. ({one_line(error, 100)})"
            ) from error

    @classmethod
    def like(cls, source: Source, threads: int) -> "Tiktoken":
        import tiktoken

        saved = json.loads(source.text)
        splitter = saved.get("pre_tokenizer") or {}
        steps = {step.get("type"): step for step in splitter.get("pretokenizers", [splitter])}
        if "ByteLevel" not in steps or "merges" not in saved["model"]:
            raise UnsupportedError(
                "tiktoken needs a byte-level BPE vocabulary. Use one such as model=gpt2's."
            )
        pattern = _WORDS_AND_DIGITS if steps.get("Digits", {}).get("individual_digits") else _WORDS
        pattern = steps.get("Split", {}).get("pattern", {}).get("Regex", pattern)
        added, bytes_ = {token["content"] for token in saved["added_tokens"]}, _byte_of_character()
        ranks = {
            bytes(bytes_[character] for character in token): rank
            for token, rank in saved["model"]["vocab"].items()
            if token not in added and bytes_.keys() >= set(token)
        }
        # tiktoken aborts on a byte with no id. A spare id lets the id check report the mismatch.
        spare = itertools.count(max(saved["model"]["vocab"].values()) + 1)
        ranks |= {bytes([i]): next(spare) for i in range(256) if bytes([i]) not in ranks}
        encoding = tiktoken.Encoding(
            source.files.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )
        return cls(encoding, threads)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Avoids tiktoken's batch call, which starts a pool per call and a task per text."""

        def encode_chunk(chunk: list[str]) -> list[list[int]]:
            return list(map(self._encoding.encode_ordinary, chunk))

        if self._threads == 1:
            return encode_chunk(texts)
        shards = chunks(texts, -(-len(texts) // self._threads))
        return list(itertools.chain.from_iterable(self._pool.map(encode_chunk, shards)))

    def check_ids(self, reference: HuggingFace, groups: list[list[str]]) -> None:
        for batch in groups:
            rows = zip(batch, self.encode(batch), reference.encode(batch), strict=True)
            for text, actual, expected in rows:
                if actual != expected:
                    raise UnsupportedError(
                        f"tiktoken gives other ids than this model's tokenizer for {text[:60]!r}, "
                        "so it would not do the same work. Use workload.library=huggingface."
                    )

    def observe(self) -> dict[str, Any]:
        return {"library": "tiktoken", "vocabulary": self._encoding.n_vocab}


def _byte_of_character() -> dict[str, int]:
    """Inverts byte-level BPE's mapping, which moves unprintable bytes to characters past 255."""
    printable = [i for i in range(256) if chr(i).isprintable() and i != ord(" ")]
    others = (i for i in range(256) if i not in printable)
    return {chr(i): i for i in printable} | {chr(256 + n): i for n, i in enumerate(others)}
