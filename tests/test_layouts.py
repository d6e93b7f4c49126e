"""Pairs, chats, nested fields, folders and spreadsheets read as their makers meant them."""

import gzip
import json
import re
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from runner.errors import RefusedError
from runner.inputs.reader import Reader
from runner.job import Data

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
ANSWER = {"role": "assistant", "content": "Because."}


def read(content, name="a.jsonl", pairs=False, **keys):
    if content and name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), name)
    elif isinstance(content, list):
        Path(name).write_text("\n".join(map(json.dumps, content)))
    elif content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Reader(Data(path=name, **keys), "", ["pair" if pairs else "text"])


def inputs(texts):
    return [record.input for record in texts]


def refusal(texts):
    with pytest.raises(RefusedError) as caught:
        list(texts)
    return str(caught.value)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
@pytest.mark.parametrize(
    "names",
    ["query passage", "Query Document", "query text", "question context", "premise hypothesis"],
)
def test_usual_names_are_a_pair_in_either_order(name, names):
    first, second = names.split()
    content = f"{second},{first}\nb,a\n,c\n"
    rows = [{second: "b", first: "a"}, {second: None, first: "c"}]
    texts = read(content if name == "a.csv" else rows, name, pairs=True)
    assert (inputs(texts), texts.blank) == ([("a", "b")], 1)


def test_a_job_of_single_texts_keeps_its_column_and_names_the_other():
    texts = read([{"query": "a", "text": "b"}])
    assert inputs(texts) == ["b"]
    assert texts.columns.has_pairs and "'query' was not used" in texts.warnings[0]
    texts = read("left,right\na,b\n", "a.csv", column="left", pair_column="right")
    assert inputs(texts) == ["a"] and "'right' was not used" in texts.warnings[0]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"column": "question"}, ("a", "b")),
        ({"column": "context"}, "b"),
        ({"column": "question", "pair_column": False}, "a"),
        ({"pair_column": 0}, ("a", "c")),
        ({"column": "context", "pair_column": "question"}, ("b", "a")),
    ],
)
def test_the_users_columns_win_over_the_usual_pair(keys, expected):
    assert inputs(read("note,question,context\nc,a,b\n", "a.csv", True, **keys)) == [expected]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("a.jsonl", {"messages": [*ASKED, ANSWER]}),
        ("a.json", {"messages": [*ASKED, ANSWER]}),
        ("a.json", [[*ASKED, ANSWER]]),
        ("a.parquet", {"id": 1, "messages": [*ASKED, ANSWER | {"role": "Assistant", "n": 1}]}),
        (
            "a.jsonl",
            {"chat": [ASKED[0], {"role": "user", "content": [{"text": "Why?"}]}, ANSWER]},
        ),
        (
            "a.json",
            {
                "id": "x",
                "conversations": [
                    {"from": role, "value": turn["content"]}
                    for role, turn in zip(("system", "human", "gpt"), [*ASKED, ANSWER], strict=True)
                ],
            },
        ),
    ],
)
def test_a_chats_last_answer_is_its_reference(name, row):
    if name != "a.json":
        (record,) = read([row], name)
    else:
        (record,) = read(json.dumps(row), name)
    assert (record.input, record.answers) == (ASKED, ["Because."])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_each_line_may_be_a_bare_list_of_messages(name):
    assert inputs(read([ASKED, ASKED[1:]], name)) == [ASKED, ASKED[1:]]


def test_a_chat_that_is_not_text_is_refused_by_its_row():
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}
    assert "row 2" in refusal(read([{"messages": ASKED}, {"messages": [picture]}]))
    assert "row 2 holds a text" in refusal(read([{"messages": ASKED}, {"messages": "Why?"}]))


def test_an_instruction_comes_before_its_input():
    rows = [("Add.", "1 and 2", "3"), ("Greet.", "", "Hi"), ("Count.", "", "One")]
    rows = [dict(zip(("instruction", "input", "output"), row, strict=True)) for row in rows]
    texts = read(json.dumps(rows), "a.json")
    found = [(record.text, *record.answers) for record in texts]
    assert found == [("Add.\n\n1 and 2", "3"), ("Greet.", "Hi"), ("Count.", "One")]
    assert not texts.warnings
    texts = read(json.dumps(rows), "a.json", column="input")
    assert inputs(texts) == ["1 and 2"] and "2 of 3 rows were blank" in texts.warnings[0]


def test_an_empty_line_of_json_lines_casts_no_doubt_on_the_column():
    texts = read('{"text": "One."}\n\n{"text": "Two."}\n\n', "a.jsonl")
    assert (inputs(texts), texts.warnings) == (["One.", "Two."], [])


def test_only_the_first_of_a_users_turns_is_asked():
    assert inputs(read([{"question_id": 1, "turns": ["One", "Two"]}])) == ["One"]


def test_both_shapes_of_squad_give_pairs_and_every_answer():
    qas = [{"question": "Who?", "answers": [{"text": "Al"}, {"text": "Al Roe"}]}]
    nested = {"version": 1, "data": [{"paragraphs": [{"context": "Al Roe", "qas": qas}]}]}
    flat = [{"context": "Al Roe", "question": "Who?", "answers": {"text": ["Al", "Al Roe"]}}]
    for texts in (read(json.dumps(nested), "a.json", True), read(flat, "a.parquet", True)):
        assert [(r.input, r.answers) for r in texts] == [(("Who?", "Al Roe"), ["Al", "Al Roe"])]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_dotted_column_reaches_a_nested_field(name):
    rows = [{"body": {"messages": ASKED, "tags": [{"y": 2}]}}]
    assert inputs(read(rows, name, column="body.messages")) == [ASKED]
    (record,) = read(rows, name, column="body.messages.1.content", label_column="body.tags.0.y")
    assert (record.text, record.label) == ("Why?", "2")


KEYS = st.sampled_from(["a", "b", "c d", "0"])
VALUES = st.recursive(
    st.sampled_from(["word", "", None, 3, ASKED]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


def test_rows_are_found_inside_an_envelope_and_a_wrong_path_leads_to_the_right_one():
    content = json.dumps({"meta": {"n": 1}, "data": {"items": [{"post": {"body": "a"}}]}})
    assert "one of: post.body." in refusal(read(content, "a.json", column="post"))
    assert inputs(read(content, "a.json", column="post.body")) == ["a"]


@given(st.dictionaries(KEYS, VALUES, min_size=1), st.sets(KEYS))
def test_every_column_that_a_message_offers_reads(tmp_path_factory, row, lacking):
    rows = [row, {key: row[key] for key in row.keys() - lacking}]
    name = str(tmp_path_factory.getbasetemp() / "offers.jsonl")
    offered = refusal(read(rows, name, column="none")).partition("one of: ")[2]
    assume(offered)
    for item in offered.removesuffix(".").split(", "):
        position = re.fullmatch(r"(\d+) \(.*\)", item)
        assert inputs(read(rows, name, column=int(position[1]) if position else item))


def test_a_lone_header_is_known_or_doubted():
    lines = "\nGreat\nToo slow for me\nIt broke at once\n"
    assert len(inputs(read("feedback" + lines, "a.csv"))) == 3
    assert len(inputs(texts := read("Meinung" + lines, "a.csv"))) == 4
    assert "data.header" in texts.warnings[0]


@pytest.mark.parametrize(
    ("codec", "rows"),
    [
        ("cp1251", ["Отличный фильм", "Скучно"]),
        ("shift_jis", ["この映画はとても面白かったです。", "つまらない"]),
        ("cp1254", ["Çok teşekkürler", "Beğenmedim"]),
        ("cp1252", ["The café was fine", "It costs €5"]),
    ],
)
def test_a_legacy_encoding_is_found_or_named(codec, rows):
    content = f"text,label\n{rows[0]},1\n{rows[1]},0\n".encode(codec)
    assert inputs(read(content, "a.csv")) == rows
    assert inputs(read(content, "a.csv", encoding=codec)) == rows


def test_a_guessed_encoding_is_recorded():
    texts = read("text\nteşekkürler\n".encode("cp1254"), "a.csv")
    assert (inputs(texts), texts.observe()["encoding"]) == (["teşekkürler"], "cp1254")


@given(st.text(st.characters(categories=["L", "S", "P", "Nd"]), min_size=1))
def test_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, text):
    name = str(tmp_path_factory.getbasetemp() / "any.txt")
    assert inputs(read(f"a\n{text}\n", name)) == ["a", text]


def test_a_plain_file_whose_lines_all_hold_a_label_is_pointed_out():
    assert len(inputs(texts := read("Good food.\t1\nCold soup.\t0\n", "a.txt"))) == 2
    assert "data.column=0" in texts.warnings[0]
    assert inputs(read(None, "a.txt", column=0)) == ["Good food.", "Cold soup."]
    assert len(inputs(texts := read("Good food.\tReally.\nCold soup.\n", "b.txt"))) == 2
    assert not texts.warnings


@pytest.mark.parametrize("name", ["train", "a.txt"])
def test_json_lines_under_another_name_are_pointed_out(name):
    assert inputs(texts := read([{"text": "a"}], name)) == ['{"text": "a"}']
    assert "JSON Lines" in texts.warnings[0]
    assert inputs(read(None, name, column="text")) == ["a"]


def write_stream(table, path):
    with pyarrow.ipc.new_stream(path, table.schema) as stream:
        stream.write(table)


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        ("parquet", pyarrow.parquet.write_table),
        ("feather", pyarrow.feather.write_feather),
        ("arrow", write_stream),
    ],
)
def test_shards_read_in_order_from_a_folder_or_a_glob(suffix, write):
    Path("set/data").mkdir(parents=True)
    for name in ("README.md", "LICENSE.txt", "state.json", "dataset_info.json", "_SUCCESS"):
        Path("set", name).write_text("{}")
    for number, count in ((10, 1), (2, 300), (3, 0)):
        texts = pyarrow.array([str(number)] * count, pyarrow.string())
        write(pyarrow.table({"text": texts}), f"set/data/part-{number}.{suffix}")
    for path in ("set", f"set/*/*.{suffix}", "set/**/part-*"):
        texts = read(None, path)
        assert inputs(texts) == ["2"] * 300 + ["10"]
        assert texts.files == 3


@pytest.mark.parametrize(
    ("name", "write"), [("a.parquet", pyarrow.parquet.write_table), ("a.arrow", write_stream)]
)
def test_columns_of_one_name_matter_only_where_they_are_read(name, write):
    write(pyarrow.table([["a"], ["b"], ["c"]], names=["note", "note", "text"]), name)
    assert inputs(read(None, name)) == ["c"]
    assert "same name" in refusal(read(None, name, column=0))


def test_files_that_do_not_belong_together_are_refused():
    Path("set").mkdir()
    read("text\na\n", "set/1.csv"), read("review\nb\n", "set/2.csv")
    assert "2.csv" in refusal(read(None, "set")) and "same columns" in refusal(read(None, "set"))
    read([{"text": "c"}], "set/3.jsonl")
    assert "several formats" in refusal(read(None, "set"))
    assert "no file matches" in refusal(read(None, "set/*.tsv"))
    Path("set/train").mkdir()
    Path("set/dataset_dict.json").touch()
    assert "train" in refusal(read(None, "set"))


def test_a_spreadsheet_reads_like_its_csv():
    book = openpyxl.Workbook()
    rows = [["Survey"], [], ["Text", "Label"], ['a, "b"\r\nc', 1.0], [7, None], ["é", True]]
    sheet = book.create_sheet("Answers")
    for row in rows:
        sheet.append(row)
    sheet["F40"].number_format = "0.0"
    book.create_sheet("Notes", 0).append(["more"])
    book.save("a.xlsx")
    for name, content in (
        ("a.xlsx", None),
        ("b.xlsx.gz", gzip.compress(Path("a.xlsx").read_bytes())),
    ):
        texts = read(content, name, label_column="label")
        assert [(r.text, r.label) for r in texts] == [
            ('a, "b"\nc', "1"),
            ("7", None),
            ("é", "true"),
        ]
        assert texts.blank == 0 and "'Notes'" in texts.warnings[0]


@pytest.mark.parametrize(("cell", "stray", "blank"), [("A", ["x"], 1), ("XFD", [], 2)])
def test_the_empty_rows_above_a_stray_cell_are_not_read(cell, stray, blank):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["Fine.", 1], [], ["Bad.", 0]):
        book.active.append(row)
    book.active[f"{cell}1048576"] = "x"
    book.save("a.xlsx")
    texts = read(None, "a.xlsx")
    assert (inputs(texts), texts.blank) == (["Fine.", "Bad.", *stray], blank)


def test_built_in_pairs_are_apart_from_those_that_calibrate():
    names = ("ranking.tsv", "questions.json", "calibration_pairs.tsv")
    ranking, questions, calibration = (list(Reader(Data(), name, ["pair"])) for name in names)
    assert all(record.answers[0] in record.pair for record in questions)
    assert not {r.text for r in calibration} & {r.text for r in ranking + questions}
