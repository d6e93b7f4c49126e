"""Chats with images read alike from every layout, and no image is dropped or opened unasked."""

import base64
import csv
import functools
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from conftest import one_job
from PIL import Image, ImageFile

from runner.errors import JobError, RefusedError
from runner.inputs import frames, media, spool
from runner.inputs.reader import Reader
from runner.inputs.records import image_parts, messages_of
from runner.inputs.requests import Limits, to_inputs
from runner.job import Data
from runner.session import Session

TAKES = ("image_chat", "chat", "text")
RED, BLUE = (255, 0, 0), (0, 0, 255)
ASKED = {"type": "text", "text": "What is it?"}
ANSWER = {"role": "assistant", "content": "Red."}
EXPECTED = [("user", [RED, "What is it?"])]


def encoded(colour, kind="PNG", size=(4, 4)):
    Image.new("RGB", size, colour).save(data := io.BytesIO(), kind)
    return data.getvalue()


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


PNG = encoded(RED)


@pytest.fixture(autouse=True)
def _pictures():
    Path("set/in").mkdir(parents=True)
    Path("scratch").mkdir()
    Path("set/in/red.png").write_bytes(PNG)
    Path("set/in/blue.png").write_bytes(encoded(BLUE))


def user(*parts):
    return {"role": "user", "content": list(parts)}


def write(rows, name="a.jsonl"):
    path = Path("set", name)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif name.endswith(".csv"):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text("\n".join(map(json.dumps, rows)) if "jsonl" in name else json.dumps(rows))
    return str(path)


@functools.cache
def generation():
    return one_job("workload=generation")


def spooled(path, takes=TAKES):
    """What a worker reads, and what the parent knows of it."""
    job = generation().updated({"data.path": path})
    reading = spool.write(job, Path("scratch"), takes)
    return list(spool.read(Path("scratch"))), reading


def seen(chat):
    """Each message's role, with its texts and the colours of its images."""

    def shown(part):
        if part["type"] == "text":
            return part["text"]
        assert part.keys() == {"type", "path"} and Path(part["path"]).is_absolute()
        return media.open_part(part).getpixel((0, 0))

    turns = [(turn["role"], turn["content"]) for turn in messages_of(chat)]
    return [(role, own if isinstance(own, str) else list(map(shown, own))) for role, own in turns]


def refusal(path, takes=TAKES):
    with pytest.raises((RefusedError, JobError)) as caught:
        spooled(path, takes)
    return str(caught.value)


def with_part(part):
    return {"messages": [user(part, ASKED), ANSWER]}


TRL = [
    user({"type": "image", "text": None, "index": 0}, ASKED | {"index": None}),
    {"role": "assistant", "content": [{"type": "text", "text": "Red.", "index": None}]},
]
LLAVA = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "Red."}]
PLAIN = [{"role": "user", "content": "What is it?"}, ANSWER]
LAYOUTS = {
    "path.jsonl": with_part({"type": "image", "path": "in/red.png"}),
    "image.json": with_part({"type": "image", "image": "in\\red.png"}),
    "url.jsonl": with_part({"type": "image", "url": url(PNG)}),
    "base64.jsonl": with_part({"type": "image", "base64": base64.b64encode(PNG).decode()}),
    "openai.jsonl": with_part({"type": "image_url", "image_url": {"url": url(PNG)}}),
    "batch.jsonl": {
        "custom_id": "1",
        "body": with_part({"type": "image_url", "image_url": url(PNG)}),
    },
    "trl.jsonl": {"messages": TRL, "images": ["in/red.png"]},
    "trl.parquet": {"messages": TRL, "images": [{"bytes": PNG, "path": None}]},
    "unmarked.parquet": {"messages": PLAIN, "image": {"bytes": None, "path": "in/red.png"}},
    "llava.json": {"id": "1", "image": "in/red.png", "conversations": LLAVA},
    "table.csv": {"File": "in/red.png", "Prompt": "What is it?", "Reference": "Red."},
    "inline.csv": {"image": url(PNG), "question": "What is it?", "answer": "Red."},
    "vqa.parquet": {"image": PNG, "question": "What is it?", "answers": [{"answer": "Red."}]},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_makes_no_difference(name):
    (record,), reading = spooled(write([LAYOUTS[name]], name))
    assert (seen(record.input), record.answers) == (EXPECTED, ["Red."])
    assert record.kind == reading.observed["data_kind"] == "image_chat" and not reading.warnings


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_job_of_texts_refuses_the_images_of_every_layout(name):
    path = write([LAYOUTS[name]], name)
    assert "row 1 holds an image" in refusal(path, ("text", "chat"))
    job = generation().updated({"data.path": path})
    session = Session(job, Path("job"), Path("scratch"))
    assert session.open_inputs(job).has_images and session.reading.needs_task


def test_a_workload_of_texts_refuses_images_before_it_starts():
    path = write([LAYOUTS["openai.jsonl"]])
    with pytest.raises(RefusedError, match="row 1 holds an image"):
        one_job("workload=tokenizer", f"data.path={path}")


def test_a_named_column_of_texts_is_read_alone_with_a_warning():
    reader = Reader(Data(write([LAYOUTS["inline.csv"]], "a.csv"), column="question"))
    assert [record.input for record in reader] == ["What is it?"]
    assert "'image' did not apply" in reader.warnings[0]


def test_images_fill_their_places_in_order_and_rows_may_have_none():
    turns = [{"from": "human", "value": "A <image> or"}, {"from": "gpt", "value": "Or?"}]
    turns.append({"from": "human", "value": "this?\n<image>"})
    late = {"conversations": turns, "images": ["in/blue.png", "in/red.png"], "system": "Be brief."}
    records, reading = spooled(write([{"conversations": PLAIN}] * 120 + [late]))
    assert (reading.observed["data_kind"], records[0].input) == ("image_chat", PLAIN[:1])
    assert seen(records[-1].input) == [
        ("system", "Be brief."),
        ("user", ["A ", BLUE, " or"]),
        ("assistant", "Or?"),
        ("user", ["this?", RED]),
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (with_part({"type": "image", "url": "https://example.com/a.png"}), "no URL is fetched"),
        (with_part({"type": "image", "path": "gone.png"}), "'gone.png', which is no file"),
        (with_part({"type": "image", "url": "data:image/png;base64,é"}), "no valid base64"),
        (with_part({"type": "image", "url": url(b"junk")}), "the file inside input 1"),
        (with_part({"type": "video", "path": "a.mp4"}), "a part of type 'video'"),
        (with_part({"type": "image"}), "places for 1 image(s), and 0"),
        ({"messages": TRL, "images": ["in/red.png"] * 2}, "places for 1 image(s), and 2"),
        ({"messages": [PLAIN[0] | {"images": ["in/red.png"]}]}, "images of message 1"),
        ({"a": "in/red.png", "b": "in/blue.png", "prompt": "Which?"}, "several columns"),
        ({"image": "in/red.png", "ask": "Which?", "n": 1}, "Set data.column"),
    ],
)
def test_an_image_that_cannot_be_placed_is_refused(row, cause):
    assert cause in refusal(write([row]))


def test_images_alone_get_a_stated_prompt_and_a_table_among_them_wins():
    for path in ("set/in", write([{"image": "in/blue.png"}, {"image": "in/red.png"}], "a.csv")):
        records, reading = spooled(path)
        assert seen(records[1].input) == [("user", [RED, "Describe this image."])]
        assert "'Describe this image.'" in reading.warnings[0]
        assert records[0].text != records[1].text
    write([LAYOUTS["table.csv"]], "a.csv")
    assert [seen(record.input) for record in spooled("set")[0]] == [EXPECTED]


def test_the_digest_follows_a_chats_images_and_not_their_place():
    write([LAYOUTS["path.jsonl"]])
    shutil.copytree("set", "moved")
    first, moved = (spool.digest(Data(f"{at}/a.jsonl"), "", TAKES) for at in ("set", "moved"))
    assert first == spool.digest(Data(write([LAYOUTS["url.jsonl"]], "b.jsonl")), "", TAKES)
    Path("moved/in/red.png").write_bytes(encoded(BLUE))
    assert first == moved != spool.digest(Data("moved/a.jsonl"), "", TAKES)


def test_the_files_inside_a_table_are_read():
    rows = [{"image": {"bytes": PNG, "path": "gone.png"}, "label": 3}]
    (record,), _ = spooled(write(rows, "a.parquet"), ("image",))
    assert (record.input.read_bytes(), record.label) == (PNG, "3")
    soundfile.write(sound := io.BytesIO(), np.full(800, 0.5), 8000, format="FLAC")
    rows = [{"file": "/gone.flac", "audio": {"bytes": sound.getvalue()}, "text": "HELLO"}]
    (record,), _ = spooled(write(rows, "b.parquet"), ("audio",))
    assert (media.read_audio(record.input, 8000).tolist(), record.label) == ([0.5] * 800, "HELLO")


def test_the_built_in_chats_each_have_an_image_of_their_own():
    records, reading = spooled(None)
    paths = {part["path"] for record in records for part in image_parts(record.input)}
    assert len(paths) == len(records) == 16
    assert reading.observed["data_builtin"] == reading.observed["data_kind"] == "image_chat"


def test_a_server_is_sent_the_pixels_that_a_model_here_sees():
    Image.new("RGBA", (2, 2)).save("clear.png")
    sent = media.data_url({"type": "image", "path": "clear.png"})
    image = Image.open(io.BytesIO(base64.b64decode(sent.removeprefix("data:image/png;base64,"))))
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", (255, 255, 255))


def taken(values, takes=TAKES, **options):
    chunks = to_inputs(frames.listed(values, takes), takes, Path("scratch"), **options)
    return [seen(chat) for chunk in chunks for chat in json.loads(json.dumps(chunk))]


def holding(image):
    """Every place in which a caller can put an image."""
    parts = [{"type": "image", key: image} for key in ("path", "image", "url")]
    parts += [{"type": "image_url", "image_url": {"url": image}}, {"image": {"path": image}}]
    yield from ([[user(part, ASKED)]] for part in parts)
    yield [{"messages": PLAIN[:1], "images": [image]}]
    yield pd.DataFrame({"image": [image], "prompt": ["What is it?"]})


@pytest.mark.parametrize(
    "image",
    ["set/in/red.png", Path("set/in/red.png"), PNG, url(PNG), Image.open(io.BytesIO(PNG))],
    ids=lambda image: type(image).__name__,
)
def test_a_caller_gives_an_image_in_any_form_and_a_task_of_texts_refuses_it(image):
    for values in holding(image):
        assert taken(values) == [EXPECTED]
        with pytest.raises(TypeError, match="holds an image"):
            taken(values, ("text", "chat"))


@pytest.mark.parametrize("folder", [None, "public"])
def test_a_client_gets_one_refusal_for_any_path_inside_a_chat(folder):
    Path("public").mkdir()
    Path("public/link.png").symlink_to("../set/in/red.png")
    here, refusals = str(Path("set/in/red.png").absolute()), set()
    for name in (here, f"file://{here}", "../set/in/red.png", "link.png", "gone.png", "http://a/b"):
        for values in holding(name):
            with pytest.raises(TypeError) as caught:
                taken(values, limits=Limits(media_folder=folder), is_served=True)
            refusals.add(str(caught.value))
    assert len(refusals) == 1


def test_the_limits_hold_for_all_of_a_chats_images_together(monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    chat = [user(*[{"type": "image", "url": url(PNG)}] * 3, ASKED)]
    for key, limit in (("max_pixels", 47), ("max_images", 2), ("max_characters", 50)):
        with pytest.raises(TypeError, match=f"{key} is {limit}"):
            taken([chat], limits=Limits(**{key: limit}))
    with pytest.raises(JobError, match="not read here"):
        taken([[user({"type": "image", "url": url(encoded(RED, "EPS"))})]], limits=Limits())


def test_images_in_memory_are_on_disk_a_chunk_at_a_time():
    images, found = [Image.new("RGB", (1, 1), (n, 0, 0)) for n in range(200)], []
    for chunk in to_inputs(images, ("image",), Path("scratch")):
        assert len(list(Path("scratch").iterdir())) == len(chunk) <= 128
        found += [media.read_image(Path(path)).getpixel((0, 0))[0] for path in chunk]
    assert found == list(range(200))
