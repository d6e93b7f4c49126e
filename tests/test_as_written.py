"""White space, CoNLL files, batch files and failed formulas, as the reader hands them on."""

import csv
import json
import re
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import RefusedError
from runner.inputs.reader import Reader
from runner.job import Data

CODE, BODY = "\n\ndef add(a, b):\n", "    return a + b\n"
SENTENCES = ["Ada met # Bo .", "#1 in Köln"]
TAGGED = "Ada B-PER\nmet O\n# O\nBo B-PER\n. O\n\n#1 O\nin O\nKöln B-LOC\n"
CONLLU = """\
# sent_id = 1
# text = It's Bo.
1\tIt\tit\tPRON\t_\t_\t3\tnsubj\t_\tSpaceAfter=No

# sent_id = 2
1-2\tIm\t_\t_\t_\t_\t_\t_\t_\t_
1\tIn\tin\tADP\t_\t_\t3\tcase\t_\t_
2\tdem\tder\tDET\t_\t_\t3\tdet\t_\t_
2.1\tist\tsein\tAUX\t_\t_\t_\t_\t_\t_
3\tJahr 2 000\tJahr\tNOUN\t_\t_\t0\troot\t_\tSpaceAfter=No
4\t.\t.\tPUNCT\t_\t_\t3\tpunct\t_\t_
"""


def read(name, content, pairs=False, **keys):
    """Takes the file's text, or its rows."""
    if isinstance(content, str):
        Path(name).write_bytes(content.encode())
    elif name.endswith(".jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, content)))
    elif name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), name)
    elif name.endswith(".csv"):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([content[0], *(row.values() for row in content)])
    else:
        book = openpyxl.Workbook()
        for row in [content[0], *(row.values() for row in content)]:
            book.active.append(list(row))
        book.save(name)
    return Reader(Data(path=name, **keys), "", ["pair" if pairs else "text"])


def inputs(texts):
    return [record.input for record in texts]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.xlsx"])
def test_code_and_its_reference_keep_their_white_space_in_every_format(name):
    rows = [{"prompt": CODE, "solution": BODY}, {"prompt": " \n ", "solution": "a"}]
    (record,) = texts = read(name, rows, label_column="solution")
    assert (record.input, record.answers, texts.blank) == (CODE, [BODY], 1)
    assert record.label == "return a + b"


@given(st.lists(st.text("a \n\t\r\xa0").filter(str.strip), min_size=2, max_size=2))
def test_a_typed_text_is_read_as_it_was_written(tmp_path_factory, pair):
    for name in ("typed.jsonl", "typed.parquet"):
        path = str(tmp_path_factory.getbasetemp() / name)
        texts = read(path, [{"question": pair[0], "context": pair[1]}], pairs=True)
        assert inputs(texts) == [tuple(pair)]


def test_spaces_around_a_line_or_a_cell_are_padding():
    assert inputs(read("a.txt", "  Fine \n")) == ["Fine"]
    assert inputs(read("a.csv", "id , text \n1 , Fine \n")) == ["Fine"]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_failed_formula_is_a_blank_cell(name):
    rows = [("#N/A", 1), ("#1 pick", "#DIV/0!"), ("N/A", 0), ("#REF!", None)]
    texts = read(name, [{"text": text, "y": y} for text, y in rows], label_column="y")
    assert [(r.text, r.label) for r in texts] == [("#1 pick", None), ("N/A", "0")]
    assert texts.blank == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", TAGGED),
        ("a.conll", TAGGED.replace(" ", "\t").replace("\n\n", "\n\t\n\n").replace("\n", "\r\n")),
        ("a.conll", "# id = 1\n" + TAGGED.replace(" ", " _ _ ")),
        ("train.txt", TAGGED),
        ("train.tsv", TAGGED.replace(" ", "\t")),
        (
            "eng.testa",
            ("-DOCSTART- -X- -X- O\n\n" + TAGGED).replace("\n\n#1", "\n\n-DOCSTART-\n#1"),
        ),
        ("a.iob", "#\tsource\n" + re.sub(r"(?m)^(?=.)", "1\t", TAGGED.replace(" ", "\t"))),
        ("a.gold_conll", "#begin document (a)\n" + re.sub(r"(?m)^(?=.)", "a  0  0  ", TAGGED)),
    ],
    ids=lambda value: value if len(value) < 16 else "",
)
def test_a_conll_file_gives_its_sentences(name, content):
    assert inputs(read(name, content)) == SENTENCES


def test_conllu_gives_each_sentence_as_it_was_written():
    assert inputs(read("a.conllu", CONLLU)) == ["It's Bo.", "Im Jahr 2 000."]


def test_one_odd_line_does_not_hide_the_layout():
    assert inputs(read("a.txt", f"{TAGGED}\nNew York\tB-LOC\n\n{TAGGED}")) == [
        *SENTENCES,
        "New York",
        *SENTENCES,
    ]


def test_lines_that_end_like_tags_stay_texts():
    lines = ["I was in the U-boat", "Blood type O"]
    assert inputs(read("a.txt", "\n\n".join(lines))) == lines
    assert inputs(read("a.txt", "Buy E-books\nBuy I-beams\n")) == ["Buy E-books", "Buy I-beams"]


def test_a_conll_file_takes_positions_and_no_names():
    assert inputs(read("a.conll", "O Ada\nO sang\n", column=1)) == ["Ada sang"]
    with pytest.raises(RefusedError, match="have no names"):
        list(read("a.conll", TAGGED, label_column="tag"))


@pytest.mark.parametrize(
    ("key", "value"),
    [("messages", [{"role": "user", "content": "Why?"}]), ("prompt", CODE), ("input", "Why?")],
)
def test_an_openai_batch_file_needs_no_options(key, value):
    row = {"custom_id": "a", "method": "POST", "url": "/v1/any", "body": {"model": "m", key: value}}
    texts = read("batch.jsonl", [row, row])
    assert (inputs(texts), texts.warnings) == ([value, value], [])
