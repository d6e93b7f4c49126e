"""A model's text is that of transformers' `generate`, with the saved generation config."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from conftest import (
    PROMPTS,
    QUICK,
    channel_for,
    edit_json,
    make_bart,
    make_gpt,
    make_tokenizer,
    one_job,
    run_here,
    save,
)

from runner.backends import rules
from runner.backends.base import open_backend
from runner.errors import UnsupportedError
from runner.runtime.engine import Signature

pytestmark = pytest.mark.usefixtures("exports_here")
TEXTS = ["#", "a b", *PROMPTS[:4]]
LIMIT = 12


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    """Its weights are small enough that it repeats itself, which the penalties then change."""
    return save(tmp_path_factory.mktemp("models") / "causal", make_gpt(initializer_range=0.1))


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    model = make_bart()
    model.generation_config.forced_eos_token_id = None
    return save(
        tmp_path_factory.mktemp("models") / "bart", model, make_tokenizer(pad_token="<pad>")
    )


class Library:
    """The oracle: each prompt alone, in transformers' own call."""

    def __init__(self, folder):
        self.is_causal = not transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
        auto = "AutoModelForCausalLM" if self.is_causal else "AutoModelForSeq2SeqLM"
        self.model = getattr(transformers, auto).from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def tokens(self, texts=TEXTS, **arguments):
        rows = []
        for text in texts:
            ids = torch.tensor([self.tokenizer.encode(text)])
            mask = torch.ones_like(ids)
            out = self.model.generate(
                ids, attention_mask=mask, tokenizer=self.tokenizer, **arguments
            )
            rows.append(out[0, ids.shape[1] if self.is_causal else 1 :].tolist())
        return rows

    def texts(self, texts=TEXTS, **arguments):
        return self.tokenizer.batch_decode(
            self.tokens(texts, **arguments), skip_special_tokens=True
        )


def saved_with(folder, **entries):
    edit_json(Path(shutil.copytree(folder, "model"), "generation_config.json"), **entries)
    return "model"


def loaded(model, *overrides):
    job = one_job(f"model.name={model}", "hardware=cpu", "workload.batch_size=3", *overrides)
    harness = open_backend(job, channel_for(job))
    job.workload.load_task(harness)
    harness.load()
    return harness


def answers(harness, texts=TEXTS, new_tokens=None):
    return list(harness.job.workload.predict(harness, texts, new_tokens).values())


def cases(library):
    """Entries that each change some of this model's texts, with an end token that it does say."""
    plain = library.tokens(max_new_tokens=LIMIT)
    common = [token for token, _ in Counter(t for row in plain for t in set(row)).most_common()]
    row = max(plain, key=lambda row: len(set(row)))
    turn = next(index for index in range(1, LIMIT) if row[index] != row[index - 1])
    stop = next(
        text for text in library.tokenizer.batch_decode([[t] for t in row]) if text.isascii()
    )
    end, beams = {"eos_token_id": row[turn]}, {"num_beams": 3}
    return {
        "repetition_penalty": {"repetition_penalty": 1.6},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 2},
        "no token twice": {"no_repeat_ngram_size": 1, "forced_eos_token_id": 1},
        "bad word": {"bad_words_ids": [[common[0]], [1]]},
        "bad words": {"bad_words_ids": [row[turn - 1 : turn + 1]]},
        "sequence_bias": {"sequence_bias": [[[common[0]], -3.0], [[row[0], 7], 9.0]]},
        "suppress_tokens": {"suppress_tokens": common[:2]},
        "begin_suppress_tokens": {"begin_suppress_tokens": [row[0]], "forced_bos_token_id": 9},
        "forced_bos_token_id": {"forced_bos_token_id": 9},
        "forced_eos_token_id": {"forced_eos_token_id": 1},
        "eos_token_id": end,
        "min_length": end | {"min_length": 9},
        "min_new_tokens": end | {"min_new_tokens": 7, "min_length": 30},
        "stop_strings": {"stop_strings": stop},
        "encoder_repetition_penalty": {"encoder_repetition_penalty": 3.0},
        "num_beams": end | beams,
        "early_stopping": end | beams | {"early_stopping": True, "length_penalty": 2.0},
        "forced beams": end | beams | {"early_stopping": True, "forced_bos_token_id": 9},
        "summary": end
        | beams
        | {"min_length": 9, "no_repeat_ngram_size": 2, "early_stopping": True},
    }


_BEAMS = {"num_beams", "early_stopping", "forced beams", "summary"}
_NEVER_IN_CT2 = {
    *("repetition_penalty", "no token twice", "bad words", "sequence_bias", "num_beams", "summary"),
    *("begin_suppress_tokens", "encoder_repetition_penalty"),
}
_READ_THE_PROMPT = {"no_repeat_ngram_size", "forced_bos_token_id", "min_length", "forced beams"}


@pytest.mark.parametrize(
    ("kind", "backend", "refused"),
    [
        ("causal", "eager", set()),
        ("bart", "eager", set()),
        ("causal", "onnx", _BEAMS | {"encoder_repetition_penalty"}),
        ("causal", "ctranslate2", _NEVER_IN_CT2 | _READ_THE_PROMPT),
        ("bart", "ctranslate2", _NEVER_IN_CT2),
        pytest.param(
            "causal", "openvino", _BEAMS | {"encoder_repetition_penalty"}, marks=pytest.mark.slow
        ),
        pytest.param("causal", "compile", set(), marks=pytest.mark.slow),
    ],
)
def test_a_padded_batch_gets_generates_texts_or_the_entry_is_named(kind, backend, refused, request):
    folder = request.getfixturevalue(kind)
    library, harness = Library(folder), loaded(folder, f"optimization={backend}")
    plain, saved = library.texts(max_new_tokens=LIMIT), harness.checkpoint.generation_config
    every, found = cases(library), set()
    # A model takes its end token as it loads.
    end = f"model.generation_config.eos_token_id={every['eos_token_id']['eos_token_id']}"
    ending = loaded(folder, f"optimization={backend}", end)
    for name, entries in every.items():
        own = ending if "eos_token_id" in entries else harness
        own.checkpoint.generation_config = saved | entries
        own._decodings.clear()  # a job resolves them once
        expected = library.texts(max_new_tokens=LIMIT, **entries)
        assert expected != plain, name
        try:
            assert answers(own, new_tokens=LIMIT) == expected, name
        except UnsupportedError as error:
            assert any(key in str(error) for key in entries)
            found.add(name)
    assert found == refused


def test_a_job_measures_the_saved_entries_and_records_them(causal):
    library = Library(causal)
    rows = library.tokens(PROMPTS[:32], max_new_tokens=4, repetition_penalty=2.0)
    prompt, text = next(
        (prompt, last)
        for prompt, row in zip(PROMPTS, rows, strict=False)
        if (last := library.tokenizer.decode(row[3])).isascii()
        and last not in library.tokenizer.decode(row[:3])
    )
    Path("prompts.txt").write_text(prompt)
    entries = {"repetition_penalty": 2.0, "stop_strings": [text]}
    model = saved_with(causal, **entries, do_sample=True, temperature=5.0, min_p=0.1)
    given = (f"model.name={model}", "hardware=cpu", "data.path=prompts.txt", *QUICK[1:])
    result = run_here(one_job(*given, "workload.fixed_length=false"))
    assert result.metrics["output_tokens"] == 4
    search = {"max_new_tokens": 32, "num_beams": 1, "do_sample": False}
    assert result.observed["decoding"] == search | entries
    assert run_here(one_job(*given)).metrics["output_tokens"] == 32


@pytest.mark.parametrize("workload", ["generation", "pipeline"])
def test_a_measured_text_that_may_end_keeps_to_the_saved_entries_and_limit(causal, workload):
    model = saved_with(causal, max_new_tokens=6, no_repeat_ngram_size=1)
    given = (f"workload={workload}", f"model.name={model}", "hardware=cpu", "data.limit=4")
    given += ("workload.fixed_length=false", "workload.batch_size=2", *QUICK[1:])
    outputs = [row["output"] for row in run_here(one_job(*given)).outputs]
    assert outputs == Library(model).texts(PROMPTS[:4])


def test_the_workloads_keys_win_over_the_users_entries_and_those_over_the_saved(causal):
    library, model = Library(causal), saved_with(causal, num_beams=3, repetition_penalty=1.6)
    for overrides, arguments in [
        ((), {"num_beams": 3, "repetition_penalty": 1.6}),
        (("model.generation_config.repetition_penalty=null",), {"num_beams": 3}),
        (
            ("model.generation_config.num_beams=2", "workload.num_beams=1"),
            {"repetition_penalty": 1.6},
        ),
    ]:
        expected = library.texts(max_new_tokens=LIMIT, **arguments)
        assert answers(loaded(model, *overrides), new_tokens=LIMIT) == expected


@pytest.mark.parametrize("backend", ["eager", "onnx"])
@pytest.mark.parametrize(
    "saved", [{}, {"temperature": 0.7, "top_k": 0, "top_p": 0.9, "min_p": 0.3}]
)
def test_sampling_draws_as_generate_does_with_the_saved_entries(causal, backend, saved):
    model = saved_with(causal, do_sample=True, **saved)
    library = Library(model)
    harness = loaded(model, "workload.do_sample=true", f"optimization={backend}")
    torch.manual_seed(3)
    expected = library.texts(TEXTS[2:3], max_new_tokens=LIMIT, do_sample=True)
    torch.manual_seed(3)
    assert answers(harness, TEXTS[2:3], LIMIT) == expected


def test_entries_in_an_older_config_json_apply(bart):
    model = Path(shutil.copytree(bart, "model"))
    (model / "generation_config.json").unlink()
    edit_json(model / "config.json", num_beams=3, no_repeat_ngram_size=2, max_length=9)
    assert answers(loaded(model)) == Library(model).texts()


@pytest.mark.parametrize("kind", ["causal", "bart"])
@pytest.mark.parametrize("beams", [1, 2])
def test_the_limit_is_the_calls_the_users_the_saved_or_the_measured(kind, beams, request):
    folder = request.getfixturevalue(kind)
    model, texts = saved_with(folder, max_length=14, num_beams=beams), ["#", "a b c d", "a b"]
    library, users = Library(model), loaded(model, "workload.new_tokens=5")
    assert answers(users, texts, 3) == library.texts(texts, max_new_tokens=3)
    assert answers(users, texts) == library.texts(texts, max_new_tokens=5)
    assert answers(loaded(model), texts) == library.texts(texts)
    assert answers(loaded(folder), texts) == Library(folder).texts(texts, max_new_tokens=32)


def test_a_loaded_generation_job_stops_at_the_end_token(causal):
    model = saved_with(causal, **cases(Library(causal))["eos_token_id"])
    library = Library(model)
    assert min(map(len, library.tokens(max_new_tokens=32))) < 32
    assert answers(loaded(model, "workload.fixed_length=true")) == library.texts(max_new_tokens=32)


def test_a_limit_that_nobody_asked_for_ends_with_the_positions():
    model = save("small", make_gpt(n_positions=24))
    library, harness = Library(model), loaded(model)
    room = 24 - len(library.tokenizer.encode("a b c"))
    assert answers(harness, ["a b c"]) == library.texts(["a b c"], max_new_tokens=room)
    with pytest.raises(UnsupportedError, match="24"):
        answers(harness, ["a b c"], room + 1)


def test_a_model_that_reads_its_padding_answers_in_no_padded_batch():
    config = make_bart().config
    config.encoder_layers = config.decoder_layers  # by which transformers sizes the cache
    model = save("model", transformers.BartForCausalLM(config))
    expected = Library(model).texts(max_new_tokens=LIMIT)
    assert answers(loaded(model), new_tokens=LIMIT) == expected
    result = run_here(one_job("model.name=model", "hardware=cpu", "workload.batch_size=2", *QUICK))
    assert result.status == "unsupported"
    assert "workload.batch_size=1" in result.error


@pytest.mark.parametrize("new_tokens", [0, 2.5, "9", True])
def test_a_limit_that_is_no_count_is_refused(new_tokens):
    with pytest.raises(TypeError, match="whole number"):
        Signature(["text"], takes_new_tokens=True).checked_length(new_tokens)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("repetiton_penalty=2", "repetition_penalty"),
        ("do_sample=true", "workload.do_sample"),
        ("use_cache=false", "back end's choice"),
        ("penalty_alpha=0.6", "cannot apply penalty_alpha"),
        ("num_return_sequences=2", "cannot apply num_return_sequences"),
        ("num_beams=0", "num_beams must be"),
        ("repetition_penalty=high", "repetition_penalty must be"),
        ("bad_words_ids=[5]", "bad_words_ids must be"),
        ("bad_words_ids=[[999]]", "999"),
    ],
)
def test_an_entry_that_cannot_apply_is_named(causal, entry, reason):
    given = (f"model.name={causal}", "hardware=cpu", f"model.generation_config.{entry}")
    result = run_here(one_job(*given, *QUICK))
    assert result.status == "unsupported"
    assert reason in result.error


def test_a_whole_number_serves_as_a_penalty(causal):
    expected = Library(causal).texts(max_new_tokens=LIMIT, repetition_penalty=2.0)
    harness = loaded(causal, "model.generation_config.repetition_penalty=2")
    assert answers(harness, new_tokens=LIMIT) == expected


def test_stop_strings_end_a_text_where_transformers_ends_it():
    tokenizer, draw = make_tokenizer(), random.Random(0)
    source = " ".join(PROMPTS[:8]) + " naïve 東京\n\n\n</s>aaa"
    ids = tokenizer.encode(source)
    spans = [source[start : start + draw.randint(1, 9)] for start in draw.sample(range(300), 12)]
    for string in [*spans, "\n\n", "ï", "京", "</s>", "aa"]:
        criteria = transformers.StopStringCriteria(tokenizer, [string])
        own = rules.StopStrings([string], tokenizer)
        for end in range(2, len(ids) + 1):
            expected = criteria(torch.tensor([ids[:end]]), None).item()
            assert own.ends(ids[:end]) == expected, json.dumps([string, end])
