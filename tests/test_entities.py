"""entity_f1 against a file's own tags, with seqeval as the oracle."""

import itertools
import random
import warnings

import pytest
import torch
import transformers
from conftest import PROMPTS, make_bert, make_wordpiece, one_job, run_here, save
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities
from test_as_written import TAGGED, read

from runner.errors import RefusedError
from runner.tasks.entities import chunks

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
WORDS = [prompt.split() for prompt in PROMPTS[:12]]
TAGS = [[("Ada", "B-PER"), ("met", "O"), ("#", "O"), ("Bo", "B-PER"), (".", "O")]]
TAGS += [[("#1", "O"), ("in", "O"), ("Köln", "B-LOC")]]


def tags_of(records):
    return [[(r.text[tag.start : tag.end], tag.label) for tag in r.tags or ()] for r in records]


def rows(words="tokens", tags="ner_tags"):
    return [{words: [w for w, _ in row], tags: [t for _, t in row]} for row in TAGS]


def conll(layout):
    blocks = ([layout.format(i + 1, *pair) for i, pair in enumerate(row)] for row in TAGS)
    return "\n\n".join(map("\n".join, blocks))


@given(st.lists(st.sampled_from(["O", *map("-".join, itertools.product("BIES", ["a", "b-c"]))])))
def test_entities_are_seqevals_in_any_order_of_tags(tags):
    assert chunks(tags) == get_entities(tags)


def test_bilou_and_bare_types_are_read_too():
    assert chunks(["B-a", "L-a", "U-a", "PER", "PER"]) == [("a", 0, 1), ("a", 2, 2), ("PER", 3, 4)]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("train.txt", TAGGED, {}),
        ("a.conll", "-DOCSTART- -X- -X- O\n\n" + conll("{1} NN B-NP {2}"), {}),
        ("a.iob", conll("{0}\t{1}\t{2}\tO"), {}),
        ("a.iob2", "# sent_id = 1\n" + conll("{0}\t{1}\t{2}\t-\t-"), {}),
        ("a.conll", conll("{1} {2} O"), {"label_column": 1}),
        ("a.jsonl", rows(), {}),
        ("a.parquet", rows("words", "labels"), {}),
        ("a.jsonl", rows("w", "t"), {"column": "w", "label_column": "t"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_each_layout_gives_the_words_with_their_tags(name, content, keys):
    assert tags_of(read(name, content, **keys)) == TAGS


def test_tags_are_found_in_a_text_as_it_was_written():
    row = {"text": "Hi, Bo!", "tokens": ["Hi", ",", "Bo", "!"], "tags": ["O", "O", "B-PER", "O"]}
    (record,) = read("a.jsonl", [row], column="text")
    assert (record.text, record.tags[2]) == ("Hi, Bo!", (4, 6, "B-PER"))
    assert record.shown_label == "Bo (B-PER)"


def test_a_posts_own_tags_are_no_tags_of_its_words():
    row = {"text": "Hi, Bo!", "tokens": ["hi", "bo"], "tags": ["greeting"]}
    assert [(r.text, r.tags) for r in read("a.jsonl", [row])] == [("Hi, Bo!", None)]


def test_a_row_that_lacks_a_tag_is_named():
    with pytest.raises(RefusedError, match="row 3 has 2 words and 1 tags"):
        list(read("a.jsonl", [*rows(), {"tokens": ["a", "b"], "ner_tags": ["O"]}]))


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """Its folder, and its tag for each word's first token, as transformers' run_ner.py has it."""
    model = make_bert(0, "TokenClassification", id2label=dict(enumerate(LABELS))).eval()
    folder = save(tmp_path_factory.mktemp("tagger"), model, make_wordpiece())
    tokenizer, predicted = transformers.AutoTokenizer.from_pretrained(folder), []
    for words in WORDS:
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            ids = model(**encoded).logits[0].argmax(1).tolist()
        firsts = [encoded.word_ids().index(word) for word in range(len(words))]
        predicted.append([LABELS[ids[first]] for first in firsts])
    return folder, predicted


def scored(folder, tags, name="a.jsonl"):
    pairs = list(zip(WORDS, tags, strict=True))
    if name.endswith(".conll"):
        read(name, "\n\n".join("\n".join(map(" ".join, zip(*p, strict=True))) for p in pairs))
    else:
        read(name, [{"tokens": words, "ner_tags": own} for words, own in pairs])
    given = ("workload=encoder", "hardware=cpu", "timing.runs=1", "timing.warmup=0")
    return run_here(one_job(*given, f"model.name={folder}", f"data.path={name}"))


@pytest.mark.parametrize("layout", ["a.conll", "a.jsonl", "ids.jsonl"])
def test_entity_f1_is_seqevals(tagger, layout):
    (folder, predicted), draw = tagger, random.Random(0)
    true = [[t if draw.random() < 0.7 else draw.choice(LABELS) for t in row] for row in predicted]
    has_ids = layout == "ids.jsonl"
    result = scored(folder, [list(map(LABELS.index, r)) for r in true] if has_ids else true, layout)
    metrics = result.metrics
    assert metrics["entity_f1"] == pytest.approx(f1_score(true, predicted))
    assert 0 < metrics["entity_f1_low"] < metrics["entity_f1"] < metrics["entity_f1_high"] < 1
    assert any("read as the model's ids" in warning for warning in result.warnings) == has_ids


def test_types_that_the_model_lacks_are_named(tagger):
    folder, predicted = tagger
    true = [[tag.replace("PER", "person") for tag in row] for row in predicted]
    result = scored(folder, true)
    with warnings.catch_warnings(action="ignore"):
        assert result.metrics["entity_f1"] == pytest.approx(f1_score(true, predicted))
    assert "The file tags person, and the model only LOC, PER" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("name", "content", "keys", "place"),
    [
        ("a.txt", "head\na\n\nb\n", {"header": True}, "line 4"),
        ("a.csv", 'id,text\n1,"a\nc"\n\n2,b\n', {}, "line 5"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"}', {}, "line 3"),
        ("a.jsonl", '["id", "text"]\n[1, "a"]\n[2, "b"]', {}, "line 3"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n]', {}, "row 2"),
        ("a.conll", "-DOCSTART- O\n\na O\nc O\n\n\nb O\n", {}, "line 7"),
    ],
)
def test_a_record_knows_where_it_stands_in_its_file(name, content, keys, place):
    assert {record.text: record.place for record in read(name, content, **keys)}["b"] == place
