"""Users' files reach the tokenizer as they meant them, or are refused in one line."""

import csv
import gzip
import io
import json
import statistics
import subprocess
import sys

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from runner.errors import RefusedError
from runner.inputs import json_rows, source
from runner.inputs.reader import Reader
from runner.job import Data, Model

ROWS = [("Café, “très” bon; really", "1"), ('He said "no"\nand left', "0"), ("NA", "1")]
OBJECTS = [{"text": text, "label": int(label)} for text, label in ROWS]


def table(rows, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


def parquet(objects):
    import pyarrow.parquet

    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), out)
    return out.getvalue()


CSV = table([("text", "label"), *ROWS])


@pytest.fixture
def texts(tmp_path):
    def make(name, content, **keys):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Reader(Data(path=str(tmp_path / name), **keys), "prompts.txt")

    return make


def only_texts(records):
    return [record.text for record in records]


def labelled(records):
    return [(record.text, record.label) for record in records]


def refusal(records):
    with pytest.raises(RefusedError) as caught:
        list(records)
    message = str(caught.value)
    assert records.path.name in message and "\n" not in message
    return message


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    {
        "a.csv": CSV,
        "a.TSV": table([("Text", "LABEL"), *ROWS], "\t"),
        "semicolons.csv": table([("text", "label"), *ROWS], ";"),
        "hint.csv": "sep=|\n" + table([("text", "label"), *ROWS], "|"),
        "title.csv": "Comments, as exported\n\n" + CSV,
        "padded.csv": "Comments,\n,\n" + CSV,
        "joined.csv": table([("text", "label"), ROWS[0], ("text", "label"), *ROWS[1:]]),
        "a.jsonl": "\n".join(map(json.dumps, OBJECTS)),
        "lines.json": "\n".join(map(json.dumps, OBJECTS)),
        "jq.json": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
        "array.json": json.dumps(OBJECTS, indent=2),
        "array.jsonl": json.dumps(OBJECTS),
        "arrays.json": json.dumps([("text", "label"), *ROWS]),
        "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
        "split.json": json.dumps({"columns": ["text", "label"], "data": ROWS}),
        "columns.json": json.dumps({key: [row[key] for row in OBJECTS] for key in OBJECTS[0]}),
        "indexed.json": json.dumps(
            {key: dict(enumerate(row[key] for row in OBJECTS)) for key in OBJECTS[0]}
        ),
        "a.parquet": None,
    }.items(),
    ids=lambda value: value if value and len(value) < 20 else "",
)
def test_the_format_makes_no_difference(texts, name, content, packed):
    content = content.encode() if content else parquet(OBJECTS)
    if packed:
        name, content = name + ".gz", gzip.compress(content)
    assert labelled(texts(name, content, label_column="label")) == ROWS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "mac_roman"]
)
def test_encoding_and_line_ends_make_no_difference(texts, encoding, end):
    assert labelled(texts("a.csv", CSV.replace("\n", end).encode(encoding), label_column=1)) == ROWS


def test_a_late_first_accent_still_decides_the_encoding(texts):
    content = ("plain words\n" * 9000 + "café").encode("cp1252")
    assert only_texts(texts("a.txt", content))[-1] == "café"


@pytest.mark.parametrize("start", ["plain words\n", "très bon\n"])
def test_an_accent_past_the_sample_is_right_or_refused(texts, monkeypatch, start):
    monkeypatch.setattr(source, "_SAMPLE_BYTES", 100)
    head = start.encode() * 20
    assert only_texts(texts("a.txt", head + "café".encode()))[-1] == "café"
    assert "one encoding" in refusal(texts("a.txt", head + "café".encode("cp1252")))


@pytest.mark.parametrize("start", ['<meta charset="iso-8859-1">', "# coding: cp1251", "ID3"])
def test_what_a_text_says_of_its_encoding_or_type_does_not_count(texts, start):
    assert only_texts(texts("a.txt", f"{start}\ncafé")) == [start, "café"]


def test_an_array_reads_as_python_and_people_write_it(texts):
    content = '[{"text": "Cut \\ud83d", "y": NaN}, {"text": "a\tb", "y": 1}]'
    assert labelled(texts("a.json", content, label_column="y")) == [
        ("Cut \ufffd", None),
        ("a\tb", "1"),
    ]


def test_texts_that_look_like_values_stay_texts(texts):
    words = ["NA", "null", "None", "nan", "007", "1.0"]
    assert only_texts(texts("a.csv", "\n".join(["text", *words]))) == words


def test_a_txt_file_is_one_whole_text_a_line(texts):
    records = texts("a.txt", 'text\n\n"One, two\tthree\n  \nfour\x85five\u2028six\n')
    assert only_texts(records) == ["text", '"One, two\tthree', "four\x85five\u2028six"]
    assert records.blank == 2


@pytest.mark.parametrize("before", [0, 300])
def test_stray_quotes_in_a_tab_separated_file_are_characters(texts, before):
    rows = [("Slow, slow, slow.", "0")] * before
    rows += [('"Go and see it!', "1"), ('A waste\x85of time"', "0"), ('" The "end" drags.', "0")]
    content = "".join(f"{text}  \t{label}\n" for text, label in rows)
    assert labelled(texts("a.txt", content, column=0, label_column=1)) == rows


def test_one_column_keeps_its_unquoted_commas(texts):
    lines = ["Well, fine"] * 9 + ["No", "Yes, yes, yes"]
    assert only_texts(texts("a.csv", "\n".join(["text", *lines]))) == lines


def test_a_title_with_no_header_is_neither_dropped_nor_read_as_a_text(texts):
    assert "line 1" in refusal(texts("a.csv", "My export\n" + "Some words,1\n" * 9, column=0))


@pytest.mark.parametrize("top", ["Export\nSatz;Note", "Comments\nSatz;Note", "0;1"])
def test_unknown_names_above_numbers_are_a_header(texts, top):
    assert only_texts(texts("a.csv", top + "\nGut so;1\n", column=0)) == ["Gut so"]


@pytest.mark.parametrize("names", ["Satz,Urteil", "Der Satz,Das Urteil"])
def test_a_doubtful_header_is_asked_about_and_data_header_settles_it(texts, names):
    content = names + "\nSehr gut so,ja\nGanz toll,ja\n"
    assert "data.header" in refusal(texts("a.csv", content, column=0))
    assert len(list(texts("a.csv", content, column=0, header=True))) == 2
    assert len(list(texts("a.csv", content, column=0, header=False))) == 3


@pytest.mark.parametrize("keys", [{}, {"column": "body"}, {"column": 2}])
def test_an_unclear_or_missing_column_lists_the_columns(texts, keys):
    message = refusal(texts("a.csv", "left,n\nSome words,1\n", **keys))
    assert "'left'" in message and "'n'" in message and "data.column" in message


def test_typed_labels_read_as_text(texts):
    labels = [1.0, True, [2, 5.0], [], " ", None, 0, 0.5]
    content = json.dumps([{"text": "a", "y": label} for label in labels])
    found = [record.label for record in texts("a.json", content, label_column="Y")]
    assert found == ["1", "true", "2,5", None, None, None, "0", "0.5"]


def test_the_limit_counts_kept_texts_and_each_pass_counts_afresh(texts):
    records = texts("a.txt", "ab\n\nlong one\nc\nlong two\nd\nlong three", limit=2, min_chars=3)
    for _ in range(2):
        assert only_texts(records) == ["long one", "long two"]
        assert (records.blank, records.short) == (1, 2)


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [("a.txt", "", "a\n"), ("a.csv", "text\n", "a\n"), ("a.json", "", '{"text": "a"}\n')],
)
def test_the_limit_leaves_the_rest_of_the_file_unread(texts, monkeypatch, name, start, row):
    monkeypatch.setattr(source, "_SAMPLE_BYTES", 1000)
    cut = gzip.compress((start + row * 200_000).encode())[:-12]
    assert only_texts(texts(name + ".gz", cut, limit=2)) == ["a", "a"]


def test_a_documents_numbers_read_as_text(texts):
    assert only_texts(texts("a.json", "[1234.5, 1e3]")) == ["1234.5", "1000"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_document_past_its_limit_is_refused_and_json_lines_are_not(texts, monkeypatch, pack):
    monkeypatch.setattr(json_rows, "MAX_DOCUMENT_BYTES", 1000)
    rows = [{"text": "a"}] * 100
    message = refusal(texts("a.json", pack(json.dumps(rows).encode()), limit=1))
    assert "limit of 1,000" in message and "JSON Lines" in message
    assert len(list(texts("a.json", pack("\n".join(map(json.dumps, rows)).encode())))) == 100


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.csv", "", "no texts"),
        ("header.csv", "text,label\n", "no texts"),
        ("empty.json", "[]", "no texts"),
        ("cut.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "cut short"),
        ("open.csv", 'text,label\n"Fine,1\nBad,0\n', "quote in line 2"),
        ("reopened.csv", 'text,label\n"Fine,1\nBad,0\n"So, so",1\n', "quote in line 2"),
        ("wide.csv", "text,label\nFine,1\nBad, very bad,0\n", "line 3 has 3"),
        ("narrow.csv", "text,label\nFine,1\nBad\n", "line 3 has 1"),
        ("a.xlsx", b"PK\x03\x04 and so on", "not a whole .xlsx"),
        ("a.ods", b"PK\x03\x04 and so on", "spreadsheet"),
        ("cut.arrow", b"ARROW1", "not a whole Arrow"),
        ("binary.txt", bytes(range(128)), "binary"),
        ("bad.jsonl", '{"text": "a"}\n{"text": \n', "line 2"),
        ("keyless.jsonl", '{"text": "a"}\n{"other": "b"}\n', "row 2"),
        ("nested.jsonl", '{"text": ["a"]}', "not a text"),
        ("cut.json", '["a",\n"b"', "line 2"),
        ("comma.json", '["a"\n"b"]', "line 2"),
        ("last.json", '["a",\n"b",]', "line 2"),
        ("deep.json", "[" * 5000, "nested"),
        ("cut.parquet", b"PAR1\x15", "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_a_faulty_file_is_refused_with_its_cause(texts, name, content, cause):
    assert cause in refusal(texts(name, content))


def test_a_path_must_name_a_file(tmp_path):
    assert "folder" in refusal(Reader(Data(path=str(tmp_path)), "prompts.txt"))
    assert "data.path" in refusal(Reader(Data(path=str(tmp_path / "gone.csv")), "prompts.txt"))


@pytest.mark.parametrize("name", ["x" * 5000, "~nobody-here/a"], ids=["long", "no user"])
def test_a_name_that_cannot_be_a_path_gives_no_stack_trace(name):
    reader = Reader(Data(path=name))
    assert "data.path" in refusal(reader) and not reader.has_files
    model = Model(name=name, file=name)
    assert model.folder is model.local_file is None


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("constant", ["MAX_FILE_BYTES", "MAX_LINES"])
def test_the_file_limits_hold_after_decompression(texts, monkeypatch, constant, limit):
    monkeypatch.setattr(source, constant, 10_000)
    assert "limit" in refusal(texts("a.txt.gz", gzip.compress(b"\n" * 200_000), limit=limit))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_an_endless_line_is_refused(texts, monkeypatch, name):
    monkeypatch.setattr(source, "MAX_ROW_CHARS", 1000)
    assert "limit of 1,000" in refusal(texts(name, '["' + "a" * 200_000))


def test_a_text_may_reach_the_limit_but_not_pass_it(texts):
    text = "a" * source.MAX_TEXT_CHARS
    assert only_texts(texts("a.csv", f'text,label\n"{text}",1')) == [text]
    assert "limit" in refusal(texts("a.csv", f"text,label\n{text}a,1"))


def test_the_reader_imports_no_heavy_library():
    code = "import sys, runner.inputs.reader; assert not {'pyarrow', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


TEXT = st.text("ab1 ,;|\t\n\"'\\é€\x85\u2028", min_size=1, max_size=12).map(str.strip).filter(bool)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(TEXT, st.sampled_from("01")), min_size=1), st.sampled_from(",;\t|"))
def test_what_a_standard_writer_wrote_is_read_back(tmp_path_factory, rows, separator):
    # Such a text can be spelled exactly like two rows with stray quotes.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text, _ in rows))
    contents = {
        "trip.csv": table([("text", "label"), *rows], separator),
        "trip.json": json.dumps([{"text": t, "label": y} for t, y in rows], ensure_ascii=False),
    }
    for name, content in contents.items():
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(content.encode())
        assert labelled(Reader(Data(path=str(path), label_column="label"), "prompts.txt")) == rows


def test_the_built_in_comments_are_distinct_balanced_and_long_tailed():
    records = list(Reader(Data(label_column="label"), "comments.csv"))
    words = [len(record.text.split()) for record in records]
    assert len(set(only_texts(records))) == len(records) >= 480
    assert {record.label for record in records} == {"positive", "negative"}
    assert 0.45 < statistics.mean(record.label == "positive" for record in records) < 0.55
    assert max(words) > 4 * statistics.mean(words) > 5 * statistics.median(words)
