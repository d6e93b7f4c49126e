import csv
import html
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from runner.metric import lookup
from runner.reporting import frame, grids, markdown, tables
from runner.reporting.difference import Verdict
from runner.result import Result
from runner.system.progress import say
from runner.system.redact import redact

TRICKY = ["a|b", "<script>x</script>", "[a](b)", "![a](b)", "`c` *d* _e_", "&lt;", "\\|", "=1+1"]


def result(name="org/model", batch=1, **fields):
    config = {"model": {"name": name}, "precision": {"name": "fp32"}}
    return Result(
        config=config | {"workload": {"name": "own", "batch_size": batch, "new_tokens": 8}},
        **fields,
    )


@given(
    st.lists(st.sampled_from([*TRICKY, *"\\`*_[]()<>&|!#~a ", "www.a.b"]), min_size=1).map("".join)
)
def test_any_text_stays_text_in_a_markdown_table(text):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    rendered = page.render(markdown.render(tables.Table(["a", "b"], [[text, "end"]])))
    cell, end = re.findall("<td>(.*)</td>", rendered)
    assert "<" not in cell
    assert (html.unescape(cell), end) == (text.strip(), "end")


def test_line_breaks_in_an_output_stay_in_their_row():
    report = markdown.report([result(outputs=[{"prompt": "p", "output": "one\n\n# two\x1b"}])])
    assert "| p | one<br><br>\\# two  |" in report


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1"])
def test_a_text_is_no_formula_in_a_spreadsheet_and_numbers_stay_numbers(text):
    jobs = [result(text, metrics={"items": 3, "change": -1.5}), result(status="oom")]
    first, second = csv.DictReader(io.StringIO(frame.to_csv(jobs)))
    assert (first["model.name"], first["items"], first["change"]) == (f"'{text}", "3", "-1.5")
    assert (second["status"], second["items"]) == ("oom", "")


def test_a_sweeps_table_shows_what_varies_and_no_figure_for_a_job_that_did_not_run():
    ran = result(metrics={"latency_p50_ms": 12.345, "steady": 0})
    table = grids.overview([ran, result(batch=4, status="oom")])
    assert table.header == ["job", "model", "precision", "batch_size", "status", "latency p50 (ms)"]
    assert [row[3:] for row in table.rows] == [["1", "ok, unsteady", "12.3"], ["4", "oom", "-"]]


def test_a_share_short_of_all_never_reads_100_percent():
    assert lookup("top1_agreement").format(0.99996) == "99.9%"


@pytest.mark.parametrize(
    ("low", "high", "word"), [(1.1, 1.3, "faster"), (0.9, 1.3, "cannot tell"), (0.5, 0.9, "slower")]
)
def test_the_verdict_follows_the_interval(low, high, word):
    assert Verdict.of({"speedup": 1.2, "speedup_low": low, "speedup_high": high}) == word


def test_a_result_reads_back_whole_and_takes_no_nan(tmp_path):
    saved = result(metrics={"items": 1}, outputs=[{"output": "März\u2028"}])
    saved.save(tmp_path / "result.json")
    with pytest.raises(ValueError, match="JSON"):
        result(metrics={"items": float("nan")}).save(tmp_path / "result.json")
    assert Result(**json.loads((tmp_path / "result.json").read_bytes())) == saved


def test_a_message_passes_no_control_code_to_the_terminal(capsys):
    say("März\x1b[2J\r\nnext")
    assert capsys.readouterr().err == "März [2J \nnext\n"


def test_secrets_are_hidden_and_ordinary_words_are_not(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "parallel")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "hunter22")
    text = "parallel hunter22 postgresql://me:a/'b@db/x?sslpassword=c"
    assert redact(text) == "parallel *** postgresql://***@db/x?sslpassword=***"
