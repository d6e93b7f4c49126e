"""What an export lets in: a frame's columns, files, and sizes."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from runner.errors import JobError
from runner.inputs import frames, media, requests
from runner.inputs.reader import Reader
from runner.job import Data
from runner.runtime.pyfunc import is_served

CHAT = [{"role": "user", "content": "Rain?"}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {}}}


def taken(values, takes, **config):
    Path("scratch").mkdir(exist_ok=True)
    values, limits = frames.listed(values, takes), requests.Limits(**config)
    (inputs,) = requests.to_inputs(values, takes, Path("scratch"), limits, is_served())
    return inputs


def encoded(image, kind="PNG"):
    image.save(data := io.BytesIO(), kind)
    return data.getvalue()


@pytest.fixture
def served(monkeypatch):
    """As MLflow's server marks its process. test_export has the real one."""
    monkeypatch.setenv("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "true")
    for name in ("private/scan.png", "public/cat.png"):
        Path(name).parent.mkdir()
        Image.new("RGB", (4, 4)).save(name)
    Path("public/link.png").symlink_to("../private/scan.png")


@pytest.mark.parametrize(
    ("row", "takes", "expected"),
    [
        ({"id": "a7", "text": "Fine."}, ("text", "pair"), "Fine."),
        ({"Review": "Fine.", "label": "good", "id": 7}, ("text",), "Fine."),
        ({"Context": "Ann.", "id": "a7", "Question": "Who?"}, ("pair",), ("Who?", "Ann.")),
        ({"premise": "A.", "hypothesis": "B."}, ("text", "pair"), ("A.", "B.")),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, ("text",), "Add.\n\n1 2"),
        ({"id": 7, "messages": CHAT}, ("text", "chat"), CHAT),
        (
            {"messages": CHAT, "tools": [TOOL]},
            ("text", "chat"),
            {"messages": CHAT, "tools": [TOOL]},
        ),
    ],
)
def test_a_frames_columns_are_those_that_a_files_reader_takes(row, takes, expected):
    Path("rows.jsonl").write_text(json.dumps(row))
    (record,) = Reader(Data("rows.jsonl"), "", takes)
    assert taken(pd.DataFrame([row]), takes) == [record.input] == [expected]


@pytest.mark.parametrize(
    ("names", "takes"), [(("b", "a"), ("text", "pair")), (("id", "text"), ("pair",))]
)
def test_columns_that_a_file_would_be_refused_for_are_not_guessed(names, takes):
    with pytest.raises(TypeError, match="unclear which of the columns"):
        taken(pd.DataFrame([["x", "y"]], columns=names), takes)


def test_a_table_with_no_names_goes_by_order_and_no_row_is_dropped():
    rows = [["Who?", "Ann."]]
    for table in (pd.DataFrame(rows), np.array(rows)):
        assert taken(table, ("pair",)) == [("Who?", "Ann.")]
    assert taken(pd.DataFrame({"id": [1, 2], "text": ["", "a"]}), ("text",)) == ["", "a"]
    with pytest.raises(TypeError, match="Item 1 is NoneType"):
        taken(pd.DataFrame({"id": [1, 2], "text": ["a", None]}), ("text",))


def test_a_frames_column_of_images_may_hold_their_bytes():
    data = encoded(Image.new("RGB", (4, 4)))
    (path,) = taken(pd.DataFrame({"id": ["a7"], "picture": [data]}), ("image",))
    assert Path(path).read_bytes() == data


@pytest.mark.parametrize("folder", [None, "public"])
def test_a_client_gets_one_refusal_for_any_path(served, folder):
    here = Path.cwd()
    names = ["private/scan.png", f"{here}/private/scan.png", f"{here}/none.png", "link.png", ""]
    names += ["../private/scan.png", "../public/cat.png", "none.png", "~", "a\0b", "x" * 5000]
    refusals = set()
    for name in names:
        with pytest.raises(TypeError) as refusal:
            taken([name], ("image",), media_folder=folder)
        refusals.add(str(refusal.value))
    assert len(refusals) == 1


def test_a_server_opens_the_files_of_the_folder_that_it_was_given(served):
    assert taken(["cat.png"], ("image",), media_folder="public") == [f"{Path.cwd()}/public/cat.png"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["data:", "data:image/png;base64,"]), st.text(max_size=12))
def test_no_data_url_ends_in_another_error_than_a_refusal(start, rest):
    with pytest.raises((TypeError, JobError), match=r"valid base64|Cannot read"):
        taken([start + rest], ("image",))


def test_sent_bytes_reach_no_decoder_that_runs_a_program():
    with pytest.raises(JobError, match="not read here"):
        taken([encoded(Image.new("RGB", (4, 4)), "EPS")], ("image",))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_by_its_header(monkeypatch):
    data = encoded(Image.new("1", (13_000, 13_000)))
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    with pytest.raises(TypeError, match=r"169,000,000 pixels.*max_pixels is 52,000,000"):
        taken([f"data:image/png;base64,{base64.b64encode(data).decode()}"], ("image",))


def test_a_long_recording_is_refused_by_its_header(monkeypatch):
    soundfile.write("long.flac", np.zeros(7200 * 100, np.int16), 100)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(TypeError, match=r"7,200 seconds.*max_seconds is 1,800"):
        taken([Path("long.flac").read_bytes()], ("audio",))
    assert len(taken(["long.flac"], ("audio",), max_seconds=7200)) == 1


@pytest.mark.parametrize("text", ["a" * 101, ("a" * 51, "b" * 50), CHAT * 3])
def test_a_long_text_pair_or_chat_is_refused(text):
    takes = ("text", "pair", "chat")
    assert taken([text], takes) == [text]
    with pytest.raises(TypeError, match="max_characters is 100"):
        taken(["short", text], takes, max_characters=100)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_black_drawing_on_nothing_is_put_on_white(mode):
    alpha = Image.fromarray(np.uint8([[0, 255, 0]]))
    if mode == "P":
        (image := Image.frombytes("P", (3, 1), bytes([0, 1, 0]))).putpalette([0] * 6)
        image.info["transparency"] = 0
    else:
        (image := Image.new(mode, (3, 1))).putalpha(alpha)
    image.save("drawing.png")
    expected = [[[255] * 3, [0] * 3, [255] * 3]]
    assert np.asarray(media.read_image(Path("drawing.png"))).tolist() == expected
    assert np.asarray(media.upright_rgb(image)).tolist() == expected


def test_a_dict_is_taken_for_a_chat_only_by_a_task_that_takes_chats():
    with pytest.raises(TypeError, match="Pass the texts or pairs themselves"):
        taken([{"text": "Fine."}], ("text", "pair"))
    with pytest.raises(TypeError, match="a list of chats"):
        taken({"messages": CHAT}, ("text", "chat"))
